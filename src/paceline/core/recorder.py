"""The chief's record of metrics: the run's history, and TensorBoard events."""

import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from paceline.core.current_run import CurrentRun
from paceline.core.notices import notice_once
from paceline.store.events import EventMark, EventWriter
from paceline.store.metrics import MetricsWriter, Report


@dataclass(frozen=True)
class RecordMark:
    """How far the record had got at a checkpoint. A resume drops what came after."""

    reports: int = 0
    events: EventMark | None = None


class Recorder:
    def __init__(self, run: CurrentRun | None, fit: int, keep: RecordMark, events: bool) -> None:
        self._metrics = MetricsWriter(run.files.metrics, fit, keep.reports) if run else None
        self._events: EventWriter | None = None
        if events:
            stream = self._metrics.stream if self._metrics else 1
            try:
                self._events = EventWriter(_events_folder(run, fit), stream, keep.events)
            except (ImportError, OSError) as error:
                notice_once(f"no TensorBoard events are written: {error}")

    def write(self, report: Report, *, events: bool) -> None:
        if self._metrics:
            self._metrics.write(report)
        if self._events and events:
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


def _events_folder(run: CurrentRun | None, fit: int) -> Path:
    if run is None:
        return Path("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{uuid.uuid4().hex[:6]}")
    return Path(run.files.tensorboard.path, f"fit-{fit + 1}" if fit else "")
