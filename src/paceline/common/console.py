"""Format counts, lists and sizes for messages, and print notices."""

import contextlib
import re
import sys
from collections.abc import Mapping, Sequence

# The sequences of ECMA-48, and the control characters but for backspace, tab and newline.
_ESCAPES = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]?|\x1b[\]PX^_][^\x07\x1b\x9c\n]*|\x1b[ -/]*[0-~]?"
    r"|[\x00-\x07\x0b-\x1f\x7f-\x9f]"
)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" * (len(names) > most))


def in_full(hparams: Mapping[str, object]) -> str:
    """Format hyperparameters. Unlike metrics, they are never rounded."""
    return ", ".join(f"{name} {value}" for name, value in hparams.items())


def without_escapes(text: str) -> str:
    """Drop a terminal's colours, links, titles and moves, and apply its backspaces."""
    first, *rest = _ESCAPES.sub("", text).split("\b")
    if not rest:
        return first
    kept = list(first)
    for part in rest:
        kept[-1:] = part
    return "".join(kept)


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
