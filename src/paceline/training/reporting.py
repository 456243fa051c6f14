"""Record the chief's metrics in the run and for TensorBoard, and show them on the console."""

import contextlib
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.store.events import EventMark, EventWriter, events_folder
from paceline.store.metrics import (
    TRAINING,
    VALIDATION,
    MetricsWriter,
    Report,
    describe,
    read_metrics,
)
from paceline.training.console import notice_once
from paceline.training.current_run import CurrentRun, current_run
from paceline.training.metrics import Metrics, scalar
from paceline.training.replica import Replica

_SECONDS_BETWEEN_DRAWS = 0.1
_BAR_WIDTH = 24


@dataclass(frozen=True)
class RecordMark:
    """How far the record had got at a checkpoint. A resume drops what came after."""

    reports: int = 0
    events: EventMark | None = None


class Recorder:
    def __init__(self, run: CurrentRun | None, fit: int, keep: RecordMark, events: bool) -> None:
        self._metrics = MetricsWriter(run.files.metrics, fit, keep.reports) if run else None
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


class Display:
    def __init__(self, first_step: int) -> None:
        self._first_step = first_step
        self.total: int | None = None
        self._has_bar = sys.stdout.isatty() or type(sys.stdout).__module__.startswith("ipykernel")
        self._began = time.monotonic()
        self._drawn_at = 0.0
        self._drawn = ""
        self._latest = ""

    def advance(self, step: int) -> None:
        now = time.monotonic()
        if self._has_bar and (now - self._drawn_at > _SECONDS_BETWEEN_DRAWS or step == self.total):
            self._drawn_at = now
            rate = (step - self._first_step) / max(now - self._began, 1e-9)
            text = f"step {step}  {rate:.1f} steps/s"
            if self.total:
                filled = _BAR_WIDTH * min(step, self.total) // self.total
                minutes, seconds = divmod(int(max(self.total - step, 0) / rate), 60)
                bar = "#" * filled + "-" * (_BAR_WIDTH - filled)
                left = f"{minutes}:{seconds:02d} left"
                text = f"[{bar}] {step}/{self.total}  {rate:.1f} steps/s  {left}"
            self._draw(f"{text}  {self._latest}"[: shutil.get_terminal_size((120, 24)).columns - 1])

    def training(self, report: Report) -> None:
        self._latest = describe(_numbers(report.metrics))
        if not self._has_bar:
            of_total = f"/{self.total}" if self.total else ""
            self.say(f"step {report.step}{of_total}: {self._latest}".removesuffix(": "))

    def validation(self, report: Report) -> None:
        self.say(f"validation at step {report.step}: {describe(_numbers(report.metrics))}")

    def say(self, line: str) -> None:
        if self._drawn:
            self._draw("")
        print(line, flush=True)

    def close(self) -> None:
        if self._drawn:
            print(flush=True)

    def _draw(self, text: str) -> None:
        print(f"\r{text.ljust(len(self._drawn))}", end="" if text else "\r", flush=True)
        self._drawn = text


def _numbers(metrics: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value if isinstance(value, int) else scalar(value)
        for name, value in metrics.items()
        if scalar(value) is not None and getattr(value, "size", 1) == 1
    }


class Reporter:
    def __init__(self, replica: Replica, fit: int, step: int, keep: RecordMark) -> None:
        self._replica, self._fit = replica, fit
        events = replica.logs_to_tensorboard
        self.recorder = Recorder(current_run(), fit, keep, events)
        self.display = Display(step)

    def training(self, step: int, means: Metrics, steps: list[Metrics]) -> None:
        per_step = {name: [scalar(metrics[name]) for metrics in steps] for name in steps[0]}
        self.display.training(self._record(Report(TRAINING, step, means, per_step, self._fit)))

    def validation(self, step: int, metrics: Metrics) -> None:
        self.display.validation(self._record(Report(VALIDATION, step, metrics, fit=self._fit)))

    def close(self) -> None:
        self.recorder.close()
        self.display.close()

    def _record(self, report: Report) -> Report:
        self.recorder.write(report, events=self._replica.logs_to_tensorboard)
        return report
