"""Say how far a transfer has got: in place on a terminal, and by a line now and then elsewhere."""

import sys
import threading
import time

from paceline.common.console import byte_size, tell

_SECONDS_ON_A_TERMINAL, _SECONDS_IN_A_LOG = 0.2, 10.0


class Progress:
    def __init__(self, doing: str, total: int) -> None:
        self._doing, self._total, self._done = doing, total, 0
        self._is_terminal = sys.stderr.isatty()
        self._shown_at, self._has_shown = time.monotonic(), False
        self._lock = threading.Lock()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._is_terminal and self._has_shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        if kind is KeyboardInterrupt:
            tell("stopped. The same command goes on from here.")

    def add(self, count: int) -> None:
        with self._lock:
            self._done += count
            pause = _SECONDS_ON_A_TERMINAL if self._is_terminal else _SECONDS_IN_A_LOG
            if time.monotonic() - self._shown_at < pause:
                return
            self._shown_at, self._has_shown = time.monotonic(), True
            text = f"paceline: {self._doing}: {byte_size(self._done)}"
            if self._total:
                text += f" of {byte_size(self._total)} ({min(self._done / self._total, 1):.0%})"
            line = f"\r{text}\x1b[K" if self._is_terminal else f"{text}\n"
            print(line, end="", file=sys.stderr, flush=True)
