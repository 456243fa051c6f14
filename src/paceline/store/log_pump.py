"""Carry what processes print from pipes into logs, line by line."""

import os
import selectors
import time
from collections.abc import Sequence
from typing import Protocol

_LONGEST_LINE = 64 * 2**10
_UNFINISHED_LINE_SECONDS = 2.0
_DRAIN_SECONDS = 1.0


class LineSink(Protocol):
    def write(self, texts: Sequence[str]) -> None: ...

    def flush(self, *, at_once: bool) -> None: ...


class LineSplitter:
    """Cuts bytes into lines. Of a line that redraws itself, it keeps a state now and then."""

    def __init__(self) -> None:
        self._rest = b""
        self._rest_since = 0.0

    def feed(self, data: bytes, now: float) -> list[str]:
        *lines, rest = (self._rest + data).split(b"\n")
        if lines or not self._rest:
            self._rest_since = now
        self._rest = rest
        overdue = now - self._rest_since > _UNFINISHED_LINE_SECONDS
        unfinished = self.flush() if overdue or len(rest) > _LONGEST_LINE else []
        return [*map(_as_shown, lines), *unfinished]

    def flush(self) -> list[str]:
        rest, self._rest = self._rest, b""
        return [_as_shown(rest)] if rest.strip() else []


def _as_shown(line: bytes) -> str:
    return line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")


class LogPump:
    def __init__(self) -> None:
        # Not epoll, whose registrations a forked child would share.
        self._pipes = selectors.PollSelector()

    def open(self, log: LineSink) -> int:
        """The write end of a new pipe that leads to `log`. The caller closes it."""
        read_end, write_end = os.pipe()
        self._pipes.register(read_end, selectors.EVENT_READ, (log, LineSplitter()))
        return write_end

    def pump(self, timeout: float) -> bool:
        """Wait up to `timeout` for output and store it. Returns whether there was any."""
        ready = {key.fd for key, _ in self._pipes.select(timeout)}
        for key in list(self._pipes.get_map().values()):
            log, splitter = key.data
            data = os.read(key.fd, _LONGEST_LINE) if key.fd in ready else b""
            if lines := splitter.feed(data, time.monotonic()):
                log.write(lines)
            log.flush(at_once=False)
            if key.fd in ready and not data:
                self._close(key)
        return bool(ready)

    def pump_what_is_there(self) -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self.pump(0) and time.monotonic() < deadline:
            pass

    def drain(self) -> None:
        """Store what is left and close the pipes, though a stray process may still hold one."""
        self.pump_what_is_there()
        for key in list(self._pipes.get_map().values()):
            self._close(key)

    def forget(self) -> None:
        """In a forked child: leave the pipes to the parent."""
        for key in self._pipes.get_map().values():
            os.close(key.fd)

    def _close(self, key: selectors.SelectorKey) -> None:
        log, splitter = key.data
        if lines := splitter.flush():
            log.write(lines)
        log.flush(at_once=True)
        self._pipes.unregister(key.fd)
        os.close(key.fd)
