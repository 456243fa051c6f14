"""Dataclasses to and from JSON, for the side that has no pydantic."""

import dataclasses
import enum
import functools
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")


def to_json(record: Any) -> dict[str, Any]:
    return dataclasses.asdict(record)


def from_json(kind: type[T], data: Any) -> T:
    """Build `kind` from parsed JSON. Unknown keys are skipped, so formats can gain fields."""
    return typing.cast(T, _convert(kind, data))


@functools.cache
def _field_types(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _convert(kind: Any, data: Any) -> Any:
    if data is None:
        return None
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _convert(arguments[0], data)
    if origin is list:
        return [_convert(arguments[0], item) for item in data]
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = _field_types(kind)
        return kind(**{key: _convert(fields[key], data[key]) for key in data if key in fields})
    if isinstance(kind, enum.EnumMeta):
        return kind(data)
    return data
