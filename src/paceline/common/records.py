"""Dataclasses to and from JSON, for the side that has no pydantic."""

import dataclasses
import enum
import functools
import json
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Json = dict[str, Any]
T = TypeVar("T")

FLOAT_TAG = "$float"


def dump_json(value: Any, **options: Any) -> str:
    """JSON has no NaN or infinity, so they are written as {"$float": "nan"}."""
    try:
        return json.dumps(value, allow_nan=False, **options)
    except ValueError:
        return json.dumps(_tagged(value), allow_nan=False, **options)


def strict_json(value: Any, indent: int | None = None) -> str:
    """Format JSON for other programs. It has no NaN or Infinity, so those become strings."""
    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=str), indent=indent)


def load_json(text: bytes) -> Any:
    return json.loads(text, object_hook=_untagged if FLOAT_TAG.encode() in text else None)


def _tagged(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return {FLOAT_TAG: str(value)}
    if isinstance(value, dict):
        return {key: _tagged(item) for key, item in value.items()}
    return list(map(_tagged, value)) if isinstance(value, list | tuple) else value


def _untagged(data: dict[str, Any]) -> Any:
    is_tag = len(data) == 1 and data.get(FLOAT_TAG) in ("nan", "inf", "-inf")
    return float(data[FLOAT_TAG]) if is_tag else data


def to_json(record: Any) -> dict[str, Any]:
    return dataclasses.asdict(record)


def from_json(kind: type[T], data: Any) -> T:
    """Build `kind` from parsed JSON. Unknown keys are skipped, so formats can gain fields."""
    return typing.cast(T, _converter(typing.cast(Any, kind))(data))


@functools.cache
def _converter(kind: Any) -> Callable[[Any], Any]:
    """Return the converter for a type. Cached, since inspecting a type is slower than using it."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _converter(arguments[0])
    if origin is list:
        of_item = _converter(arguments[0])
        return _or_none(lambda items: [of_item(item) for item in items])
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {name: _converter(hint) for name, hint in typing.get_type_hints(kind).items()}
        return _or_none(lambda data: kind(**{k: fields[k](data[k]) for k in data if k in fields}))
    return _or_none(kind) if isinstance(kind, enum.EnumMeta) else lambda data: data


def _or_none(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda data: None if data is None else convert(data)


def json_encode(value: Any, indent: int | None = None, sort_keys: bool = False) -> str:
    """Encode values that may hold tensors, arrays and other objects as JSON."""
    return json.dumps(jsonable(value), indent=indent, sort_keys=sort_keys)


def jsonable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if hasattr(value, "tolist"):
        return jsonable(value.tolist())
    return value if value is None or isinstance(value, str | int | float) else str(value)
