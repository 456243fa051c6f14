"""Notices for the user, which only the chief prints."""

import os
import sys

_shown: set[str] = set()


def notice(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"paceline: {text}", file=sys.stderr, flush=True)


def notice_once(text: str) -> None:
    if text not in _shown:
        _shown.add(text)
        notice(text)
