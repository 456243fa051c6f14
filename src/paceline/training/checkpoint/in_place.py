"""Put saved values into the objects that a script holds, so that its references stay good."""

from collections import deque
from collections.abc import Iterable
from enum import Enum
from typing import Any

import numpy as np
import torch

from paceline.common.tensor_files import is_sharded
from paceline.training.checkpoint.optimizers import is_scheduler, with_inner
from paceline.training.random_state import GENERATORS, set_state_of, state_of


class InPlace:
    def __init__(self, weights: Iterable[torch.Tensor], optimizers: Iterable[Any] = ()) -> None:
        """A tensor that is an alias of one of `weights` is replaced, not written through."""
        self._optimizers = list(optimizers)
        self._written = {weight.data_ptr() for weight in weights if _is_plain(weight)}
        self._restored: dict[int, tuple[Any, Any]] = {}

    def restored(self, live: Any, saved: Any) -> Any:
        """Return `live` filled with the content of `saved` or, if that cannot be done, `saved`."""
        if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
            return self._tensor(live, saved)
        # A wrapped model is pickled as the plain one.
        is_wrapped = isinstance(saved, torch.nn.Module) and isinstance(live, type(saved))
        if (type(live) is not type(saved) and not is_wrapped) or live is saved:
            return self._reattached(saved)
        if id(live) in self._restored:  # two names for one object may have parted since
            return live if self._restored[id(live)][1] is saved else saved
        self._restored[id(live)] = live, saved  # first, since it may hold itself
        if (result := self._overwritten(live, saved)) is not live:
            del self._restored[id(live)]
        return result

    def _reattached(self, saved: Any) -> Any:
        """A scheduler that training has made comes with a copy of its optimizer."""
        for each in with_inner(saved) if is_scheduler(saved) else ():
            alike = (e for e in self._optimizers if _layout(e) == _layout(each.optimizer))
            each.optimizer = next(alike, each.optimizer)
        return saved

    def _overwritten(self, live: Any, saved: Any) -> Any:
        if isinstance(live, GENERATORS):
            set_state_of(live, state_of(saved))
        elif isinstance(live, torch.optim.Optimizer):
            pass  # a scheduler's state drags it along, and it is restored by itself
        elif isinstance(live, torch.nn.Module):
            live.load_state_dict(saved.state_dict())
        elif isinstance(live, np.ndarray):
            if (live.shape, live.dtype) != (saved.shape, saved.dtype) or not live.flags.writeable:
                return saved
            live[...] = saved
        elif isinstance(live, dict):
            self._fill(live, saved)
        elif isinstance(live, list | deque):
            items = [*map(self.restored, live, saved), *list(saved)[len(live) :]]
            live.clear()
            live.extend(items)
        elif type(live) is tuple and len(live) == len(saved):
            return tuple(map(self.restored, live, saved))
        elif isinstance(live, set):
            live.clear()
            live.update(saved)
        elif _has_only_attributes(live):
            self._fill(vars(live), vars(saved))
        else:
            return saved
        return live

    def attributes(self, thing: Any, state: Any) -> Any:
        """Return `state` so that a `load_state_dict` that sets attributes keeps their objects."""
        held = getattr(thing, "__dict__", {})
        if not isinstance(state, dict) or isinstance(thing, torch.nn.Module):
            return state
        objects = (k for k, v in state.items() if _is_an_object(v) and _is_an_object(held.get(k)))
        return {**state, **{key: self.restored(held[key], state[key]) for key in objects}}

    def _fill(self, live: dict[Any, Any], saved: dict[Any, Any]) -> None:
        items = {
            k: self.restored(live[k], v) if k in live else self._reattached(v)
            for k, v in saved.items()
        }
        live.clear()
        for key, value in items.items():
            live[key] = value

    def _tensor(self, live: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
        is_alike = (live.shape, live.dtype) == (saved.shape, saved.dtype)
        if not (is_alike and _is_plain(live) and _is_plain(saved) and live.is_contiguous()):
            return saved
        if live.data_ptr() in self._written:
            return live if isinstance(live, torch.nn.Parameter) else saved
        self._written.add(live.data_ptr())
        live.detach().copy_(saved)
        return live


def _layout(optimizer: Any) -> object:
    groups = optimizer.param_groups
    return type(optimizer), [(str(g.get("lr")), [p.shape for p in g["params"]]) for g in groups]


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not is_sharded(tensor)


def _has_only_attributes(value: Any) -> bool:
    """Return True if pickle takes the value's `__dict__` for all of its state."""
    kind: Any = type(value)
    is_usual = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    is_usual &= kind.__new__ is object.__new__ and not hasattr(kind, "__setstate__")
    return is_usual and hasattr(value, "__dict__") and not isinstance(value, type | Enum)


def _is_an_object(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_an_object, value))
    return isinstance(value, torch.optim.Optimizer) or _has_only_attributes(value)
