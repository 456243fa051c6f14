"""What ranks and pods print: one stream for each rank in each attempt, and one for each pod."""

import collections
import contextlib
import heapq
import os
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from paceline.common.redaction import mask_all
from paceline.store.folder import DamagedFile, Folder, Format, JsonFile
from paceline.store.segments import Line, StreamReader, StreamWriter

_FORMAT = Format("paceline.log")
_SEND_SECONDS = 1.0
_UNFINISHED, _UNFINISHED_FORMAT = ".unfinished", Format("paceline.unfinished")
_SHOW_SECONDS = 0.5


@dataclass(frozen=True)
class LogLine:
    time: float
    pod: str
    rank: int | None
    """None for a line of the pod itself."""
    attempt: int | None
    text: str
    container: str | None = None
    """For the pods of a manifest."""


class LogWriter:
    def __init__(
        self,
        folder: Folder,
        pod: str,
        rank: int | None = None,
        attempt: int | None = None,
        container: str | None = None,
        echo: int | None = None,
    ) -> None:
        """`echo` is a descriptor that gets each line too: the output that `kubectl logs` shows."""
        self._echo, self._label = echo, "" if rank is None else f"[rank {rank}] "
        source = uuid.uuid4().hex[:8] if rank is None else f"rank-{rank}.attempt-{attempt}"
        header = {"pod": pod, "rank": rank, "attempt": attempt, "container": container}
        name = f"{pod or 'job'}.{source}"
        self._stream = StreamWriter(folder, name, _FORMAT, header, _SEND_SECONDS)
        self._header, self._unfinished = header, _unfinished_lines(folder, name + _UNFINISHED)
        self._showing: list[str] = []
        self._shown: list[str] = []
        self._shown_at = time.monotonic()

    def write(self, texts: Sequence[str]) -> None:
        now, masked = round(time.time(), 6), mask_all(texts)
        if self._echo is not None:
            with contextlib.suppress(OSError):
                for text in masked:
                    os.write(self._echo, f"{self._label}{text}\n".encode(errors="replace"))
        self.write_timed([(now, text) for text in masked])

    def write_timed(self, lines: Sequence[tuple[float, str]]) -> None:
        with contextlib.suppress(OSError):  # a full disk must not take the launcher down
            self._stream.append({"time": moment, "text": text} for moment, text in lines)

    def show(self, texts: Sequence[str]) -> None:
        """Lines that are still being redrawn. Each state takes the place of the one before."""
        self._showing = list(texts)

    def flush(self, *, at_once: bool) -> None:
        document, now = self._unfinished, time.monotonic()
        with contextlib.suppress(OSError):
            self._stream.send(at_once=at_once)
            is_due = at_once or now - self._shown_at > _SHOW_SECONDS * document.folder.poll_factor
            if is_due and self._showing != self._shown:
                self._shown, self._shown_at = self._showing, now
                texts = mask_all(self._shown)
                if texts:
                    state = {**self._header, "time": time.time(), "texts": texts}
                    document.write(state, durable=False)
                else:
                    document.folder.delete(document.name)


class LogReader:
    def __init__(
        self, *folders: Folder, skip: Collection[str] = (), is_wanted: Callable[[Line], bool] = bool
    ) -> None:
        """`skip` names segments that are not to be read, such as those of an earlier launch."""
        self._folders, self._skip, self._is_wanted = folders, skip, is_wanted
        self._readers = [StreamReader(folder, _FORMAT, skip, is_wanted) for folder in folders]

    def read(self) -> Iterator[LogLine]:
        """The lines written since the last call, in time order."""
        segments = [_log_lines(*segment) for each in self._readers for segment in each.read()]
        return iter(heapq.merge(*segments, key=lambda line: line.time))

    def last(self, count: int) -> Iterator[LogLine]:
        """In place of the first `read`, at a cost that follows `count`."""
        for reader in self._readers:
            reader.skip_to_last(count)
        return iter(collections.deque(self.read(), maxlen=count))

    def unfinished(self) -> Iterator[LogLine]:
        """The present state of lines that are being redrawn, such as progress bars."""
        for folder in self._folders:
            for name in folder.names():
                if name.endswith(_UNFINISHED) and name not in self._skip:
                    with contextlib.suppress(DamagedFile):
                        state = _unfinished_lines(folder, name).read()
                        if state and self._is_wanted(state):
                            lines = ({"time": state["time"], "text": t} for t in state["texts"])
                            yield from _log_lines(state, lines)


def _unfinished_lines(folder: Folder, name: str) -> JsonFile[dict[str, Any]]:
    return JsonFile(folder, name, _UNFINISHED_FORMAT, dict)


def _log_lines(header: Line, lines: Iterator[Line]) -> Iterator[LogLine]:
    for line in lines:
        yield LogLine(
            line["time"],
            header["pod"],
            header["rank"],
            header["attempt"],
            line["text"],
            header["container"],
        )
