"""Parse Kubernetes resource quantities, such as 500m and 4Gi."""

import math
import re
from collections.abc import Mapping
from typing import Any

_QUANTITY = re.compile(
    r"([+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?"
)
_FACTORS = {
    "n": 1e-9,
    "u": 1e-6,
    "m": 1e-3,
    **{letter: 1000.0**power for power, letter in enumerate("kMGTPE", start=1)},
    **{f"{letter}i": 1024.0**power for power, letter in enumerate("KMGTPE", start=1)},
}


def parse_quantity(value: object) -> float | None:
    match = _QUANTITY.fullmatch(str(value)[:100])
    if match is None:
        return None
    number = float(match[1]) * _FACTORS[match[2]] if match[2] in _FACTORS else float(match[0])
    return number if math.isfinite(number) else None


def amount(resources: Mapping[str, Any] | None, name: str) -> float:
    """Return a container's limit for a resource, else its request, else 0."""
    sections = ((resources or {}).get(key) or {} for key in ("limits", "requests"))
    return next(filter(None, (parse_quantity(section.get(name)) for section in sections)), 0.0)


def gpus(resources: Mapping[str, Any] | None) -> int:
    return int(sum(amount(resources, f"{maker}.com/gpu") for maker in ("nvidia", "amd")))
