"""Checksums of a script's variables, by their names, so that `verify` can say which one is lost."""

import argparse
import collections
import contextlib
import functools
import io
import itertools
import operator
import random
import sys
import types
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import data

from paceline.common.python_code import is_the_scripts
from paceline.common.tensor_files import local_part
from paceline.store.traces import Kind, Values
from paceline.training import random_state
from paceline.training.checkpoint.tracking.scopes import script_frames
from paceline.training.data.fingerprints import digest
from paceline.training.data.loader import Recipe

_NUMBERS = (bool, int, float, np.number, np.bool_)
_SEQUENCES = (list, tuple, collections.deque, set, frozenset)
_DATA = (data.Dataset, data.DataLoader, data.Sampler, Recipe)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_NO_STATE = (str, bytes, type, types.ModuleType, io.IOBase, random.SystemRandom)
_PLAIN_BASES = ("builtins", "abc", "typing", "paceline", "torch")
_OF_ANY_MODULE = frozenset(vars(torch.nn.Module()))
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_GLOBAL_GENERATORS = {
    "cpu_rng_state": "torch",
    "gpu_rng_state": "torch.cuda",
    "np_rng_state": "numpy.random",
    "random_rng_state": "random",
}
_MOST_BYTES_READ, _COLUMNS = 4 * 2**20, 4093
_MOST_VARIABLES, _MOST_KEYS, _MOST_ITEMS, _DEEPEST = 5000, 32, 64, 6


def checksum(value: Any, *, sampled: bool = False) -> str:
    """Every element counts, unless `sampled`, which suits what may be a whole dataset."""
    return f"#{_crc(value, 0, sampled, _DEEPEST):08x}"


