"""Report the chief's metrics: to the recorder, and on the console with a progress bar."""

import shutil
import sys
import time
from typing import Any

from paceline.search.objective import Objective
from paceline.store.metrics import (
    TRAINING,
    VALIDATION,
    Report,
    describe,
)
from paceline.training.current_run import current_run
from paceline.training.metrics import Metrics, scalar
from paceline.training.recorder import Recorder, RecordMark
from paceline.training.replica import Replica

_SECONDS_BETWEEN_DRAWS = 0.1
_BAR_WIDTH = 24


class Display:
    def __init__(self, first_step: int) -> None:
        self._first_step = first_step
        self.total: int | None = None
        self.is_quiet = False
        """A framework shows its own progress and metrics."""
        self._has_bar = sys.stdout.isatty() or type(sys.stdout).__module__.startswith("ipykernel")
        self._began = time.monotonic()
        self._drawn_at = 0.0
        self._drawn = ""
        self._latest = ""

    def advance(self, step: int) -> None:
        if self.is_quiet:
            return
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
        if not self.is_quiet:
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
    def __init__(
        self, replica: Replica, fit: int, step: int, keep: RecordMark, objective: Objective
    ) -> None:
        self._replica, self._fit = replica, fit
        events = replica.logs_to_tensorboard
        self.recorder = Recorder(current_run(), fit, keep, events, objective)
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
