"""What ranks and pods print: one stream for each rank in each attempt, and one for each pod."""

import contextlib
import heapq
import os
import time
import uuid
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from paceline.masking import mask
from paceline.store.folder import Folder, Format
from paceline.store.segments import Line, StreamReader, StreamWriter

_FORMAT = Format("paceline.log")
_SEND_SECONDS = 1.0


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
        self._stream = StreamWriter(
            folder, f"{pod or 'job'}.{source}", _FORMAT, header, _SEND_SECONDS
        )

    def write(self, texts: Sequence[str]) -> None:
        now, masked = round(time.time(), 6), [mask(text) for text in texts]
        if self._echo is not None:
            with contextlib.suppress(OSError):
                for text in masked:
                    os.write(self._echo, f"{self._label}{text}\n".encode(errors="replace"))
        self.write_timed([(now, text) for text in masked])

    def write_timed(self, lines: Sequence[tuple[float, str]]) -> None:
        with contextlib.suppress(OSError):  # a full disk must not take the launcher down
            self._stream.append({"time": moment, "text": text} for moment, text in lines)

    def flush(self, *, at_once: bool) -> None:
        with contextlib.suppress(OSError):
            self._stream.send(at_once=at_once)


class LogReader:
    def __init__(self, *folders: Folder, skip: Collection[str] = ()) -> None:
        """`skip` names segments that are not to be read, such as those of an earlier launch."""
        self._readers = [StreamReader(folder, _FORMAT, skip) for folder in folders]

    def read(self) -> Iterator[LogLine]:
        """The lines written since the last call, in time order."""
        segments = [_log_lines(*segment) for each in self._readers for segment in each.read()]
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
