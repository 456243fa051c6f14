"""Pickle values together with the functions and classes that a notebook has defined."""

import inspect
import io
import json
import pickle
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from paceline.calls.source import reduce_code
from paceline.errors import InvalidValue
from paceline.store.folder import Format

MAX_BYTES = 256 * 2**20

_FORMAT = Format("paceline.pickle")
_DEEPEST_BLAME = 8
_sent_classes: weakref.WeakSet[type] = weakref.WeakSet()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return reduce_code(value)
        kind: Any = type(value)
        is_plain = isinstance(value, BaseException) and kind.__reduce__ is BaseException.__reduce__
        if is_plain and isinstance(kind.__init__, FunctionType):
            # Its `args` need not be what its own __init__ takes.
            return kind.__new__, (kind, *value.args), vars(value)
        if isinstance(value, type):
            _sent_classes.add(value)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if module.startswith("cloudpickle") and name == "_class_setstate":
            # A class that comes home is the original, whose methods must not become copies.
            return lambda kind, state: kind if kind in _sent_classes else found(kind, state)
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return _load_storage
        return found


def _load_storage(data: bytes) -> Any:
    import torch

    device = None if torch.cuda.is_available() else "cpu"
    return torch.load(io.BytesIO(data), map_location=device, weights_only=False)


def dumps(named: dict[str, Any]) -> bytes:
    """Pickle the values. The keys name them in the error for one that cannot be sent."""
    try:
        data = _pickled(list(named.values()))
    except Exception as error:  # pickling runs the objects' own code
        raise InvalidValue(_blame(named, error)) from None
    if len(data) > MAX_BYTES:
        raise InvalidValue(
            f"{', '.join(named)} would send {len(data) / 2**20:.0f} MiB, and the limit is "
            f"{MAX_BYTES // 2**20} MiB. Pass large values as files."
        )
    return json.dumps(_FORMAT.stamp({})).encode() + b"\n" + data


def loads(data: bytes, where: str) -> list[Any]:
    stream = io.BytesIO(data)
    _FORMAT.parse(stream.readline(), where)
    values: list[Any] = _Unpickler(stream).load()
    return values


def _pickled(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=5).dump(value)
    return buffer.getvalue()


def _can_be_sent(value: Any) -> bool:
    try:
        _pickled(value)
    except Exception:
        return False
    return True


def _blame(named: dict[str, Any], error: Exception) -> str:
    trail: dict[int, str] = {}
    parts: Iterator[tuple[str, Any]] = iter(named.items())
    while len(trail) < _DEEPEST_BLAME:
        guilty = ((n, v) for n, v in parts if id(v) not in trail and not _can_be_sent(v))
        if (found := next(guilty, None)) is None:
            break
        trail[id(found[1])], parts = found[0], _parts(found[1])
    return (
        f"{' -> '.join(trail.values()) or 'a value'} cannot be sent ({error}). Make that value "
        "where it is used, and send only plain data."
    )


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        yield from inspect.getclosurevars(value).nonlocals.items()
        used = _names_in(value.__code__)
        yield from ((name, item) for name, item in value.__globals__.items() if name in used)
        yield from (("a default", item) for item in value.__defaults__ or ())
    elif isinstance(value, dict):
        yield from ((repr(key), item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"item {index}", item) for index, item in enumerate(value))
    else:
        attributes = getattr(value, "__dict__", {}).items()
        own = ((n, item) for n, item in attributes if n not in ("__dict__", "__weakref__"))
        yield from own


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)
