"""Find keys that were meant to be one level deeper, and put them there.

The checks that follow then see the file that was meant, so one slip gives one finding.
"""

from collections.abc import Iterator
from typing import Any

from paceline.common.yaml_file import Node
from paceline.kubeflow.check.schemas import Schema, resolve

_FOUND_EVERYWHERE = ("name", "kind")


def reindent(node: Node, schema: Schema) -> Iterator[tuple[Any, Any]]:
    """Each key of the mapping that is about to be moved, with its new parent."""
    empty_above = None
    for key, child in list(node.value.items()):
        parent = _parent_for(key, node, schema, empty_above)
        if parent is None:
            empty_above = key if child.value is None else None
            continue
        yield key, parent
        home = node.value[parent]
        home.value = {**(home.value or {}), key: node.value.pop(key)}


def _parent_for(key: Any, node: Node, schema: Schema, empty_above: Any) -> Any:
    if key in schema.get("properties", ()):
        return None
    if empty_above is not None:
        inner = _schema_of(empty_above, schema)
        is_free_map = "properties" in schema and "additionalProperties" in inner
        if is_free_map or key in inner.get("properties", ()):
            return empty_above
    if "properties" not in schema or key in _FOUND_EVERYWHERE:
        return None
    siblings = (name for name, child in node.value.items() if isinstance(child.value, dict))
    homes = (name for name in siblings if key in _schema_of(name, schema).get("properties", ()))
    return next((name for name in homes if key not in node.value[name].value), None)


def _schema_of(key: Any, schema: Schema) -> Schema:
    inner = schema.get("properties", {}).get(key) or schema.get("additionalProperties")
    return resolve(inner) if isinstance(inner, dict) else {}
