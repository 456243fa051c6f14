"""FSDP2: each rank holds a part of the weights, their gradients and the optimizer's state."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from paceline.common.tensor_files import is_sharded
from paceline.errors import InvalidType, InvalidValue

Shard = bool | type[nn.Module] | Sequence[type[nn.Module]]
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def units_of(model: nn.Module, shard: Shard) -> list[nn.Module]:
    """Return the parts whose weights are gathered together, innermost first, but not the root."""
    if isinstance(shard, bool):
        found = list(_blocks(model))
    else:
        classes = tuple(shard) if isinstance(shard, Sequence) else (shard,)
        if not all(isinstance(each, type) for each in classes):
            raise InvalidType(f"shard is {shard!r}. Give True, or the classes of the blocks.")
        found = [each for each in model.modules() if isinstance(each, classes)][::-1]
        if not found:
            raise InvalidValue(f"the model has no {classes[0].__name__}. Give shard=True.")
    uses = _uses(model)
    # Tied weights must be gathered together, so they are left to the root.
    return [u for u in dict.fromkeys(found) if u is not model and _uses(u).items() <= uses.items()]


def shard_model(
    model: nn.Module,
    units: list[nn.Module],
    device: torch.device,
    before_forward: Callable[[nn.Module, Any], None],
) -> None:
    """Shard unit by unit, so that no device holds all. Ranks start from the chief's values."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if device.type == "cpu" and not hasattr(torch.cpu.Stream, "record_event"):
        raise InvalidValue(
            f"torch {torch.__version__} cannot shard on the CPU. Upgrade it, or leave out shard=."
        )
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in (*units, model):
        materialize(unit)
        for tensor in (*unit.parameters(), *unit.buffers()):
            if not is_sharded(tensor):
                tensor.data = tensor.data.to(device).contiguous()
                if tensor.numel():
                    dist.broadcast(tensor.data.view(-1).view(torch.uint8), src=0)
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        unit.register_forward_pre_hook(torch.compiler.disable(before_forward))


def materialize(unit: nn.Module) -> None:
    """Give first values to what was built on the meta device."""
    made: dict[torch.Tensor, torch.Tensor] = {}
    fresh = []
    for module in unit.modules():
        own = {**dict(module.named_parameters(recurse=False)), **module._buffers}
        empty = {name: t for name, t in own.items() if t is not None and t.is_meta}
        for name, old in empty.items():
            new = torch.empty_like(old, device="cpu")
            new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            setattr(module, name, made.setdefault(old, new))
        fresh += [module] if empty else []
    for module in reversed(fresh):  # a parent may overrule its children
        resets = (getattr(module, name, None) for name in ("reset_parameters", "_reset_parameters"))
        if (reset := next(filter(None, resets), None)) is None:
            raise InvalidValue(
                f"{type(module).__name__} is on the meta device and has no reset_parameters. "
                "Define that, or build the model on the CPU."
            )
        reset()


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield list members that have layers. An in-place op after a bare layer would break FSDP."""
    for child in module.children():
        has_layers = any(_uses(inner) for inner in child.children())
        has_forward = type(child).forward is not nn.Module.forward
        if isinstance(module, _LISTS) and has_layers and has_forward:
            yield child
        else:
            yield from _blocks(child)


def _uses(module: nn.Module) -> collections.Counter[int]:
    return collections.Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
