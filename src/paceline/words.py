"""Small turns of phrase that messages share, and the way to say them."""

import contextlib
import sys


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def byte_size(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def tell(*notes: str) -> None:
    """To the person who is waiting."""
    for note in notes:
        with contextlib.suppress(OSError):  # a closed terminal must not cost the run
            print(f"paceline: {note}", file=sys.stderr, flush=True)
