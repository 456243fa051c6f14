"""Write the chief's metrics to the run's history and to TensorBoard. It needs no torch."""

import contextlib
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from paceline.search.objective import Objective
from paceline.store.events import EventMark, EventWriter, events_folder
from paceline.store.metrics import MetricsWriter, Report, read_metrics
from paceline.training.console import notice_once
from paceline.training.current_run import CurrentRun


@dataclass(frozen=True)
class RecordMark:
    """How far the record had got at a checkpoint. A resume drops what came after."""

    reports: int = 0
    events: EventMark | None = None


class Recorder:
    latest: ClassVar["Recorder | None"] = None
    """The last one that this process has opened, which also takes TensorBoard's scalars."""

    def __init__(
        self,
        run: CurrentRun | None,
        fit: int,
        keep: RecordMark,
        events: bool,
        objective: Objective | None = None,
    ) -> None:
        Recorder.latest, self.fit = self, fit
        ranked_by = vars(objective) if objective and objective.metric else None
        self._metrics = (
            MetricsWriter(run.files.metrics, fit, keep.reports, ranked_by) if run else None
        )
        self._events: EventWriter | None = None
        if events and not (run and run.plan.shipped):  # those of pods are made from the metrics
            with self._events_are_optional():
                self._open_events(run, fit, keep)

    @contextlib.contextmanager
    def _events_are_optional(self) -> Iterator[None]:
        try:
            yield
        except (ImportError, OSError) as error:
            self._events = None
            notice_once(f"no TensorBoard events are written: {error}")

    def _open_events(self, run: CurrentRun | None, fit: int, keep: RecordMark) -> None:
        if run is None or self._metrics is None:
            name = f"{time.strftime('%b%d_%H-%M-%S')}_{uuid.uuid4().hex[:6]}"
            self._events = EventWriter(Path("runs", name), 1, keep.events)
            return
        folder = events_folder(Path(run.files.tensorboard.path), fit)
        is_there = keep.events is not None and (folder / keep.events.file).exists()
        self._events = EventWriter(folder, self._metrics.stream, keep.events if is_there else None)
        for report in () if is_there else read_metrics(run.files.metrics):
            if report.fit == fit:
                self._events.write(report)

    def write(self, report: Report, *, events: bool) -> None:
        if self._metrics:
            self._metrics.write(report)
        if self._events and events:
            with self._events_are_optional():
                self._events.write(report)

    def mark(self) -> RecordMark:
        return RecordMark(
            self._metrics.count if self._metrics else 0,
            self._events.mark() if self._events else None,
        )

    def sync(self) -> None:
        if self._metrics:
            self._metrics.sync()

    def close(self) -> None:
        if self._events:
            self._events.close()
            self._events = None
