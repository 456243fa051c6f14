"""Names of runs. They must be valid Kubernetes names, with room for a pod's suffix."""

import hashlib
import itertools
import re
import unicodedata
from collections.abc import Iterator

IMAGE_NAME = r"\w[-\w.:/@]*"

_LONGEST = 44


def dns_safe(text: str) -> str:
    ascii_text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    name = re.sub(r"[^a-z0-9]+", "-", ascii_text.lower()).strip("-")
    if not name[:1].isalpha():
        name = f"run-{name}"
    return name[:_LONGEST].rstrip("-")


def names_for(given: str) -> list[str]:
    """Return the safe name, and one with a hash for when lr_1e+3 has taken lr_1e-3's."""
    plain = dns_safe(given)
    digest = hashlib.sha256(given.encode(errors="surrogateescape")).hexdigest()[:6]
    return [plain] if plain == given else [plain, f"{plain[: _LONGEST - 7].rstrip('-')}-{digest}"]


def is_pod_meant(pod: str, given: str) -> bool:
    """Match a pod by the end of its name. `worker-1` is also an Indexed Job's second pod."""
    index = re.fullmatch(r"worker-([0-9]+)", given)
    is_indexed = index and re.search(rf"-{index[1]}-[a-z0-9]{{5}}$", pod)
    return f"-{pod}".endswith(f"-{given}") or bool(is_indexed)


def with_suffixes(name: str) -> Iterator[str]:
    """Yield `name`, `name-2`, `name-3` and so on."""
    yield name
    for number in itertools.count(2):
        yield f"{name}-{number}"
