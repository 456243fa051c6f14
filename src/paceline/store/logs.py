"""What ranks and pods print: one stream for each rank in each attempt, and one for each pod."""

import collections
import contextlib
import heapq
import itertools
import json
import os
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from paceline.common.console import without_escapes
from paceline.common.redaction import mask_all
from paceline.store.folder import DamagedFile, Folder, Format, JsonFile
from paceline.store.segments import Line, StreamReader, StreamWriter, parse_header

_FORMAT = Format("paceline.log")
_UNFINISHED, _UNFINISHED_FORMAT = ".unfinished", Format("paceline.unfinished")
_SHOW_SECONDS = 0.5
LINES = 1000
_LONGEST_LINE = 4000
_HEADER_BYTES = 4096
_BYTES_FOR_ALL, _FEWEST_BYTES, _MOST_BYTES = 2 * 2**20, 16 * 2**10, 256 * 2**10
_BYTES_SEARCHED_AT_ONCE = 8 * 2**20


@dataclass(frozen=True)
class LogLine:
    time: float
    pod: str
    rank: int | None
    """None for a line of the pod itself."""
    attempt: int | None
    text: str
    container: str | None = None
    """Set only for the pods of a manifest."""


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
        self._stream = StreamWriter(folder, name, _FORMAT, header)
        self._header = header
        self._unfinished = _unfinished_lines(self._stream.folder, name + _UNFINISHED)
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
        """Replace the lines that are still being redrawn, such as progress bars."""
        self._showing = list(texts)

    def flush(self, *, at_once: bool) -> None:
        document, now = self._unfinished, time.monotonic()
        with contextlib.suppress(OSError):
            is_due = at_once or now - self._shown_at > _SHOW_SECONDS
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
        """Return the lines written since the last call, in time order."""
        segments = [_log_lines(*segment) for each in self._readers for segment in each.read()]
        return iter(heapq.merge(*segments, key=lambda line: line.time))

    def last(self, count: int) -> Iterator[LogLine]:
        """Like the first `read`, but read and return only the last `count` lines."""
        for reader in self._readers:
            reader.skip_to_last(count)
        return iter(collections.deque(self.read(), maxlen=count))

    def unfinished(self) -> Iterator[LogLine]:
        """Yield the present state of lines that are being redrawn, such as progress bars."""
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


class _StreamTail:
    """One writer's last lines. Each has its own tail, so a loud rank cannot hide a quiet one."""

    def __init__(self, folder: Folder, word: str) -> None:
        self._folder, self._word = folder, word
        self._offsets: dict[str, int] = {}
        self.header: Line = {}
        self.lines: collections.deque[tuple[float, str, int, str]] = collections.deque(maxlen=LINES)
        self.is_cut = False

    def catch_up(self, sizes: dict[str, int], budget: int) -> None:
        starts = {}
        for name, size in reversed(sizes.items()):
            if size > (offset := self._offsets.get(name, 0)):
                starts[name] = max(offset, size - budget)
                budget -= size - starts[name]
        for name, start in reversed(starts.items()):
            self._read(name, start, sizes[name])

    def search(self, sizes: dict[str, int], budget: int) -> tuple[int, int]:
        """Read on without skipping. Return the bytes that this has read, and those it has left."""
        read = left = 0
        for name, size in sizes.items():
            start = self._offsets.get(name, 0)
            end = min(size, start + _BYTES_SEARCHED_AT_ONCE) if read < budget else start
            self._read(name, start, end)
            if end < size and self._offsets[name] == start:  # within one giant line
                self._offsets[name] = end
            read, left = read + end - start, left + size - end
        return read, left

    def _read(self, name: str, start: int, end: int) -> None:
        is_jump = start > self._offsets.get(name, 0)
        if is_jump:  # what came before would no longer be next to what follows
            self.is_cut = True
            self.lines.clear()
        data = self._folder.read_range(name, start, end) if start < end else b""
        if data and not self.header:
            where = f"{self._folder}/{name}"
            first = self._folder.read_range(name, 0, _HEADER_BYTES) if start else data
            self.header = parse_header(_FORMAT, first.partition(b"\n")[0], where) or {}
        word = self._word.encode(errors="replace")
        for raw in data.split(b"\n")[:-1]:
            # Plain ASCII is stored as it is, so most lines that do not fit need no parsing.
            if word in raw.lower() or b"\\" in raw or not raw.isascii():
                # A header, and a line that was torn or entered in its middle, are skipped.
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    self._take(json.loads(raw), name, start)
            start += len(raw) + 1
        self._offsets[name] = start

    def _take(self, line: Line, name: str, offset: int) -> None:
        text = without_escapes(line["text"])
        if (found := text.lower().find(self._word)) < 0:
            return
        if found + len(self._word) > _LONGEST_LINE:
            text = f"…{text[max(found - 80, 0) :]}"
        shown = text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}…"
        self.is_cut |= len(self.lines) == LINES
        self.lines.append((line["time"], name, offset, shown))


class LogTail:
    """The end of a run's logs, at a cost that does not grow with their size. Not thread-safe.

    With a `word`, the last lines that hold it in any case. Each `read` then searches a further
    part of the logs, until `bytes_left` is 0.
    """

    def __init__(self, folder: Folder, word: str = "") -> None:
        self._folder, self._word = folder, word.lower()
        self._streams: dict[str, _StreamTail] = {}

    def read(self, source: str | None = None) -> dict[str, Any]:
        """Return the last lines in time order, of all sources or of one."""
        segments: dict[str, dict[str, int]] = collections.defaultdict(dict)
        for name, size in self._folder.sizes().items():
            if name.endswith(".jsonl"):
                segments[name.rsplit(".", 2)[0]][name] = size
        budget = min(max(_BYTES_FOR_ALL // (len(segments) or 1), _FEWEST_BYTES), _MOST_BYTES)
        to_search, bytes_left = _BYTES_SEARCHED_AT_ONCE, 0
        for name, sizes in segments.items():
            stream = self._streams.setdefault(name, _StreamTail(self._folder, self._word))
            if self._word:
                read, left = stream.search(sizes, to_search)
                to_search, bytes_left = to_search - read, bytes_left + left
            else:
                stream.catch_up(sizes, budget)
        labels = {
            each: _source_label(each.header) for each in self._streams.values() if each.header
        }
        wanted = [each for each in labels if source in (None, labels[each])]
        lines = sorted(
            itertools.chain.from_iterable(
                zip(each.lines, itertools.repeat(labels[each])) for each in wanted
            )
        )
        return {
            "sources": sorted(set(labels.values()), key=lambda label: (len(label), label)),
            "is_cut": len(lines) > LINES or any(each.is_cut for each in wanted),
            "bytes_left": bytes_left,
            "lines": [
                {"id": f"{name}:{offset}", "time": time, "source": label, "text": text}
                for (time, name, offset, text), label in lines[-LINES:]
            ],
        }


def _source_label(header: Line) -> str:
    if header["rank"] is not None:
        return f"rank {header['rank']}"
    return "/".join(filter(None, (header["pod"], header["container"]))) or "job"
