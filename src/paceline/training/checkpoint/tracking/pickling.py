"""Pickle values with links to the objects that a restarted script makes for itself."""

import collections
import enum
import importlib
import io
import json
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from importlib.util import MAGIC_NUMBER
from pathlib import PurePath
from typing import Any

import torch

from paceline.training.checkpoint.frozen import has_checksum
from paceline.training.checkpoint.tracking.contents import MISSING, holds_state
from paceline.training.checkpoint.tracking.texts import hold_a_secret

PROTOCOL = 4
"""In later ones, an array hands the pickler a buffer, which is no value."""

_OF_VALUES = frozenset(
    (
        *("builtins", "collections", "itertools", "functools", "operator", "types", "argparse"),
        *("pathlib", "datetime", "decimal", "fractions", "random", "numpy", "pandas"),
        *("torch", "torchvision", "torchaudio"),
    )
)
"""Libraries whose objects are values. Those of others may stand for a file or a connection."""
_NO_VALUES = (io.IOBase, torch.utils.hooks.RemovableHandle)
_BY_VALUE = (dict, list, tuple, set, collections.deque, type, enum.Enum, types.FunctionType)
_NEVER_LINKED = frozenset((type(None), bool, int, float, bytes))


@dataclass(frozen=True)
class Links:
    of: Callable[[Any], object]
    """Returns the link to an object, a secret, or the weight that a tensor is a view of."""
    refused: Container[int]
    saved_optimizers: Iterable[torch.optim.Optimizer]
    """Their state is in the checkpoint already."""
    rebound_cells: Set[str]
    """A function that reads one of these variables cannot take its value along."""


def dump(values: Mapping[Any, Any], links: Links) -> tuple[dict[str, Any], dict[Any, list[str]]]:
    """Return the pickle of the values that can be saved, and their keys, with the text in each.

    Tensors stay outside the pickle, where snapshots copy them.
    """
    left_out: set[Any] = set()
    while True:
        pickler, texts = _Pickler(file := io.BytesIO(), links), {}
        for key in (key for key in values if key not in left_out):
            try:
                texts[key] = pickler.dump_without_secrets(values[key])
            except Exception:  # a class of the script's may raise anything
                left_out.add(key)
                break  # later values could refer to the half that it has written
        else:
            return {"pickle": file.getvalue(), "tensors": pickler.tensors}, texts


def load(
    saved: Mapping[str, Any], find: Callable[[Any], Any], device: torch.device
) -> Iterator[Any]:
    """Yield the values in turn, and then `MISSING` for ever. `find` follows a link."""
    unpickler = _Unpickler(saved, find, device)
    try:
        while True:
            misses = unpickler.misses
            value = unpickler.load()
            yield value if unpickler.misses == misses else MISSING
    except Exception:  # the end, or an edited script that lacks a class
        while True:
            yield MISSING


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, links: Links) -> None:
        super().__init__(file, PROTOCOL)
        self._links, self._places = links, dict[int, int]()
        self._saved_states = {id(each.state): i for i, each in enumerate(links.saved_optimizers)}
        self.tensors: list[torch.Tensor] = []
        self._texts: list[str] = []

    def dump_without_secrets(self, value: object) -> list[str]:
        self._texts = []
        self.dump(value)
        if self._texts and hold_a_secret(self._texts):
            raise pickle.PicklingError("a secret")
        return self._texts

    def persistent_id(self, thing: Any) -> object:
        kind = type(thing)
        if kind in _NEVER_LINKED:
            return None
        if thing is _make_function:  # not by its path, which may change
            return "function", None
        if (link := self._links.of(thing)) is not None:
            # As bytes, or the names in it would count as the script's text.
            return "link", json.dumps(link).encode()
        if kind is str or issubclass(kind, PurePath):
            self._texts.append(str(thing))
        if kind is str:
            return None
        if id(thing) in self._saved_states:
            return "state", self._saved_states[id(thing)]
        if has_checksum(thing) or (kind is torch.Tensor and thing.is_sparse):
            index = self._places.setdefault(id(thing), len(self.tensors))
            if index == len(self.tensors):
                self.tensors.append(thing)
            trains = thing.requires_grad and thing.is_leaf
            return "tensor", (index, kind is torch.nn.Parameter, trains, thing.is_cuda)
        if id(thing) in self._links.refused or not is_a_value(kind):
            raise pickle.PicklingError(kind.__name__)
        return None

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is types.FunctionType and "<" in thing.__qualname__:
            return self._reduce_function(thing)
        if not issubclass(type(thing), torch.optim.Optimizer):
            return NotImplemented
        # Its own pickle lacks a subclass's attributes. Hooks and patched methods cannot be saved.
        kind, held = type(thing), vars(thing).items()
        state = {k: v for k, v in held if not k.endswith("_hooks") and not hasattr(kind, k)}
        return object.__new__, (kind,), state

    def _reduce_function(self, function: types.FunctionType) -> Any:
        """Take a lambda or an inner function by its code, as the one in a new `LambdaLR`."""
        module, code = function.__globals__["__name__"], function.__code__
        is_importable = vars(sys.modules[module]) is function.__globals__
        if not (is_importable and self._links.rebound_cells.isdisjoint(code.co_freevars)):
            raise pickle.PicklingError(function.__qualname__)
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        defaults = function.__defaults__, function.__kwdefaults__
        return _make_function, (MAGIC_NUMBER, marshal.dumps(code), module, cells, *defaults)


def _make_function(
    python: bytes, code: bytes, module: str, cells: list[Any], defaults: Any, keyword_defaults: Any
) -> Any:
    if python != MAGIC_NUMBER:
        raise pickle.UnpicklingError("the code is for another version of Python")
    held, closure = vars(importlib.import_module(module)), tuple(map(types.CellType, cells))
    function = types.FunctionType(marshal.loads(code), held, None, defaults, closure)
    function.__kwdefaults__ = keyword_defaults
    return function


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, saved: Mapping[str, Any], find: Callable[[Any], Any], device: torch.device
    ) -> None:
        super().__init__(io.BytesIO(saved["pickle"]))
        self._tensors, self._find, self._device = saved["tensors"], find, device
        self._loaded: dict[Any, Any] = {}
        self.misses = 0

    def persistent_load(self, reference: Any) -> Any:
        if reference not in self._loaded:
            self._loaded[reference] = self._follow(*reference)
        self.misses += self._loaded[reference] is MISSING
        return self._loaded[reference]

    def _follow(self, kind: str, what: Any) -> Any:
        if kind == "link":
            return self._find(json.loads(what))
        if kind == "function":
            return _make_function
        if kind == "state":
            return collections.defaultdict(dict)
        index, is_parameter, trains, is_cuda = what
        # A copy, since one saved tensor may serve both the top of an epoch and its steps.
        tensor = self._tensors[index].detach().to(self._device if is_cuda else "cpu", copy=True)
        return torch.nn.Parameter(tensor, trains) if is_parameter else tensor.requires_grad_(trains)


def is_a_value(kind: Any) -> bool:
    if issubclass(kind, (torch.Tensor, *_NO_VALUES)):
        return False
    is_usual = kind.__module__.partition(".")[0].lstrip("_") in _OF_VALUES
    return is_usual or issubclass(kind, (*_BY_VALUE, torch.optim.Optimizer)) or holds_state(kind)