def _crc(value: Any, crc: int, sampled: bool, depth: int) -> int:
    if isinstance(value, torch.Tensor):
        return _crc_of_tensor(local_part(value.detach()), crc, sampled)
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return digest(value, crc) if sampled else zlib.crc32(value.tobytes(), crc)
    if isinstance(value, set | frozenset):
        items: Any = sorted(_crc(each, 0, sampled, 1) for each in value)
    elif isinstance(value, Mapping):
        items = list(value.values())
    elif isinstance(value, list | tuple):
        items = value
    elif isinstance(value, collections.deque | np.ndarray):
        items = list(value)
    elif not sampled and hasattr(value, "__dict__") and not callable(value):  # a batch's own class
        items = [each for name, each in vars(value).items() if not name.startswith("_")]
    else:
        return digest(value, crc)
    crc = digest(len(items), crc)
    for item in items[:: len(items) // _MOST_ITEMS + 1 if sampled else 1] if depth else ():
        crc = _crc(item, crc, sampled, depth - 1)
    return crc


def _crc_of_tensor(tensor: torch.Tensor, crc: int, sampled: bool) -> int:
    if tensor.is_nested:
        return _crc(tensor.unbind(), crc, sampled, 1)
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return _crc([tensor.indices(), tensor.values()], crc, sampled, 1)
    is_odd = tensor.is_meta or tensor.is_quantized or tensor.layout is not torch.strided
    if is_odd or type(tensor) is not torch.Tensor or not tensor.untyped_storage().size():
        return crc
    if sampled:
        return digest(tensor, crc, reads_gpu=True)
    flat = tensor.resolve_conj().contiguous().view(-1)
    if flat.nbytes <= _MOST_BYTES_READ:
        copy = torch.empty(flat.shape, dtype=flat.dtype, device="cpu").copy_(flat)
        return zlib.crc32(copy.view(torch.uint8).numpy().data, crc)
    # The bits are summed where they lie, in their own width, which needs no copy. A sample adds
    # the order of the rows, which the sums do not see.
    bits = flat.view(_INTEGERS[min(flat.element_size(), 8)])
    end = len(bits) - len(bits) % _COLUMNS
    sums = bits[:end].view(-1, _COLUMNS).sum(0, dtype=bits.dtype)
    return _crc([sums, bits[end:], digest(flat, reads_gpu=True)], crc, False, 1)


def script_variables(
    roots: Mapping[str, object], traced: Iterable[object], device: torch.device
) -> Values:
    """Return the global generators, and what the script's frames, its modules and `roots` hold.

    `traced` has the weights and optimizers that are compared anyway.
    """
    walk = _Walk(traced)
    for key, state in random_state.capture(device).items():
        walk.note(Kind.GLOBAL_GENERATOR, _GLOBAL_GENERATORS[key], _of_generator(state))
    named: dict[str, object] = {}
    for name, value in itertools.chain(_in_frames(), roots.items(), _in_modules()):
        named.setdefault(name, value)
    walk.visit_all(named)
    return walk.found


def _in_frames() -> Iterator[tuple[str, object]]:
    seen: set[str] = set()
    for each in script_frames():
        for name, value in _public(each.f_locals):
            yield f"{each.f_code.co_name}:{name}" if name in seen else name, value
            seen.add(name)


def _in_modules() -> Iterator[tuple[str, object]]:
    for module in sorted(filter(is_the_scripts, list(sys.modules))):
        held = getattr(sys.modules[module], "__dict__", {})
        if not str(held.get("__package__")).startswith("paceline"):
            prefix = "" if module == "__main__" else f"{module}."
            yield from ((prefix + name, value) for name, value in _public(held))


def _public(held: Mapping[str, object]) -> list[tuple[str, object]]:
    return [(k, v) for k, v in held.items() if k != "_" and not k.startswith("__")]


def _of_generator(state: Any) -> str:
    is_pythons = isinstance(state, tuple) and isinstance(state[1], tuple)
    return checksum(repr(state) if is_pythons else state)  # its 625 numbers are slow one by one


class _Walk:
    """Goes breadth first, so that an object gets its shortest name."""

    def __init__(self, traced: Iterable[object]) -> None:
        self.found: Values = {}
        self._traced = set(map(id, traced))
        self._seen: dict[tuple[int, bool], object] = {}
        self._queue: collections.deque[tuple[str, Any, bool]] = collections.deque()

    def note(self, kind: Kind, name: str, value: str) -> None:
        self.found.setdefault(kind.value, {})[name] = value

    def visit_all(self, named: Mapping[str, object]) -> None:
        self._queue.extend((name, value, False) for name, value in named.items())
        for _ in range(_MOST_VARIABLES):
            if not self._queue:
                return
            name, value, is_data = self._queue.popleft()
            if value is not None and id(value) not in self._traced:
                # An object of any library may be here, and may refuse to be looked at.
                with contextlib.suppress(Exception):
                    self._visit(name, value, is_data or isinstance(value, _DATA))

    def _visit(self, name: str, value: Any, is_data: bool) -> None:
        def note(kind: Kind, text: str) -> None:
            self.note(Kind.DATA if is_data else kind, name, text)

        if isinstance(value, _NO_STATE):
            return
        if isinstance(value, _NUMBERS):
            note(Kind.NUMBER, str(value))
        elif isinstance(value, random_state.GENERATORS):
            self.note(Kind.GENERATOR, name, _of_generator(random_state.state_of(value)))
        elif isinstance(value, torch.Tensor | np.ndarray):
            note(Kind.TENSOR, checksum(value, sampled=True))
        elif isinstance(value, dict) and _is_a_record(value):
            self._enter(value, ((f"{name}[{k!r}]", v) for k, v in value.items()), is_data)
        elif isinstance(value, (dict, *_SEQUENCES)):
            held = value.values() if isinstance(value, dict) else value
            items = list(itertools.islice(held, _MOST_KEYS))
            has_tensors = any(isinstance(each, torch.Tensor) for each in items)
            note(Kind.TENSOR if has_tensors else Kind.CONTAINER, checksum(value, sampled=True))
            if len(value) <= _MOST_KEYS and not isinstance(value, set | frozenset):
                objects = ((f"{name}[{i}]", v) for i, v in enumerate(items) if not _is_plain(v))
                self._enter(value, objects, is_data)
        elif isinstance(value, torch.nn.Module):
            self._visit_module(name, value)
        elif isinstance(value, types.FunctionType | types.MethodType | functools.partial):
            self._enter(value, ((f"{name}.{k}", v) for k, v in _held_by(value)), is_data)
        elif is_data or isinstance(value, _NAMESPACES) or is_the_scripts(type(value).__module__):
            self._enter(value, _attributes(name, value), is_data)
        elif isinstance(value, Iterator):
            place = getattr(value, "_num_yielded", None) or operator.length_hint(value)
            self.note(Kind.ITERATOR, name, checksum(place))
        elif hasattr(type(value), "state_dict"):
            is_optimizer = isinstance(value, torch.optim.Optimizer)  # whose state_dict may gather
            note(
                Kind.OBJECT,
                checksum(value.state if is_optimizer else value.state_dict(), sampled=True),
            )

    def _visit_module(self, name: str, module: torch.nn.Module) -> None:
        if (id(module), False) in self._seen:
            return
        weights = [*module.parameters(), *module.buffers()]
        if others := [each for each in weights if id(each) not in self._traced]:
            self.note(Kind.TENSOR, name, checksum(others, sampled=True))
        for path, each in module.named_modules(prefix=name):
            if is_the_scripts(type(each).__module__):
                self._enter(each, _attributes(path, each), False)
        self._seen[id(module), False] = module

    def _enter(self, holder: object, parts: Iterable[tuple[str, Any]], is_data: bool) -> None:
        if (id(holder), is_data) not in self._seen:
            self._seen[id(holder), is_data] = holder  # held, so that no other object gets its id
            self._queue.extend((name, part, is_data) for name, part in parts)


def _is_a_record(value: dict[Any, Any]) -> bool:
    """Return True for a dict of variables, unlike a table or a copy of a model's weights."""
    if len(value) > _MOST_KEYS or not all(isinstance(key, str) for key in value):
        return False
    return bool(value) and not all(isinstance(each, torch.Tensor) for each in value.values())


def _is_plain(value: object) -> bool:
    return isinstance(value, (*_NUMBERS, *_NO_STATE, *_SEQUENCES, torch.Tensor, np.ndarray))


def _attributes(name: str, holder: object) -> Iterator[tuple[str, Any]]:
    """Leave out what a library keeps for itself, as in a subclass of Lightning's module."""
    is_own = is_the_scripts(type(holder).__module__) and all(
        is_the_scripts(base.__module__) or base.__module__.partition(".")[0] in _PLAIN_BASES
        for base in type(holder).__mro__
    )
    inner = _OF_ANY_MODULE if isinstance(holder, torch.nn.Module) else ()
    slots = {key: getattr(holder, key, None) for key in getattr(holder, "__slots__", ())}
    for key, value in {**slots, **getattr(holder, "__dict__", {})}.items():
        if key not in inner and (is_own or not key.startswith("_")):
            yield f"{name}.{key}", value


def _held_by(function: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(function, functools.partial):
        yield from {"func": function.func, "args": function.args, **function.keywords}.items()
    elif isinstance(function, types.MethodType):
        yield "__self__", function.__self__
    elif is_the_scripts(function.__module__):
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        yield from ((key, cell.cell_contents) for key, cell in cells)
