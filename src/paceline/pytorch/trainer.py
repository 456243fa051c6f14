"""The Trainer: it runs a trial's steps, validations and callbacks on a `Session`."""

import contextlib
import inspect
import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from paceline.common.heartbeat import Phase, own_heartbeat
from paceline.common.python_code import count_as_the_scripts, is_overridden
from paceline.core.stubs import TrainerStubs
from paceline.errors import InvalidCall, InvalidExperimentException, InvalidHP, InvalidType
from paceline.pytorch.callback import Callbacks, PyTorchCallback
from paceline.pytorch.context import CurrentBatch, PyTorchTrialContext
from paceline.pytorch.loading import describe_trial
from paceline.pytorch.settings import (
    DEFAULT_REPORTING_PERIOD,
    checkpoint_to_start_from,
    make_schedule,
)
from paceline.pytorch.trial import DataLoader, PyTorchTrial, check_trial, defines
from paceline.training.batches import batch_to_device
from paceline.training.data.feeds import Feeds
from paceline.training.data.indexed import IndexedValidation
from paceline.training.data.loader import replayed_by
from paceline.training.data.order import Position, Step
from paceline.training.evaluation import as_metrics, evaluate_batches, reduce_over_ranks, validating
from paceline.training.metrics import Metrics, to_numpy
from paceline.training.schedule import Schedule, TrainUnit, is_due
from paceline.training.session import Session


class Trainer(TrainerStubs):
    def __init__(self, trial: PyTorchTrial, context: PyTorchTrialContext) -> None:
        self._trial, self._context = trial, context

    def fit(
        self,
        checkpoint_period: TrainUnit | None = None,
        validation_period: TrainUnit | None = None,
        max_length: TrainUnit | None = None,
        reporting_period: TrainUnit | None = DEFAULT_REPORTING_PERIOD,
        checkpoint_policy: str = "best",
        latest_checkpoint: str | os.PathLike[str] | None = None,
        step_zero_validation: bool = False,
        test_mode: bool = False,
        profiling_enabled: bool = False,
    ) -> None:
        """Train until `max_length`, counting resumed steps, then validate and save.

        Under `paceline run` it continues from the run's newest whole checkpoint. Elsewhere, pass
        a checkpoint's id or folder as `latest_checkpoint`. On SIGTERM it saves and exits with
        status 143. On Ctrl-C it saves and raises KeyboardInterrupt.
        """
        self._check_parts()
        if profiling_enabled:
            self.configure_profiler()
        schedule = make_schedule(
            self._context,
            max_length,
            checkpoint_period,
            validation_period,
            reporting_period,
            checkpoint_policy,
            step_zero_validation,
            test_mode,
        )
        requested = checkpoint_to_start_from(latest_checkpoint)
        Fit(self._trial, self._context, schedule, requested).run()

    def _check_parts(self) -> None:
        check_trial(self._trial)
        if not isinstance(self._context, PyTorchTrialContext):
            raise InvalidType("Trainer's second argument is the context that pytorch.init yields.")
        for part, wrapped in (
            ("model", self._context.models),
            ("optimizer", self._context.optimizers),
        ):
            if not wrapped:
                raise InvalidExperimentException(
                    f"the trial {type(self._trial).__name__} has wrapped no {part}. In __init__, "
                    f"write self.{part} = context.wrap_{part}(...)."
                )


