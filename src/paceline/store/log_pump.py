"""Carry what processes print from pipes into logs, line by line."""

import os
import re
import selectors
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from paceline.common.redaction import may_end_in_a_secret

_LONGEST_LINE = 64 * 2**10
_UNFINISHED_LINE_SECONDS = 2.0
_DRAIN_SECONDS = 1.0
_REDRAW_SECONDS = 0.5
"""How long the cursor may stay below a redrawn line, and still come back to it."""
_MOVES = re.compile(rb"(\n|\r|\x1b\[[0-9]{0,3}A)")


class LineSink(Protocol):
    def write(self, texts: Sequence[str]) -> None: ...

    def show(self, texts: Sequence[str]) -> None: ...

    def flush(self, *, at_once: bool) -> None: ...


@dataclass
class _Row:
    since: float
    """When it was begun, or else when the cursor last went below it."""
    text: bytes = b""
    is_redrawn: bool = False


class LineSplitter:
    """Cuts bytes into lines, as a terminal would leave them: a redrawn line is given once."""

    def __init__(self) -> None:
        self._rows, self._cursor = [_Row(0.0)], 0
        self._overwrites = False

    def feed(self, data: bytes, now: float) -> list[str]:
        """Take more output, and return the lines that are now final."""
        final: list[bytes] = []
        row = self._rows[0]
        if (
            len(self._rows) == 1
            and not row.is_redrawn
            and b"\r" not in data
            and b"\x1b" not in data
        ):
            *final, rest = (row.text + data).split(b"\n")
            self._rows = [_Row(now if final or not row.text else row.since, rest)]
            if final[-1:] == [b""]:  # a bar that is not the first begins so
                self._rows.insert(0, _Row(now, final.pop()))
                self._cursor = 1
        else:
            for part in filter(None, _MOVES.split(data.replace(b"\r\n", b"\n"))):
                final += self._take(part, now)
        while self._cursor and now - self._rows[0].since > _REDRAW_SECONDS:
            final += self._pop(1)
        row = self._rows[self._cursor]
        is_overdue = not row.is_redrawn and now - row.since > _UNFINISHED_LINE_SECONDS
        is_cut = (is_overdue and row.text.strip()) or len(row.text) > _LONGEST_LINE
        if is_cut and not may_end_in_a_secret(row.text[-4096:].decode(errors="replace")):
            return [*map(_decoded, final), *self.flush()]
        return list(map(_decoded, final))

    def redrawn(self) -> list[str]:
        return [_decoded(row.text) for row in self._rows if row.is_redrawn and row.text.strip()]

    def flush(self) -> list[str]:
        self._cursor = len(self._rows)
        rest = self._pop(len(self._rows))
        self._rows, self._overwrites = [_Row(0.0)], False
        return list(map(_decoded, rest if rest and rest[-1].strip() else rest[:-1]))

    def _take(self, part: bytes, now: float) -> list[bytes]:
        row = self._rows[self._cursor]
        if not _MOVES.fullmatch(part):
            row.since = row.since if row.text else now
            row.text, self._overwrites = part if self._overwrites else row.text + part, False
            return []
        self._overwrites = True
        if part == b"\n":
            row.since, self._cursor = now, self._cursor + 1
            if self._cursor == len(self._rows):
                self._rows.append(_Row(now))
                self._overwrites = False
            return self._pop(self._cursor) if row.text and not row.is_redrawn else []
        if part != b"\r":
            self._cursor = max(self._cursor - int(part[2:-1] or 1), 0)
        self._rows[self._cursor].is_redrawn = True
        return []

    def _pop(self, count: int) -> list[bytes]:
        """Remove and return the top rows, without any progress bar that has erased itself."""
        popped, self._rows, self._cursor = (
            self._rows[:count],
            self._rows[count:],
            self._cursor - count,
        )
        return [row.text for row in popped if row.text.strip() or not row.is_redrawn]


def _decoded(line: bytes) -> str:
    return line.decode(errors="replace")


class LogPump:
    def __init__(self) -> None:
        # Not epoll, whose registrations a forked child would share.
        self._pipes = selectors.PollSelector()

    def open(self, log: LineSink) -> int:
        """Return the write end of a new pipe that leads to `log`. The caller closes it."""
        read_end, write_end = os.pipe()
        self._pipes.register(read_end, selectors.EVENT_READ, (log, LineSplitter()))
        return write_end

    def pump(self, timeout: float) -> bool:
        """Wait up to `timeout` for output and store it. Return True if there was any."""
        ready = {key.fd for key, _ in self._pipes.select(timeout)}
        for key in list(self._pipes.get_map().values()):
            log, splitter = key.data
            data = os.read(key.fd, _LONGEST_LINE) if key.fd in ready else b""
            if lines := splitter.feed(data, time.monotonic()):
                log.write(lines)
            if data or lines:
                log.show(splitter.redrawn())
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
        """Close a forked child's copies of the pipes, which belong to its parent."""
        for key in self._pipes.get_map().values():
            os.close(key.fd)

    def _close(self, key: selectors.SelectorKey) -> None:
        log, splitter = key.data
        if lines := splitter.flush():
            log.write(lines)
        log.show([])
        log.flush(at_once=True)
        self._pipes.unregister(key.fd)
        os.close(key.fd)
