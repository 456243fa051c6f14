"""Note how a model is called: the shapes, types and ranges of its inputs, but not their rows."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from paceline.store.graphs import InputSpec

_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_MOST_OWN_CALLS = 3
_LARGEST_FLOAT = 1e4  # a mask may hold an infinity


@dataclass(frozen=True)
class Opaque:
    """Stands for an argument that is neither a tensor nor a setting."""

    kind: str


@dataclass(frozen=True)
class Call:
    part: str
    """The path of the module to call. Empty for the model itself."""
    args: list[Any]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: Mapping[str, Any], part: str = "") -> "Call":
        return cls(part, [*map(_described, args)], {k: _described(v) for k, v in kwargs.items()})


def bare(model: torch.nn.Module) -> torch.nn.Module:
    """Return the model inside DDP and torch.compile."""
    if isinstance(model, _WRAPPERS):
        return bare(model.module)
    return bare(inner) if (inner := model._modules.get("_orig_mod")) is not None else model


class CallWatcher:
    """Watches every module's calls until `stop`.

    A hook on the model would be copied, pickled and compiled with it.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        from torch._dynamo.callback import callback_handler

        self._model, self._compiler = model, callback_handler
        self._paths = {id(vars(module)): path for path, module in model.named_modules()}
        self._own: list[Call] = []
        self._of_parts: list[Call] = []
        original: Callable[..., Any] = torch.nn.Module.__call__

        def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            with contextlib.suppress(Exception):  # as for a tensor inside vmap
                self._note(bare(module), args, kwargs)
            return original(module, *args, **kwargs)

        self._original: Callable[..., Any] | None = original
        torch.nn.Module.__call__ = call  # type: ignore[method-assign]
        self._compiler.register_start_callback(self.stop)  # so that it compiles what it would have

    def stop(self, *_: object) -> None:
        if self._original:
            torch.nn.Module.__call__ = self._original  # type: ignore[method-assign]
            self._original = None
            # A new list, since the compiler may be going through this one.
            self._compiler.start_callbacks = [
                each for each in self._compiler.start_callbacks if each != self.stop
            ]

    @property
    def calls(self) -> list[Call]:
        """The calls to try, best first. A framework's outer call may be no call of `forward`."""
        return [*reversed(self._own), *self._of_parts]

    def _note(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        path = self._paths.get(id(vars(module)))
        if path == "" and len(self._own) < _MOST_OWN_CALLS:
            self._own.append(Call.of(args, kwargs))
        elif path and not self._of_parts and next(module.parameters(), None) is not None:
            # A Lightning module often calls its network, and never itself.
            has_forward = "forward" in {
                name for kind in _own_classes(self._model) for name in vars(kind)
            }
            is_whole = len([*module.parameters()]) == len([*self._model.parameters()])
            if has_forward or is_whole:
                self._of_parts.append(Call.of(args, kwargs, "" if has_forward else path))


def _own_classes(model: torch.nn.Module) -> list[type]:
    """Leave out the base classes, whose `forward` only raises."""
    return [
        kind for kind in type(model).__mro__ if kind.__name__ not in ("Module", "LightningModule")
    ]


def _described(value: Any, is_nested: bool = False) -> Any:
    if isinstance(value, torch.Tensor):
        return _spec_of(value)
    if value is None or (not is_nested and isinstance(value, bool | int | float | str)):
        return value
    if isinstance(value, Mapping):  # a batch may also carry ids and paths
        items = {key: _described(item, True) for key, item in value.items()}
        return {key: item for key, item in items.items() if not isinstance(item, Opaque)}
    if isinstance(value, list | tuple):
        parts = [_described(item, True) for item in value]
        if any(isinstance(leaf, InputSpec) for leaf in tree_leaves(parts)):
            return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return Opaque(type(value).__name__)


def _spec_of(tensor: torch.Tensor) -> InputSpec | Opaque:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_complex():
        return Opaque("sparse, nested or complex tensor")
    low = high = 0.0
    if tensor.numel() and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        low, high = (end.item() for end in tensor.detach().aminmax())
    if tensor.is_floating_point():
        low, high = (0.0 if math.isnan(end) else end for end in (low, high))
        low, high = (min(max(end, -_LARGEST_FLOAT), _LARGEST_FLOAT) for end in (low, high))
    dtype = str(tensor.dtype).removeprefix("torch.")
    return InputSpec("", dtype, list(tensor.shape), math.floor(low), math.ceil(high))
