"""What ranks and pods print: one stream for each rank in each attempt, and one for each pod."""

import contextlib
import heapq
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from paceline.masking import mask
from paceline.store.folder import Folder, Format
from paceline.store.segments import Line, StreamReader, StreamWriter

_FORMAT = Format("paceline.log")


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
    ) -> None:
        source = uuid.uuid4().hex[:8] if rank is None else f"rank-{rank}.attempt-{attempt}"
        header = {"pod": pod, "rank": rank, "attempt": attempt, "container": container}
        self._stream = StreamWriter(folder, f"{pod or 'job'}.{source}", _FORMAT, header)

    def write(self, texts: Sequence[str]) -> None:
        now = round(time.time(), 6)
        with contextlib.suppress(OSError):  # a full disk must not take the launcher down
            self._stream.append({"time": now, "text": mask(text)} for text in texts)


class LogReader:
    def __init__(self, folder: Folder) -> None:
        self._streams = StreamReader(folder, _FORMAT)

    def skip_to_end(self) -> None:
        self._streams.skip_to_end()

    def read(self) -> Iterator[LogLine]:
        """The lines written since the last call, in time order."""
        segments = [_log_lines(header, lines) for header, lines in self._streams.read()]
        return iter(heapq.merge(*segments, key=lambda line: line.time))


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
