"""A run's metrics as curves: each line is parsed once, and a long curve is thinned for drawing."""

import math
from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.store.folder import Folder
from paceline.store.metrics import COUNTERS, MetricsReplay
from paceline.store.segments import Line

BUCKETS = 400


@dataclass(frozen=True)
class Span:
    """A range of steps that includes both ends."""

    first: float = -math.inf
    last: float = math.inf


class _Series:
    """The values of one metric, packed so that a million take 8 MB."""

    def __init__(self) -> None:
        self.values = array("d")
        self._indexes, self._steps, self._counts = array("q"), array("q"), array("q")
        self._reported, self._reported_steps = array("d"), array("q")
        self._thinned: tuple[Span, dict[str, Any]] | None = None

    def add(self, report: Line, name: str) -> None:
        """Add a report's values: one for each step since the last report, or else its only one."""
        step, stated = report["step"], report["metrics"][name]
        values = report.get("per_step", {}).get(name) or [stated]
        first = step - len(values) + 1
        try:
            self.values.fromlist(values)
            stretches = [(step, len(values))]
        except (TypeError, OverflowError):
            numbers = {at: value for at, value in enumerate(values, first) if _is_number(value)}
            self.values.extend(numbers.values())
            stretches = [(at, 1) for at in numbers]
        for end, count in stretches:
            self._indexes.append(report["index"])
            self._steps.append(end)
            self._counts.append(count)
            self._reported.append(stated if _is_number(stated) else math.nan)
            self._reported_steps.extend((first, step))
            self._thinned = None

    def keep(self, reports: int) -> None:
        while self._indexes and self._indexes[-1] >= reports:
            self._indexes.pop()
            self._steps.pop()
            del self.values[-self._counts.pop() :], self._reported[-1], self._reported_steps[-2:]
            self._thinned = None

    def thinned(self, span: Span) -> dict[str, Any]:
        if self._thinned is None or self._thinned[0] != span:
            values, counts = np.array(self.values), np.array(self._counts)
            shifts = np.array(self._steps) - np.cumsum(counts) + 1
            steps = np.arange(len(values)) + np.repeat(shifts, counts)
            inside = (steps >= span.first) & (steps <= span.last)
            first, step = self._reported_steps[-2:]
            report = {"value": self._reported[-1], "first": first, "step": step}
            self._thinned = span, {"report": report, **_thin(steps[inside], values[inside])}
        return self._thinned[1]


class Curves:
    """Gives the same history as `read_metrics`, incrementally. Not thread-safe."""

    def __init__(self, folder: Folder) -> None:
        self._replay = MetricsReplay(folder)
        self._fits: dict[int, dict[tuple[str, str], _Series]] = {}

    def read(self, span: Span) -> list[dict[str, Any]]:
        """Return the curves. The `report` of each is its latest, as the log has printed it."""
        for fit, keep, reports in self._replay.read():
            known = self._fits.setdefault(fit, {})
            if keep is not None:
                for series in known.values():
                    series.keep(keep)
            for report in reports:
                self._add(known, report)
        return [
            {"fit": fit, "group": group, "name": name, **series.thinned(span)}
            for fit in sorted(self._fits)
            for (group, name), series in self._fits[fit].items()
            if series.values
        ]

    @property
    def objective(self) -> Line | None:
        """What ranks the latest training that names a metric for that, as of the last `read`."""
        named = self._replay.objectives
        return next((named[fit] for fit in sorted(named, reverse=True) if named[fit]), None)

    def values(self, group: str, name: str) -> list[float]:
        """Return a metric's values in all trainings, as of the last `read`."""
        own = (known[group, name] for known in self._fits.values() if (group, name) in known)
        return [value for series in own for value in series.values]

    @staticmethod
    def _add(known: dict[tuple[str, str], _Series], report: Line) -> None:
        for name in report["metrics"]:
            if name not in COUNTERS:
                if (key := (report["group"], name)) not in known:
                    known[key] = _Series()
                known[key].add(report, name)


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1024)


def _thin(steps: Any, values: Any) -> dict[str, Any]:
    """Reduce the values to buckets, each with its mean and, so that no spike is lost, extremes."""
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
