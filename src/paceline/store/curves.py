"""A run's metrics as curves: each line is parsed once, and a long curve is thinned for drawing."""

import math
from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.store import metrics
from paceline.store.folder import Folder
from paceline.store.segments import Line, parse_header, parse_lines

BUCKETS = 400


@dataclass(frozen=True)
class Span:
    """Of steps, with both ends."""

    first: float = -math.inf
    last: float = math.inf


class _Series:
    """Packed, so that a million values take 8 MB."""

    def __init__(self) -> None:
        self.values = array("d")
        self._indexes, self._steps, self._counts = array("q"), array("q"), array("q")
        self._thinned: tuple[Span, dict[str, Any]] | None = None

    def add(self, index: int, step: int, values: list[Any]) -> None:
        """The values of one report, which end at its step."""
        try:
            self.values.fromlist(values)
        except (TypeError, OverflowError):
            kept = [(at, v) for at, v in enumerate(values, step - len(values) + 1) if _is_number(v)]
            for at, value in kept:
                self.add(index, at, [value])
            return
        self._indexes.append(index)
        self._steps.append(step)
        self._counts.append(len(values))
        self._thinned = None

    def keep(self, reports: int) -> None:
        while self._indexes and self._indexes[-1] >= reports:
            self._indexes.pop()
            self._steps.pop()
            del self.values[-self._counts.pop() :]
            self._thinned = None

    def thinned(self, span: Span) -> dict[str, Any]:
        if self._thinned is None or self._thinned[0] != span:
            values, counts = np.array(self.values), np.array(self._counts)
            shifts = np.array(self._steps) - np.cumsum(counts) + 1
            steps = np.arange(len(values)) + np.repeat(shifts, counts)
            inside = (steps >= span.first) & (steps <= span.last)
            self._thinned = span, {"last": self.values[-1], **_thin(steps[inside], values[inside])}
        return self._thinned[1]


class Curves:
    """The same history as `read_metrics` gives. For one thread at a time."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._offsets: dict[str, int] = {}
        self._fit_of_segment: dict[str, int] = {}
        self._streams: set[int] = set()
        self._fits: dict[int, dict[tuple[str, str], _Series]] = {}

    def read(self, span: Span) -> list[dict[str, Any]]:
        for name, size in self._folder.sizes().items():
            if name.endswith(".jsonl") and size > self._offsets.get(name, 0):
                self._read_segment(name)
        return [
            {"fit": fit, "group": group, "name": name, **series.thinned(span)}
            for fit in sorted(self._fits)
            for (group, name), series in self._fits[fit].items()
            if series.values
        ]

    def _read_segment(self, name: str) -> None:
        offset = self._offsets.get(name, 0)
        data = self._folder.read(name, offset) or b""
        *lines, unfinished = data.split(b"\n")
        self._offsets[name] = offset + len(data) - len(unfinished)
        where = f"{self._folder}/{name}"
        if lines and not offset and (header := parse_header(metrics._FORMAT, lines.pop(0), where)):
            self._fit_of_segment[name] = header["fit"]
            known = self._fits.setdefault(header["fit"], {})
            for series in () if header["stream"] in self._streams else known.values():
                series.keep(header["keep"])
            self._streams.add(header["stream"])
        for report in parse_lines(lines if name in self._fit_of_segment else []):
            self._add(self._fits[self._fit_of_segment[name]], report)

    @staticmethod
    def _add(known: dict[tuple[str, str], _Series], report: Line) -> None:
        per_step = report.get("per_step", {})
        for name, value in report["metrics"].items():
            if name not in metrics.COUNTERS:
                if (key := (report["group"], name)) not in known:
                    known[key] = _Series()
                known[key].add(report["index"], report["step"], per_step.get(name) or [value])


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1024)


def _thin(steps: Any, values: Any) -> dict[str, Any]:
    """Each bucket gives its mean, and its extremes so that no spike is lost."""
    buckets = min(len(values), BUCKETS)
    edges = np.arange(buckets + 1) * len(values) // max(buckets, 1)
    starts, sizes, is_finite = edges[:-1], np.diff(edges), np.isfinite(values)
    finite = np.where(is_finite, values, np.nan)
    counts = np.add.reduceat(is_finite, starts, dtype=np.int64)
    low, high = np.fmin.reduceat(finite, starts), np.fmax.reduceat(finite, starts)
    shares = np.where(is_finite, values, 0) / np.repeat(np.maximum(counts, 1), sizes)
    with np.errstate(over="ignore"):
        mean = np.clip(np.add.reduceat(shares, starts), low, high)
    ends = steps[edges[1:] - 1]
    return {
        "points": len(values),
        "first": steps[starts].tolist(),
        "steps": ends.tolist(),
        "mean": _with_gaps(mean),
        "low": _with_gaps(low),
        "high": _with_gaps(high),
        "not_finite": ends[counts < sizes].tolist(),
    }


def _with_gaps(values: Any) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]
