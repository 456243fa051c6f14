"""Things that the user should know, said once and by the chief alone."""

import os
import sys
from typing import NoReturn

_said: set[str] = set()


def notice(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"paceline: {text}", file=sys.stderr, flush=True)


def reject(error: Exception) -> NoReturn:
    """End as a trial does that has raised InvalidHP."""
    print(f"paceline: the trial rejected its hyperparameters: {error}", file=sys.stderr)
    raise SystemExit(0) from error


def notice_once(text: str) -> None:
    if text not in _said:
        _said.add(text)
        notice(text)
