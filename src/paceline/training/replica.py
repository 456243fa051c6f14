"""One rank's copy of what is trained: its models and optimizers, on its device."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_map_only

from paceline.errors import InvalidExperimentException, InvalidType, InvalidValue
from paceline.training import sharding
from paceline.training.distributed import DistributedContext
from paceline.training.gradients import Gradients
from paceline.training.parallel import ParallelModel, as_if_parallel, unwrapped
from paceline.training.reducers import WrappedReducers

M = TypeVar("M", bound=torch.nn.Module)
Opt = TypeVar("Opt", bound=torch.optim.Optimizer)


class Replica:
    """It outlives a `Session`, since a script may train the same models in several stages."""

    def __init__(self, distributed: DistributedContext, device: torch.device) -> None:
        self.distributed, self.device = distributed, device
        self.models: list[torch.nn.Module] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.schedulers: list[Any] = []
        self.scaler: Any = None
        self.gradients = Gradients(self.models, self.optimizers, distributed)
        self.reducers = WrappedReducers(distributed)
        self.aggregation_frequency = 1
        self.uses_amp = self.is_validating = self.stop_requested = False
        self.logs_to_tensorboard, self.is_seeded_by_script = True, False
        self.batch_weight, self.has_rows = 0.0, True
        self.first_step_was_read = False
        """The script has asked which checkpoint's step it starts from, and may act on that."""

    def add_model(
        self,
        model: M,
        *,
        shard: sharding.Shard = False,
        precision: object = None,
        compile: bool | dict[str, Any] = False,
        **ddp_options: Any,
    ) -> M:
        """Return the model on the device, inside DDP or FSDP2 where there are several ranks."""
        wrapped: Any = self._prepared(model, shard, precision, compile, ddp_options)
        self.models.append(wrapped)
        return wrapped  # type: ignore[no-any-return]

    def add_optimizer(self, optimizer: Opt) -> Opt:
        if self.gradients.is_stale(optimizer):
            raise InvalidExperimentException(
                "the optimizer has the parameters from before they were sharded. Make it after "
                "wrap_model."
            )
        self.optimizers.append(optimizer)
        if self.distributed.size > 1 and hasattr(optimizer, "_optimizer_step_pre_hooks"):
            optimizer.register_step_pre_hook(self.gradients.as_optimizer_hook)
        return optimizer

    def use_float16(self, models: Iterable[torch.nn.Module]) -> None:
        """Switch models that are already wrapped to float16 with loss scaling, on CUDA."""
        if self.device.type == "cuda":
            self.scaler, self.uses_amp = torch.amp.GradScaler("cuda"), True
            for model in models:
                _autocast_forward(unwrapped(model), self.device, torch.float16)

    def weighted(
        self, rows: int, step_rows: int, ends_window: bool
    ) -> contextlib.AbstractContextManager[None]:
        """In the block, this rank's gradients count by its share of the step's rows."""
        self.batch_weight, self.has_rows = rows, rows > 0
        return self.gradients.step(rows / step_rows, ends_window)

    def set_batch_weight(self, weight: float | torch.Tensor) -> None:
        """Weigh the batch by `weight`, not its rows. In a training step, this is a collective."""
        weight = float(weight)
        if not 0 <= weight < math.inf:
            raise InvalidValue(f"set_batch_weight got {weight}. Give a finite number, 0 or more.")
        if self.is_validating:
            self.batch_weight = weight
            return
        self.batch_weight = weight if self.has_rows else 0.0
        total = sum(own for (own,) in self.distributed.allgather_numbers([self.batch_weight]))
        self.gradients.weigh(self.batch_weight / total if total else 0.0)

    def _prepared(
        self,
        model: torch.nn.Module,
        shard: sharding.Shard,
        precision: object,
        compile: bool | dict[str, Any],
        ddp_options: dict[str, Any],
    ) -> torch.nn.Module:
        if not isinstance(model, torch.nn.Module):
            raise InvalidType(f"wrap_model takes a torch.nn.Module, not a {type(model).__name__}.")
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            raise InvalidType("wrap_model takes the place of DistributedDataParallel. Remove that.")
        if precision not in (None, "bfloat16", torch.bfloat16):
            raise InvalidValue(
                f"precision is {precision!r}. Give 'bfloat16'; for float16, call "
                "experimental.use_amp."
            )
        if shard and ddp_options:
            raise InvalidValue(
                f"{', '.join(ddp_options)} is for DDP, and shard replaces that. Drop it."
            )
        device, ranks = self.device, self.distributed.size
        units = sharding.units_of(model, shard) if shard else []
        if precision:
            _autocast_forward(model, device, torch.bfloat16)
        elif self.uses_amp and device.type == "cuda":
            _autocast_forward(model, device, torch.float16)
        for part in units or [model] if compile is not False else ():
            part.compile(**(compile if isinstance(compile, dict) else {}))

        if shard and torch.distributed.is_initialized():
            self.gradients.add_sharded(model)
            sharding.shard_model(model, units, device, self.gradients.before_sharded_forward)
            return model
        for part in (*units, model) if shard else ():
            sharding.materialize(part)
        model.to(device)
        if ranks > 1 and any(parameter.requires_grad for parameter in model.parameters()):
            return ParallelModel(model, device, self.distributed, **ddp_options)
        is_lazy = any(map(torch.nn.parameter.is_lazy, model.parameters(recurse=False)))
        return model if is_lazy else as_if_parallel(model)


def _autocast_forward(model: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Run the model's forward in `dtype`, and hand its outputs back as float32."""
    model.forward = functools.update_wrapper(
        functools.partial(_forward_in, device.type, dtype, model.forward), model.forward
    )


def drop_autocast(model: torch.nn.Module) -> None:
    """Undo `_autocast_forward`, and Accelerate's like of it."""
    forward = vars(model).get("forward")
    if "_original_forward" in vars(model) or getattr(forward, "func", None) is _forward_in:
        del model.forward


def _forward_in(
    device: str, dtype: torch.dtype, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with torch.autocast(device, dtype=dtype):
        outputs = forward(*args, **kwargs)
    return tree_map_only(torch.Tensor, lambda t: t.float() if t.dtype == dtype else t, outputs)
