"""Get a model ready for its ranks: its precision, compilation, and DDP or FSDP2."""

from typing import TYPE_CHECKING, Any

import torch

from paceline.errors import InvalidType, InvalidValue
from paceline.pytorch import sharding
from paceline.pytorch.parallel import ParallelModel, as_if_parallel
from paceline.pytorch.precision import autocast_forward

if TYPE_CHECKING:
    from paceline.pytorch.context import PyTorchTrialContext


def prepared(
    context: "PyTorchTrialContext",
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
            f"precision is {precision!r}. Give 'bfloat16'; for float16, call experimental.use_amp."
        )
    if shard and ddp_options:
        raise InvalidValue(
            f"{', '.join(ddp_options)} is for DDP, and shard replaces that. Drop it."
        )
    device, ranks = context.device, context.distributed.size
    units = sharding.units_of(model, shard) if shard else []
    if precision:
        autocast_forward(model, device, torch.bfloat16)
    elif context.experimental._uses_amp and device.type == "cuda":
        autocast_forward(model, device, torch.float16)
    for part in units or [model] if compile is not False else ():
        part.compile(**(compile if isinstance(compile, dict) else {}))

    if shard and torch.distributed.is_initialized():
        context._gradients.add_sharded(model)
        sharding.shard_model(model, units, device, context._gradients.before_sharded_forward)
        return model
    for part in (*units, model) if shard else ():
        sharding.materialize(part)
    model.to(device)
    if ranks > 1 and any(parameter.requires_grad for parameter in model.parameters()):
        return ParallelModel(model, device, context.distributed, **ddp_options)
    is_lazy = any(map(torch.nn.parameter.is_lazy, model.parameters(recurse=False)))
    return model if is_lazy else as_if_parallel(model)
