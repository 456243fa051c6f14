"""Save the objects that training has made or swapped in, with their links to all others intact."""

import collections
import enum
import functools
import io
import pickle
import types
from collections.abc import Mapping
from typing import Any

import torch

from paceline.common.python_code import is_the_scripts

DATA = (torch.utils.data.Dataset, torch.utils.data.DataLoader, torch.utils.data.Sampler)
_OF_VALUES = frozenset(
    (
        *("builtins", "collections", "itertools", "functools", "operator", "types", "argparse"),
        *("pathlib", "datetime", "decimal", "fractions", "random", "numpy", "torch"),
    )
)
"""Libraries whose objects are values. Those of others may stand for a file or a connection."""
_NO_VALUES = (*DATA, io.IOBase, torch.utils.hooks.RemovableHandle)


@functools.cache
def holds_state(kind: Any) -> bool:
    """Return True for modules, for what has a state dict, and for the script's own classes."""
    if issubclass(kind, torch.nn.Module):
        return not issubclass(kind, torch.jit.ScriptModule)
    if issubclass(kind, (torch.optim.Optimizer, enum.Enum, type, *DATA)):
        return False
    is_namespace = kind.__name__ in ("Namespace", "SimpleNamespace")
    return is_namespace or is_the_scripts(kind.__module__) or hasattr(kind, "load_state_dict")


def kind_of(value: object) -> str:
    return str(getattr(value, "__qualname__", type(value).__qualname__))


class Objects:
    def __init__(self, model: torch.nn.Module, named: Mapping[str, object]) -> None:
        """A restarted script makes the `named` objects itself, so only links to them are saved."""
        self._model, self._named = model, named
        self._names = {id(thing): name for name, thing in reversed(list(named.items()))}

    def can_save(self, value: object) -> bool:
        try:
            self.dump(value)
        except Exception:  # a class of the script's may raise anything
            return False
        return True

    def dump(self, value: object) -> dict[str, Any]:
        """Tensors stay outside the pickle, where snapshots copy them and a load moves them."""
        tensors: dict[int, torch.Tensor] = {}
        places: dict[int, int] = {}
        parameters = {id(each): name for name, each in self._model.named_parameters()}

        def link(thing: Any) -> object:
            if id(thing) in self._names:
                return self._names[id(thing)]
            if isinstance(thing, torch.Tensor):
                tensors[id(thing)], index = thing, places.setdefault(id(thing), len(places))
                is_parameter = isinstance(thing, torch.nn.Parameter)
                trains = thing.requires_grad and thing.is_leaf
                return index, is_parameter, trains, parameters.get(id(thing))
            kind: Any = type(thing)
            if not _is_a_value(kind):
                raise pickle.PicklingError(kind_of(thing))
            return None

        file = io.BytesIO()
        type("Pickler", (pickle.Pickler,), {"persistent_id": staticmethod(link)})(file).dump(value)
        return {"pickle": file.getvalue(), "tensors": list(tensors.values())}

    def load(self, saved: Mapping[str, Any]) -> Any:
        parameters = dict(self._model.named_parameters())

        @functools.cache
        def follow(link: Any) -> object:
            if isinstance(link, str):
                return self._named[link]
            index, is_parameter, trains, name = link
            tensor, live = saved["tensors"][index], parameters.get(name)
            if live is not None and live.shape == tensor.shape:  # an optimizer may hold it
                live.detach().copy_(tensor)
                return live.requires_grad_(trains)
            return (
                torch.nn.Parameter(tensor, trains)
                if is_parameter
                else tensor.requires_grad_(trains)
            )

        kind = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(follow)})
        return kind(io.BytesIO(saved["pickle"])).load()


@functools.cache
def _is_a_value(kind: Any) -> bool:
    if issubclass(kind, _NO_VALUES):
        return False
    containers = (dict, list, tuple, set, collections.deque)
    by_name = (type, enum.Enum, types.FunctionType)
    is_usual = kind.__module__.partition(".")[0].lstrip("_") in _OF_VALUES
    return is_usual or issubclass(kind, (*containers, *by_name)) or holds_state(kind)