class Fit:
    def __init__(
        self,
        trial: PyTorchTrial,
        context: PyTorchTrialContext,
        schedule: Schedule,
        requested_checkpoint: str | None,
    ) -> None:
        self._trial, self._context, self._schedule = trial, context, schedule
        self._replica = context._replica
        self._session = Session(
            self._replica, schedule, requested_checkpoint, self._build_callbacks
        )
        self._progress = self._session.progress

    def run(self) -> None:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(own_heartbeat().beat, Phase.AFTER_FIT)
            cleanup.callback(self._replica.gradients.release)
            cleanup.callback(self._callbacks.shut_down)
            self._prepare(cleanup)
            if self._context._profiler is not None:
                cleanup.enter_context(self._context._profiler)
            try:
                self._train()
            except InvalidHP:
                # Another rank may not have raised it, and would not join a save.
                if self._context.distributed.size == 1 and self._progress.step:
                    self._session.saver.save("end", is_last=True)
                raise
            self._session.finish()

    def _build_callbacks(self) -> Callbacks:
        self._callbacks = Callbacks(self._trial.build_callbacks())
        return self._callbacks

    def _prepare(self, cleanup: contextlib.ExitStack) -> None:
        trial, context = self._trial, self._context
        progress, session = self._progress, self._session
        context._initial_batch = progress.step
        context._purge_tensorboard()
        self._replica.reducers.shared = [trial, context, *context.models, *context.optimizers]
        self._callbacks.call("on_trial_startup", progress.step, session.start.checkpoint_id)

        own_heartbeat().beat(Phase.PREPARING)
        training, validation = map(self._loader, ("training", "validation"))
        count_rows = trial.get_batch_length if defines(trial, "get_batch_length") else None
        feeds = Feeds(
            self._replica, progress.seed, context._global_batch_size, count_rows=count_rows
        )
        session.feed = feeds.for_training(training)
        self._validation = Validation(
            trial, context, feeds, validation, self._callbacks, self._schedule.test_mode
        )
        session.load(in_train_mode=True)
        self._restore_attributes(cleanup, training)
        context._epoch_len = session.feed.steps_until(Position(), 1)
        session.fingerprint_data(checks=True)
        if progress.step:  # a resume may begin with a validation, which can ask about this
            steps, epoch = progress.position.steps, progress.position.epoch
            ended = steps == 0
            context._batch = CurrentBatch(progress.step - 1, epoch - ended, steps == 1, ended)
        session.open(cleanup, describe_trial(trial, context))
        session.estimate_total_steps()

    def _restore_attributes(self, cleanup: contextlib.ExitStack, loader: Any) -> None:
        variables, callbacks = self._session.registry.variables, self._callbacks.named
        count_as_the_scripts(type(self._trial).__module__)
        roots = {"trial": self._trial, **{f"callback {k}": v for k, v in callbacks.items()}}
        roots |= {name: getattr(loader, name, None) for name in ("dataset", "collate_fn")}
        with_own_state = (
            e for e in callbacks.values() if is_overridden(e.state_dict, PyTorchCallback)
        )
        reducers = (each.reducer for each in self._replica.reducers.all)
        cleanup.callback(variables.close)
        variables.begin(roots, [*with_own_state, *reducers], in_loop=False)
        variables.leave_to_the_feed(*replayed_by(loader))
        variables.restore()

    def _loader(self, purpose: str) -> Any:
        builder = f"build_{purpose}_data_loader"
        loader = getattr(self._trial, builder)()
        is_allowed = self._context.experimental._allows_plain_loaders and isinstance(
            loader, Iterable
        )
        if not isinstance(loader, DataLoader) and not is_allowed:
            kind = f"{type(loader).__module__}.{type(loader).__name__}"
            raise InvalidCall(
                f"{type(self._trial).__name__}.{builder} returned a {kind}. Return a "
                "paceline.pytorch.DataLoader, which takes the same arguments as torch's, or call "
                "context.experimental.disable_dataset_reproducibility_checks() in __init__."
            )
        return loader

    def _train(self) -> None:
        progress, schedule, session = self._progress, self._schedule, self._session
        if (
            schedule.max_length.value == 0
            or session.early_stopping.is_stopped
            or session.was_stopped
        ):
            return
        if schedule.step_zero_validation and progress.step == 0 and progress.validated_at is None:
            self._validate()
        if progress.validation_due:
            self._finish_boundary()

        own_heartbeat().beat(Phase.PREPARING)
        if not session.is_over and not session.must_leave:
            with session.steps() as steps:
                while not session.is_over and not session.must_leave:
                    began = time.monotonic()
                    self._take(next(steps), began)
                    self._after_step()

        if session.is_over and progress.validated_at != progress.step and not session.agreed.signal:
            self._validate()

    def _take(self, step: Step, began: float) -> None:
        progress, heartbeat = self._progress, own_heartbeat()
        is_preparing = heartbeat.phase == Phase.PREPARING
        epoch = step.before.epoch
        self._context._batch = CurrentBatch(
            progress.step, epoch, step.opens_epoch, step.closes_epoch
        )
        if step.opens_epoch:
            progress.position = step.before
            self._session.fingerprint_data(checks=False)
            self._callbacks.start_epoch(epoch)
        heartbeat.beat(Phase.PREPARING if is_preparing else Phase.TRAINING)
        heartbeat.begun_step = progress.step + 1
        if self._session.tracer:
            self._session.tracer.note_batch(step.batch, epoch, trial=self._trial)
        self._train_batch(step)
        self._session.count_step(began)
        if step.closes_epoch:
            self._callbacks.call("on_training_epoch_end", epoch)

    def _train_batch(self, step: Step) -> None:
        context, replica, progress = self._context, self._replica, self._progress
        index, epoch = progress.step, step.before.epoch
        ends_window = (index + 1) % replica.aggregation_frequency == 0
        moves_batches = context.experimental._moves_batches
        batch = batch_to_device(step.batch, context.device) if moves_batches else step.batch
        with (
            replica.weighted(step.rows, step.step_rows, ends_window),
            contextlib.nullcontext() if step.rows else replica.reducers.suspended(),
        ):
            result = self._trial.train_batch(batch=batch, epoch_idx=epoch, batch_idx=index)
        self._session.window.add(_training_metrics(result), replica.batch_weight)
        replica.reducers.saw_rows |= step.rows > 0
        if context._scaler_has_stepped:
            replica.scaler.update()
            context._scaler_has_stepped = False
        if ends_window and context.lr_schedulers:
            size = replica.aggregation_frequency
            epochs = self._epochs_to_schedule(step, size)
            for scheduler in context.lr_schedulers:
                scheduler._advance(range(index + 1 - size, index + 1), epochs)
        if ends_window:
            progress.window_epoch = step.after.epoch
        if context._profiler is not None:
            context._profiler.step()
        progress.step, progress.position = index + 1, step.after

    def _epochs_to_schedule(self, step: Step, window_size: int) -> range:
        """Return the epochs that end with this step or before the next optimizer step."""
        stop = step.after.epoch
        while window_size > 1:
            steps = self._session.feed.steps_until(step.after, stop + 1)
            if steps is None:  # the end of a stream cannot be foreseen, so it is made up for
                return range(self._progress.window_epoch, step.after.epoch)
            if steps >= window_size:
                break
            stop += 1
        return range(step.before.epoch, stop)

    def _after_step(self) -> None:
        progress, schedule, session = self._progress, self._schedule, self._session
        at = (progress.step, progress.position)
        is_rung = session.early_stopping.wants_validation()
        progress.validation_due = is_rung or is_due(schedule.validation_period, *at)
        progress.checkpoint_due = is_due(schedule.checkpoint_period, *at)
        is_due_now = progress.validation_due or progress.checkpoint_due or session.is_over
        if is_due_now or is_due(schedule.reporting_period, *at):
            session.report()
            self._finish_boundary()
        elif session.vote.is_due_after_step():
            session.hold_vote()
        if progress.step % self._replica.aggregation_frequency == 0:
            session.save_on_timer()
        # Opening an epoch starts loader workers and may draw a long order.
        own_heartbeat().beat(Phase.TRAINING if progress.position.steps else Phase.PREPARING)

    def _finish_boundary(self) -> None:
        progress, session = self._progress, self._session
        if progress.validation_due:
            self._validate()
        self._resume_training()
        if progress.validation_due:
            return  # left for a signal; the resume comes back here
        session.hold_vote(at_boundary=True)
        if session.agreed.stop_requested:
            session.note_stop()
            self._replica.stop_requested = True
        session.save_if_due()

    def _validate(self) -> None:
        metrics = self._validation.run(self._must_leave_validation)
        self._resume_training()
        if metrics is not None:
            self._session.note_validation(metrics)

    def _resume_training(self) -> None:
        for model in self._context.models:
            model.train()
        self._replica.reducers.reset()

    def _must_leave_validation(self) -> bool:
        if self._session.vote.is_due_after_step():
            self._session.hold_vote()
        return bool(self._session.agreed.signal)


