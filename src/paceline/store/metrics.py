"""A run's metric history.

Each start of `fit` opens a stream and says how many earlier reports it keeps: those that its
checkpoint had seen. The others belong to steps that will be trained again.
"""

import dataclasses
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from paceline.common.records import from_json, jsonable
from paceline.store.folder import Folder, Format
from paceline.store.segments import Line, StreamReader, StreamWriter
from paceline.store.spool import Spool

_FORMAT = Format("paceline.metrics")

OUTSIDE_A_FIT = -1
"""The `fit` of what a script reports before any training that paceline knows of."""
TRAINING = "training"
VALIDATION = "validation"
COUNTERS = ("batches", "epochs")
"""Added to every report: how many of each are complete."""


@dataclass(frozen=True)
class Report:
    group: str
    step: int
    metrics: dict[str, Any]
    per_step: dict[str, list[float | None]] = field(default_factory=dict)
    """For training: each metric's value at every step since the last report, up to `step`."""
    fit: int = 0
    """Which call of `fit` in the script made it, from 0."""
    time: float = field(default_factory=time.time)


class MetricsWriter:
    def __init__(self, folder: Folder, fit: int, keep: int, objective: Line | None = None) -> None:
        """`keep` is the `count` that the checkpoint recorded, or 0 on a fresh start.

        `objective` names the validation metric that ranks this training, as a `searcher` does.
        """
        self.count = keep
        self.stream = (folder / "claims").claim_number()
        header = {"stream": self.stream, "fit": fit, "keep": keep, "objective": objective}
        self._writer = StreamWriter(folder, f"{self.stream:06d}", _FORMAT, header)
        self._lock = threading.Lock()  # a script may log from several threads
        self._writer.append([])

    def write(self, report: Report) -> None:
        with self._lock:
            self.count += 1
            self._writer.append([{"index": self.count - 1, **jsonable(vars(report))}])

    def sync(self) -> None:
        self._writer.sync()


class MetricsReplay:
    """Reads a run's history incrementally, and says where restarts have cut it back."""

    def __init__(self, folder: Folder) -> None:
        self._reader = StreamReader(folder, _FORMAT)
        self._streams: set[int] = set()
        self.objectives: dict[int, Line | None] = {}
        """What ranks each fit that has been read, as of its latest start."""

    def read(self) -> Iterator[tuple[int, int | None, Iterator[Line]]]:
        """Yield what is new since the last call, as (fit, keep, lines).

        Unless `keep` is None, first drop that fit's reports whose index is `keep` or more.
        """
        for header, lines in self._reader.read():
            is_restart = header["stream"] not in self._streams
            self._streams.add(header["stream"])
            self.objectives[header["fit"]] = header.get("objective")
            yield header["fit"], header["keep"] if is_restart else None, lines


def read_metrics(folder: Folder) -> list[Report]:
    if spool := Spool.for_folder(folder):  # a rank sees its own reports
        spool.records.send(folder)
    fits: dict[int, list[tuple[int, Report]]] = {}
    for fit, keep, lines in MetricsReplay(folder).read():
        history = fits.setdefault(fit, [])
        while keep is not None and history and history[-1][0] >= keep:
            history.pop()
        history.extend((line["index"], from_json(Report, line)) for line in lines)
    return [report for fit in sorted(fits) for _, report in fits[fit]]


def merged(reports: Iterable[Report]) -> list[Report]:
    """Join the reports of one step, since TensorBoard's scalars come one by one."""
    joined: list[Report] = []
    for report in reports:
        last = joined[-1] if joined else None
        is_same = last and (last.fit, last.group, last.step) == (
            report.fit,
            report.group,
            report.step,
        )
        if last and is_same and not last.metrics.keys() & report.metrics.keys():
            metrics, per_step = last.metrics | report.metrics, last.per_step | report.per_step
            joined[-1] = dataclasses.replace(last, metrics=metrics, per_step=per_step)
        else:
            joined.append(report)
    return joined


def describe(metrics: dict[str, Any]) -> str:
    """Format metrics for people: `loss 0.5312, accuracy 0.7604`."""
    shown = {name: value for name, value in metrics.items() if name not in COUNTERS}
    return ", ".join(f"{name} {format_value(value)}" for name, value in shown.items())


def format_value(value: Any) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"
