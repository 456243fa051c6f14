"""The end of a run's logs, at a cost that does not grow with their size."""

import collections
import contextlib
import itertools
import json
from typing import Any

from paceline.store import logs
from paceline.store.folder import Folder
from paceline.store.segments import Line, parse_header

LINES = 1000
_LONGEST_LINE = 4000
_HEADER_BYTES = 4096
_BYTES_FOR_ALL, _FEWEST_BYTES, _MOST_BYTES = 2 * 2**20, 16 * 2**10, 256 * 2**10


class _Stream:
    """One writer's lines. Each has its own tail, so that a loud rank cannot hide a quiet one."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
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

    def _read(self, name: str, start: int, end: int) -> None:
        is_jump = start > self._offsets.get(name, 0)
        if is_jump:  # what came before would no longer be next to what follows
            self.is_cut = True
            self.lines.clear()
        data = self._folder.read_range(name, start, end) if start < end else b""
        if data and not self.header:
            where = f"{self._folder}/{name}"
            first = self._folder.read_range(name, 0, _HEADER_BYTES) if start else data
            self.header = parse_header(logs._FORMAT, first.partition(b"\n")[0], where) or {}
        for raw in data.split(b"\n")[:-1]:
            # A header, and a line that was torn or entered in its middle, are skipped.
            with contextlib.suppress(ValueError, KeyError, TypeError):
                text = (line := json.loads(raw))["text"]
                shown = text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}…"
                self.is_cut |= len(self.lines) == LINES
                self.lines.append((line["time"], name, start, shown))
            start += len(raw) + 1
        self._offsets[name] = start


class LogTail:
    """For one thread at a time."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._streams: dict[str, _Stream] = {}

    def read(self, source: str | None = None) -> dict[str, Any]:
        """The last lines in time order: of all, or of one of the `sources`."""
        segments: dict[str, dict[str, int]] = collections.defaultdict(dict)
        for name, size in self._folder.sizes().items():
            if name.endswith(".jsonl"):
                segments[name.rsplit(".", 2)[0]][name] = size
        budget = min(max(_BYTES_FOR_ALL // (len(segments) or 1), _FEWEST_BYTES), _MOST_BYTES)
        for name, sizes in segments.items():
            self._streams.setdefault(name, _Stream(self._folder)).catch_up(sizes, budget)
        labels = {each: _source(each.header) for each in self._streams.values() if each.header}
        wanted = [each for each in labels if source in (None, labels[each])]
        lines = sorted(
            itertools.chain.from_iterable(
                zip(each.lines, itertools.repeat(labels[each])) for each in wanted
            )
        )
        return {
            "sources": sorted(set(labels.values()), key=lambda label: (len(label), label)),
            "is_cut": len(lines) > LINES or any(each.is_cut for each in wanted),
            "lines": [
                {"id": f"{name}:{offset}", "time": time, "source": label, "text": text}
                for (time, name, offset, text), label in lines[-LINES:]
            ],
        }


def _source(header: Line) -> str:
    if header["rank"] is not None:
        return f"rank {header['rank']}"
    return "/".join(filter(None, (header["pod"], header["container"]))) or "job"
