"""Names of runs. They must do as Kubernetes names, with room for a pod's suffix."""

import itertools
import re
import unicodedata
from collections.abc import Iterator

_LONGEST = 44


def dns_safe(text: str) -> str:
    ascii_text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    name = re.sub(r"[^a-z0-9]+", "-", ascii_text.lower()).strip("-")
    if not name[:1].isalpha():
        name = f"run-{name}"
    return name[:_LONGEST].rstrip("-")


def with_suffixes(name: str) -> Iterator[str]:
    """`name`, `name-2`, `name-3` and so on."""
    yield name
    for number in itertools.count(2):
        yield f"{name}-{number}"
