"""Retry rules: exponential back-off, and waiting out an outage of the store."""

import time
from collections.abc import Callable
from typing import Protocol, TypeVar

T = TypeVar("T")

_LONGEST_DELAY = 30.0
_LONGEST_OUTAGE = 600.0


class Clock(Protocol):
    """The part of the `time` module that launchers and the operator use. Tests pass a fake."""

    def time(self) -> float: ...

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


def delay_before_retry(fruitless_retries: int) -> float:
    """Return 0, 1, 2, 4 and so on, up to 30 seconds."""
    return min(2.0 ** min(fruitless_retries - 1, 10), _LONGEST_DELAY) if fruitless_retries else 0.0


def retry_during_outage(action: Callable[[], T], clock: Clock = time) -> T:
    """Call `action` again while it raises ConnectionError, for up to ten minutes."""
    deadline = clock.monotonic() + _LONGEST_OUTAGE
    while True:
        try:
            return action()
        except ConnectionError:
            if clock.monotonic() >= deadline:
                raise
        clock.sleep(1.0)
