"""Words for the person who is waiting on a backend."""

import contextlib
import sys


def tell(*notes: str) -> None:
    for note in notes:
        with contextlib.suppress(OSError):  # a closed terminal must not cost the run
            print(f"paceline: {note}", file=sys.stderr, flush=True)
