"""Validate a YAML document against a pydantic model, reporting each error's line and fix."""

import types
import typing
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from paceline.common.yaml_file import Document, Place, dotted
from paceline.errors import UsageError, did_you_mean

M = TypeVar("M", bound=BaseModel)

_MOST_FAULTS_SHOWN = 10
_EXPECTED = {
    "bool": "true or false",
    "dict": "a mapping of keys to values",
    "float": "a number",
    "int": "a whole number",
    "list": "a list",
    "model": "a mapping of keys to values",
    "string": "text",
}


def validated(model: type[M], document: Document) -> M:
    """Return the document as a `model`, or raise a UsageError that lists its errors."""
    try:
        return model.model_validate(document.root.plain())
    except ValidationError as error:
        faults = error.errors()
    if any([_read_as_text(document, fault) for fault in faults]):  # noqa: C419 - all must run
        return validated(model, document)
    faults.sort(key=lambda fault: document.find(fault["loc"])[0].line)
    lines = list(dict.fromkeys(_describe(model, document, fault) for fault in faults))
    if len(lines) > _MOST_FAULTS_SHOWN:
        lines[_MOST_FAULTS_SHOWN:] = [f"and {len(lines) - _MOST_FAULTS_SHOWN} more."]
    raise UsageError("\n".join(lines))


def _read_as_text(document: Document, fault: Any) -> bool:
    """Read `name: 2024` or `tag: 1.10` as text where text is wanted. Return True if changed."""
    node, is_exact = document.find(fault["loc"])
    if fault["type"] != "string_type" or not is_exact or not node.text or node.value is None:
        return False
    node.value = node.text
    return True


def _describe(model: type[BaseModel], document: Document, fault: Any) -> str:
    place: Place = fault["loc"]
    kind, name = fault["type"], dotted(place) or "the file"
    if kind in ("extra_forbidden", "invalid_key"):
        known = _keys_at(model, place[:-1])
        fix = did_you_mean(str(place[-1]), known) or " Remove it, or check its indentation."
        message = f"unknown key '{name}'.{fix}"
    elif kind == "missing":
        message = f"'{name}' is missing. Add it."
    elif kind == "value_error":
        message = f"{name} {fault['ctx']['error']}"
    elif kind == "literal_error":
        message = f"{name} is '{fault['input']}'. Give {fault['ctx']['expected']}."
    elif expected := _EXPECTED.get(kind.partition("_")[0]):
        message = f"{name} {'is empty, and ' if fault['input'] is None else ''}must be {expected}."
    else:
        message = f"{name} {fault['msg'].removeprefix('Input ').replace('should', 'must', 1)}."
    return f"{document.where(place)}: {message}"


def _keys_at(annotation: Any, place: Place) -> list[str]:
    """Return the keys that the model allows at `place`, to suggest one."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union, typing.Annotated):
        return _keys_at(arguments[0], place)
    if origin in (list, dict):
        return _keys_at(arguments[-1], place[1:])
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return []
    fields = {field.alias or name: field for name, field in annotation.model_fields.items()}
    if not place:
        return list(fields)
    return _keys_at(fields[place[0]].annotation, place[1:]) if place[0] in fields else []
