"""Turn a config's hyperparameters into one trial's values."""

import random
from typing import Any

from paceline.errors import did_you_mean
from paceline.job.yaml_file import Document, Place, dotted

_KEYS = {
    "const": ("val",),
    "int": ("minval", "maxval"),
    "double": ("minval", "maxval"),
    "log": ("base", "minval", "maxval"),
    "categorical": ("vals",),
}


def draw(value: Any, seed: int, document: Document, place: Place = ("hyperparameters",)) -> Any:
    """Each value depends on the seed and its own name, so changing one leaves the others."""
    if not isinstance(value, dict):
        return value
    if "type" not in value or len(place) == 1:
        return {key: draw(item, seed, document, (*place, key)) for key, item in value.items()}
    if problem := _problem(value):
        raise document.error(place, f"{dotted(place)} {problem}")
    kind, generator = value["type"], random.Random(f"{seed} {dotted(place)}")
    if kind == "const":
        return value["val"]
    if kind == "categorical":
        return generator.choice(value["vals"])
    if kind == "int":
        return generator.randint(value["minval"], value["maxval"])
    drawn = generator.uniform(value["minval"], value["maxval"])
    try:
        return value["base"] ** drawn if kind == "log" else drawn
    except OverflowError:
        raise document.error(
            place, f"{dotted(place)} is too large: its bounds are exponents."
        ) from None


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
    return None
