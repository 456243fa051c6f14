"""A run's metric history.

Each start of `fit` opens a stream and says how many earlier reports it keeps: those that its
checkpoint had seen. The others belong to steps that will be trained again.
"""

import time
from dataclasses import dataclass, field
from typing import Any

from paceline.common.records import from_json, jsonable
from paceline.store.folder import Folder, Format
from paceline.store.segments import StreamReader, StreamWriter

_FORMAT = Format("paceline.metrics")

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
    def __init__(self, folder: Folder, fit: int, keep: int) -> None:
        """`keep` is the `count` that the checkpoint recorded, or 0 on a fresh start."""
        self.count = keep
        self.stream = (folder / "claims").claim_number()
        header = {"stream": self.stream, "fit": fit, "keep": keep}
        self._writer = StreamWriter(folder, f"{self.stream:06d}", _FORMAT, header)
        self._writer.append([])

    def write(self, report: Report) -> None:
        self._writer.append([{"index": self.count, **jsonable(vars(report))}])
        self.count += 1

    def sync(self) -> None:
        self._writer.sync()


def read_metrics(folder: Folder) -> list[Report]:
    fits: dict[int, list[tuple[int, Report]]] = {}
    streams = set()
    for header, lines in StreamReader(folder, _FORMAT).read():
        history = fits.setdefault(header["fit"], [])
        if header["stream"] not in streams:
            streams.add(header["stream"])
            while history and history[-1][0] >= header["keep"]:
                history.pop()
        history.extend((line["index"], from_json(Report, line)) for line in lines)
    return [report for fit in sorted(fits) for _, report in fits[fit]]


def describe(metrics: dict[str, Any]) -> str:
    """For people: `loss 0.5312, accuracy 0.7604`."""
    shown = {name: value for name, value in metrics.items() if name not in COUNTERS}
    return ", ".join(f"{name} {format_value(value)}" for name, value in shown.items())


def format_value(value: Any) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"
