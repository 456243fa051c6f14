"""Things that the user should know, said once and by the chief alone."""

import os
import sys

_said: set[str] = set()


def notice(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"paceline: {text}", file=sys.stderr, flush=True)


def notice_once(text: str) -> None:
    if text not in _said:
        _said.add(text)
        notice(text)
