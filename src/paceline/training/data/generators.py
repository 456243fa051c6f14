"""The random generators and counters that a loader draws on, in the rank or in a worker."""

import collections
import functools
import pickle
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from paceline.common.seeds import derive
from paceline.training.random_state import GENERATORS, seed_with, set_state_of, state_of

_GLOBAL = {
    "torch": torch.default_generator,
    "numpy": np.random.mtrand._rand,
    "random": random._inst,
}
_MOST_OBJECTS, _MOST_ITEMS = 2000, 200
_NOT_ENTERED = (
    type,
    types.ModuleType,
    torch.Tensor,
    np.ndarray,
    torch.utils.data.dataloader._BaseDataLoaderIter,
)

States = dict[str, Any]


class Generators:
    """The global ones on the CPU, and those that the roots or their modules hold."""

    def __init__(self, *roots: object) -> None:
        self._held: dict[str, Any] = dict(_GLOBAL)
        self._counters: dict[str, tuple[dict[str, Any], str]] = {}
        modules = {"__main__"}
        for path, thing in _walk(roots):
            if isinstance(thing, GENERATORS):
                self._held[path] = thing
                continue
            modules.add(
                str(getattr(thing, "__module__", None))
                if _is_function(thing)
                else type(thing).__module__
            )
            if isinstance(thing, torch.utils.data.Sampler | torch.utils.data.Dataset):
                held = _attributes(thing)
                self._counters |= {f"{path}.{k}": (held, k) for k in held if type(held[k]) is int}
        for module in modules:
            found = _attributes(sys.modules.get(module)).items()
            self._held |= {f"{module}:{k}": v for k, v in found if type(v) in GENERATORS}

    def capture(self) -> States:
        return {path: state_of(each) for path, each in self._held.items()}

    def restore(self, states: States) -> None:
        for path in states.keys() & self._held.keys():
            set_state_of(self._held[path], states[path])

    def reseed(self, seed: int) -> None:
        """Seed all but the global ones. Those that the script has seeded alike stay alike."""
        for generator, path in self._own:
            seed_with(generator, derive(seed, path))

    @functools.cached_property
    def _own(self) -> list[tuple[Any, str]]:
        """Each generator, with the path of the first one that has the same state."""
        paths: dict[bytes, str] = {}
        return [
            (each, paths.setdefault(pickle.dumps(state_of(each)), path))
            for path, each in self._held.items()
            if not any(each is other for other in _GLOBAL.values())
        ]

    def counters(self) -> dict[str, int]:
        """Return the whole numbers in samplers and datasets, such as an epoch that one counts."""
        return {path: held.get(key, 0) for path, (held, key) in self._counters.items()}

    def set_counters(self, counters: dict[str, int]) -> None:
        for path in counters.keys() & self._counters.keys():
            held, key = self._counters[path]
            held[key] = counters[path]


def _walk(roots: tuple[object, ...]) -> Iterator[tuple[str, object]]:
    """Yield what the roots hold, nearest first, with a path that is the same in each process."""
    queue = collections.deque((str(index), root) for index, root in enumerate(roots))
    seen: set[int] = set()
    while queue and len(seen) < _MOST_OBJECTS:
        path, thing = queue.popleft()
        is_leaf = thing is None or isinstance(thing, (str, bytes, int, float, *_NOT_ENTERED))
        if not is_leaf and id(thing) not in seen:
            seen.add(id(thing))
            yield path, thing
            queue.extend((f"{path}.{name}", part) for name, part in _parts(thing))


def _parts(thing: Any) -> Any:
    if isinstance(thing, list | tuple | dict):
        items = thing.items() if isinstance(thing, dict) else enumerate(thing)
        return items if len(thing) <= _MOST_ITEMS else ()
    if isinstance(thing, functools.partial):
        return enumerate((thing.func, *thing.args, *thing.keywords.values()))
    if isinstance(thing, types.MethodType):
        return [("self", thing.__self__)]
    return _attributes(thing).items()


def _attributes(thing: object) -> dict[str, Any]:
    try:
        return vars(thing)
    except TypeError:
        return {}


def _is_function(thing: object) -> bool:
    return isinstance(thing, types.FunctionType)
