"""What a model computes with beside its state dict, such as a temperature that training anneals.

A graph has these values built in, so it serves only the checkpoints at which they were the same.
"""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

STRUCTURE = "_modules"
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_DEEPEST, _MOST_ITEMS = 2, 256


def digests(model: torch.nn.Module) -> dict[str, str]:
    """Return one digest for each name of an attribute, over all the modules that have one."""
    values: dict[str, list[Any]] = defaultdict(list)
    for path, module in model.named_modules():
        shapes = {name: p.shape for name, p in module._parameters.items() if p is not None}
        values[STRUCTURE].append((path, type(module).__name__, shapes))
        for name in sorted(vars(module).keys() - _OF_EVERY_MODULE):
            values[name].append((path, _plain(vars(module)[name])))
        for name in sorted(module._non_persistent_buffers_set):
            values[name].append((path, _plain(module._buffers.get(name))))
    return {k: hashlib.sha256(repr(v).encode()).hexdigest()[:12] for k, v in values.items()}


@contextlib.contextmanager
def reading() -> Iterator[set[str]]:
    """Collect the names that the block reads from any module, but for those that it sets."""
    read, written, kind = {STRUCTURE}, set[str](), torch.nn.Module
    set_attribute = kind.__setattr__

    def get(module: torch.nn.Module, name: str) -> Any:
        read.add(name)
        return object.__getattribute__(module, name)

    def put(module: torch.nn.Module, name: str, value: Any) -> None:
        written.add(name)
        set_attribute(module, name, value)

    kind.__getattribute__, kind.__setattr__ = get, put  # type: ignore[assignment, method-assign]
    try:
        yield read
    finally:
        del kind.__getattribute__
        kind.__setattr__ = set_attribute  # type: ignore[method-assign]
        read -= written


def _plain(value: Any, depth: int = 0) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.nn.Parameter | torch.nn.Module):
        return None
    if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_meta:
        whole = value.detach()
        return value.shape, whole.sum().item(), whole.flatten()[::2].sum().item()
    if hasattr(value, "tobytes"):
        return hashlib.sha256(value.tobytes()).hexdigest()
    parts = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", ())
    if depth == _DEEPEST or len(parts) > _MOST_ITEMS:
        return None
    items = parts.items() if isinstance(parts, Mapping) else enumerate(parts)
    return [(_plain(key, _DEEPEST), _plain(item, depth + 1)) for key, item in items]