class Validation:
    """A trial's validation, with its callbacks and reducers."""

    def __init__(
        self,
        trial: PyTorchTrial,
        context: PyTorchTrialContext,
        feeds: Feeds,
        loader: Any,
        callbacks: Callbacks,
        test_mode: bool,
    ) -> None:
        self._trial, self._context, self._replica = trial, context, feeds.replica
        self._callbacks, self._test_mode = callbacks, test_mode
        self._per_batch = defines(trial, "evaluate_batch")
        self._takes_index = _takes(trial.evaluate_batch, "batch_idx")
        self._data: Any = loader
        if self._per_batch:
            self._data = feeds.for_validation(loader)
        elif isinstance(loader, DataLoader):
            self._data = loader.get_data_loader()
        # A start hook may have swapped the weights, as for an average, until its end hook runs.
        self._can_be_left = isinstance(self._data, IndexedValidation) and not callbacks.use_any(
            "on_validation_start", "on_validation_epoch_start"
        )

    def run(self, must_leave: Callable[[], bool]) -> Metrics | None:
        """Return the metrics, or None once `must_leave`, which every rank calls after each step."""
        replica = self._replica
        replica.reducers.reset()
        for model in replica.models:
            model.eval()
        with validating(replica):
            self._callbacks.call("on_validation_start")
            metrics = self._by_batch(must_leave) if self._per_batch else self._at_once()
            if metrics is not None:
                metrics.update(to_numpy(replica.reducers.reduce(training=False)))
                self._callbacks.call("on_validation_end", metrics)
            return metrics

    def _by_batch(self, must_leave: Callable[[], bool]) -> Metrics | None:
        self._callbacks.call("on_validation_epoch_start")
        own = evaluate_batches(
            self._replica,
            self._data,
            self._evaluate,
            self._test_mode,
            lambda: self._can_be_left and must_leave(),
        )
        if own is None:
            return None
        self._callbacks.call("on_validation_epoch_end", [batch.metrics for batch in own])
        return reduce_over_ranks(self._replica, own, self._trial.evaluation_reducer())

    def _evaluate(self, batch: Any, index: int) -> Metrics:
        context, named = self._context, {"batch_idx": index} if self._takes_index else {}
        moved = context.to_device(batch) if context.experimental._moves_batches else batch
        return as_metrics(self._trial.evaluate_batch(batch=moved, **named), "evaluate_batch")

    def _at_once(self) -> Metrics:
        own_heartbeat().beat(Phase.VALIDATING)
        replica = self._replica
        metrics: Metrics = {}
        if replica.distributed.rank == 0:
            replica.reducers.saw_rows = True
            result = self._trial.evaluate_full_dataset(data_loader=self._data)
            metrics = as_metrics(result, "evaluate_full_dataset")
        elif replica.gradients.sharded:  # the chief's forward passes need this rank's part
            with replica.reducers.suspended():
                self._trial.evaluate_full_dataset(data_loader=self._data)
        return replica.distributed.broadcast(metrics)


def _takes(method: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(method).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _training_metrics(result: Any) -> Mapping[str, Any]:
    metrics = {"loss": result} if isinstance(result, torch.Tensor) else result
    if not isinstance(metrics, Mapping):
        raise InvalidCall(
            f"train_batch returned {type(result).__name__}. Return the loss tensor, or a dict "
            "of metrics such as {'loss': loss}."
        )
    return metrics
