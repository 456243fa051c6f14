"""The context that a trial wraps its parts with, and trains through."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, overload

import torch

from paceline.core.cluster_info import get_cluster_info
from paceline.core.stubs import TrialContextStubs
from paceline.errors import InvalidCall, InvalidExperimentException, InvalidType
from paceline.pytorch.settings import TrialSettings
from paceline.training import sharding
from paceline.training.batches import to_device
from paceline.training.gradients import parameters_of
from paceline.training.reducers import FunctionReducer, MetricReducer, WrappedReducer
from paceline.training.replica import Replica

T = TypeVar("T")
M = TypeVar("M", bound=torch.nn.Module)
R = TypeVar("R", bound=MetricReducer)
Opt = TypeVar("Opt", bound=torch.optim.Optimizer)


class LRScheduler:
    class StepMode(enum.Enum):
        STEP_EVERY_EPOCH = 1
        STEP_EVERY_BATCH = 2
        MANUAL_STEP = 3
        STEP_EVERY_OPTIMIZER_STEP = 4

    def __init__(self, scheduler: Any, step_mode: StepMode, frequency: int = 1) -> None:
        if not isinstance(step_mode, LRScheduler.StepMode):
            modes = ", ".join(LRScheduler.StepMode.__members__)
            raise InvalidExperimentException(
                f"step_mode is {step_mode!r}. Give a member of LRScheduler.StepMode: {modes}."
            )
        if not isinstance(frequency, int) or frequency < 1:
            raise InvalidExperimentException(f"frequency is {frequency!r}. Give 1 or more.")
        self._scheduler, self._step_mode, self._frequency = scheduler, step_mode, frequency

    def step(self, *args: Any, **kwargs: Any) -> None:
        self._scheduler.step(*args, **kwargs)

    def get_last_lr(self) -> Any:
        return self._scheduler.get_last_lr()

    def state_dict(self) -> Any:
        return self._scheduler.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self._scheduler.load_state_dict(state_dict)

    def _advance(self, batches: range, epochs: range) -> None:
        """Step the scheduler, after the optimizer step that ends the window of `batches`.

        `epochs` are those that end before the next optimizer step.
        """
        counted = {
            LRScheduler.StepMode.STEP_EVERY_EPOCH: epochs,
            LRScheduler.StepMode.STEP_EVERY_BATCH: batches,
            LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP: [batches[-1] // len(batches)],
        }
        for index in counted.get(self._step_mode, ()):
            if (index + 1) % self._frequency == 0:
                self._scheduler.step()


@dataclass(frozen=True)
class CurrentBatch:
    index: int
    epoch: int
    opens_epoch: bool
    closes_epoch: bool


class Experimental:
    def __init__(self, context: "PyTorchTrialContext") -> None:
        self._context = context
        self._moves_batches = True
        self._allows_plain_loaders = False

    def use_amp(self) -> None:
        """Use float16 forward passes and loss scaling on CUDA. It has no effect on the CPU."""
        on_cuda = self._context.device.type == "cuda"
        self._context.wrap_scaler(torch.amp.GradScaler("cuda", enabled=on_cuda))
        self._context._replica.uses_amp = True

    def disable_auto_to_device(self) -> None:
        self._moves_batches = False

    def disable_dataset_reproducibility_checks(self) -> None:
        self._allows_plain_loaders = True


class PyTorchTrialContext(TrialSettings, TrialContextStubs):
    """Get one from `pytorch.init`."""

    def __init__(
        self,
        hparams: dict[str, Any] | None,
        exp_conf: dict[str, Any] | None,
        replica: Replica,
    ) -> None:
        super().__init__(hparams, exp_conf, replica.distributed)
        self._replica, self.device = replica, replica.device
        self.models, self.optimizers = replica.models, replica.optimizers
        self.lr_schedulers: list[LRScheduler] = []
        self.experimental = Experimental(self)
        self._averages: dict[int, bool] = {}
        self._scaler_has_stepped = False
        self._profiler: Any = None
        self._tensorboard_writer: Any = None
        self._epoch_len: int | None = None  # private in Determined too, yet its examples read it
        self._batch: CurrentBatch | None = None
        info = get_cluster_info()
        self._initial_batch = info.trial.steps_completed if info else 0

    def wrap_model(
        self,
        model: M,
        *,
        shard: sharding.Shard = False,
        precision: Literal["bfloat16"] | None = None,
        compile: bool | dict[str, Any] = False,
        **ddp_options: Any,
    ) -> M:
        """Move the model to `device`. On several ranks it comes back inside DDP.

        `shard` asks for FSDP2 instead: True, or the classes of the blocks to gather one at a time.
        `compile` is True, or the arguments of torch.compile. Make the optimizer afterwards.
        """
        return self._replica.add_model(
            model, shard=shard, precision=precision, compile=compile, **ddp_options
        )

    def wrap_optimizer(
        self,
        optimizer: Opt,
        backward_passes_per_step: int = 1,
        fp16_compression: bool | None = None,
        average_aggregated_gradients: bool | None = None,
    ) -> Opt:
        """The second and third arguments are Horovod's, and have no effect."""
        if average_aggregated_gradients is None:
            info = get_cluster_info()
            optimizations = info.trial.config["optimizations"] if info else {}
            average_aggregated_gradients = optimizations.get("average_aggregated_gradients", True)
        self._averages[id(optimizer)] = average_aggregated_gradients
        return self._replica.add_optimizer(optimizer)

    def wrap_lr_scheduler(
        self, lr_scheduler: T, step_mode: LRScheduler.StepMode, frequency: int = 1
    ) -> T:
        scheduled = LRScheduler(lr_scheduler, step_mode, frequency)
        optimizer = getattr(lr_scheduler, "optimizer", None)
        if optimizer is not None and id(optimizer) not in self._averages:
            raise InvalidExperimentException(
                "the scheduler's optimizer is not wrapped. Call wrap_optimizer on it first."
            )
        needs_metric = isinstance(lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        if needs_metric and step_mode is not LRScheduler.StepMode.MANUAL_STEP:
            raise InvalidExperimentException(
                "ReduceLROnPlateau needs a metric. Wrap it with StepMode.MANUAL_STEP, and call "
                "its step(metric) in a callback's on_validation_end."
            )
        self.lr_schedulers.append(scheduled)
        self._replica.schedulers.append(lr_scheduler)
        return lr_scheduler

    def wrap_scaler(self, scaler: T) -> T:
        """Add a GradScaler to the checkpoints. The trial scales, unscales and updates."""
        if self._replica.scaler is not None or self.models:
            raise InvalidExperimentException(
                "call wrap_scaler or use_amp once, and before wrap_model."
            )
        self._replica.scaler = scaler
        return scaler

    @overload
    def wrap_reducer(
        self,
        reducer: R,
        name: str | None = ...,
        for_training: bool = ...,
        for_validation: bool = ...,
    ) -> R: ...

    @overload
    def wrap_reducer(
        self,
        reducer: Callable[[list[Any]], Any],
        name: str | None = ...,
        for_training: bool = ...,
        for_validation: bool = ...,
    ) -> FunctionReducer: ...

    def wrap_reducer(
        self,
        reducer: Any,
        name: str | None = None,
        for_training: bool = True,
        for_validation: bool = True,
    ) -> Any:
        if not isinstance(reducer, MetricReducer):
            if not callable(reducer) or isinstance(reducer, type):
                raise InvalidType(f"wrap_reducer takes a function or a MetricReducer: {reducer!r}.")
            reducer = FunctionReducer(reducer)
        if any(wrapped.reducer is reducer for wrapped in self._replica.reducers.all):
            raise InvalidCall("this reducer is already wrapped. Wrap each one once.")
        self._replica.reducers.all.append(
            WrappedReducer(reducer, name, for_training, for_validation)
        )
        return reducer

    def set_batch_weight(self, weight: float | torch.Tensor) -> None:
        """Weigh this rank's batch by, say, its tokens rather than its rows.

        In `train_batch`, every rank calls it before the backward pass.
        """
        if not self._replica.is_validating:
            self._current("set_batch_weight")
        self._replica.set_batch_weight(weight)

    def backward(
        self,
        loss: torch.Tensor,
        gradient: torch.Tensor | None = None,
        retain_graph: bool = False,
        create_graph: bool = False,
    ) -> None:
        if self._replica.uses_amp:
            loss = self._replica.scaler.scale(loss)
        loss.backward(gradient=gradient, retain_graph=retain_graph, create_graph=create_graph)
        self._replica.gradients.after_backward()

    def step_optimizer(
        self,
        optimizer: torch.optim.Optimizer,
        clip_grads: Callable[[Any], object] | None = None,
        auto_zero_grads: bool = True,
        scaler: Any = None,
    ) -> None:
        """Apply the gradients, if this batch ends an aggregation window."""
        window = self._replica.aggregation_frequency
        if window > 1 and not auto_zero_grads:
            raise InvalidExperimentException(
                "with aggregation_frequency above 1, step_optimizer must zero the gradients. "
                "Remove auto_zero_grads=False."
            )
        if (self._current("step_optimizer").index + 1) % window:
            return
        with self._replica.gradients.stepping(optimizer):
            self._apply_gradients(optimizer, clip_grads, scaler)
        if auto_zero_grads:
            optimizer.zero_grad()

    def _apply_gradients(
        self,
        optimizer: torch.optim.Optimizer,
        clip_grads: Callable[[Any], object] | None,
        scaler: Any,
    ) -> None:
        window = self._replica.aggregation_frequency
        if window > 1 and self._averages.get(id(optimizer), True):
            for parameter in parameters_of(optimizer):
                if parameter.grad is not None:
                    parameter.grad.detach().div_(window)
        if self._replica.uses_amp:
            scaler = scaler or self._replica.scaler
            self._scaler_has_stepped = True
            if clip_grads is not None:
                scaler.unscale_(optimizer)
        if clip_grads is not None:
            clip_grads(parameters_of(optimizer))
        if scaler is not None:
            scaler.step(optimizer)
        else:
            optimizer.step()

    def to_device(self, data: Any) -> Any:
        return to_device(data, self.device)

    def current_train_batch(self) -> int:
        return self._current("current_train_batch").index

    def current_train_epoch(self) -> int:
        return self._current("current_train_epoch").epoch

    def is_epoch_start(self) -> bool:
        return self._current("is_epoch_start").opens_epoch

    def is_epoch_end(self) -> bool:
        return self._current("is_epoch_end").closes_epoch

    def get_initial_batch(self) -> int:
        """Return the step that training resumes from."""
        self._replica.first_step_was_read = True
        return self._initial_batch

    def set_stop_requested(self, stop_requested: bool) -> None:
        """Make `fit` save and return at the next boundary. One rank asking is enough."""
        self._replica.stop_requested = bool(stop_requested)

    def get_stop_requested(self) -> bool:
        return self._replica.stop_requested

    def set_enable_tensorboard_logging(self, enable_tensorboard_logging: bool) -> None:
        self._replica.logs_to_tensorboard = bool(enable_tensorboard_logging)

    def get_enable_tensorboard_logging(self) -> bool:
        return self._replica.logs_to_tensorboard

    def get_tensorboard_writer(self) -> Any:
        if self._tensorboard_writer is None:
            from torch.utils.tensorboard import SummaryWriter

            self._tensorboard_writer = SummaryWriter(self.get_tensorboard_path())
            self._purge_tensorboard()
        return self._tensorboard_writer

    def set_profiler(self, *args: Any, **kwargs: Any) -> None:
        """Takes the arguments of torch.profiler.profile. Traces go to the TensorBoard folder."""
        folder = str(self.get_tensorboard_path() or "runs")
        kwargs.setdefault("on_trace_ready", torch.profiler.tensorboard_trace_handler(folder))
        self._profiler = torch.profiler.profile(*args, **kwargs)

    def _purge_tensorboard(self) -> None:
        """Make TensorBoard drop the trial's own values for the steps that are trained again."""
        if self._tensorboard_writer is not None and self._initial_batch:
            from tensorboard.compat.proto.event_pb2 import Event, SessionLog

            restart = Event(session_log=SessionLog(status=SessionLog.START))
            self._tensorboard_writer._get_file_writer().add_event(restart, self._initial_batch)

    def _current(self, method: str) -> CurrentBatch:
        if self._batch is None:
            raise InvalidCall(f"{method} was called before the first batch. Use it in train_batch.")
        return self._batch
