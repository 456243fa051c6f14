"""Check a config's hyperparameters."""

import math
from typing import Any

from paceline.errors import did_you_mean
from paceline.job.yaml_file import Document, dotted
from paceline.search.space import ranges

_KEYS = {
    "const": ("val",),
    "int": ("minval", "maxval"),
    "double": ("minval", "maxval"),
    "log": ("base", "minval", "maxval"),
    "categorical": ("vals",),
}


def check(group: dict[str, Any], document: Document) -> None:
    for own, spec in ranges(group):
        place = ("hyperparameters", *own)
        if problem := _problem(spec):
            raise document.error(place, f"{dotted(place)} {problem}")


def _problem(spec: dict[str, Any]) -> str | None:
    kind = str(spec["type"])
    if kind not in _KEYS:
        return (
            f"has the unknown type '{kind}'.{did_you_mean(kind, _KEYS)} For a plain mapping with "
            "a key 'type', write {type: const, val: ...}."
        )
    needed = _KEYS[kind]
    if unknown := [str(key) for key in spec if key not in (*needed, "type", "count")]:
        return f"has the unknown key '{unknown[0]}'.{did_you_mean(unknown[0], needed)}"
    if missing := [key for key in needed if key not in spec]:
        return f"is of type {kind}, and needs {' and '.join(missing)}."
    if kind == "categorical" and not (isinstance(spec["vals"], list) and spec["vals"]):
        return "needs a list of at least one value in vals."
    if "minval" in needed:
        allowed = (int,) if kind == "int" else (int, float)
        if any(type(spec[key]) not in allowed for key in needed):
            return f"needs {'whole ' if kind == 'int' else ''}numbers in {', '.join(needed)}."
        if not spec["minval"] <= spec["maxval"] or spec.get("base", 1) <= 0:
            return "needs minval at most maxval" + (
                ", and a base above 0." if "base" in spec else "."
            )
        if not all(abs(spec[key]) < 1e300 for key in needed) or (
            kind == "log" and max(spec[k] * math.log10(spec["base"]) for k in needed[1:]) > 300
        ):
            return "is too large" + (": its bounds are exponents." if kind == "log" else ".")
    return None
