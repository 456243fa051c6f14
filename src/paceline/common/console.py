"""Format counts, lists and sizes for messages, and print notices."""

import contextlib
import sys
from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" * (len(names) > most))


def byte_size(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def tell(*notes: str) -> None:
    """Print notices for the user on stderr."""
    for note in notes:
        with contextlib.suppress(OSError):  # a closed terminal must not cost the run
            print(f"paceline: {note}", file=sys.stderr, flush=True)
