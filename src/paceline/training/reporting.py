"""Send reduced metrics to the record and the screen. Only the chief has a Reporter."""

from paceline.store.metrics import TRAINING, VALIDATION, Report
from paceline.training.current_run import current_run
from paceline.training.display import Display
from paceline.training.metrics import Metrics, scalar
from paceline.training.progress import Progress
from paceline.training.recorder import Recorder
from paceline.training.replica import Replica


class Reporter:
    def __init__(self, replica: Replica, fit: int, progress: Progress) -> None:
        self._replica, self._fit = replica, fit
        events = replica.logs_to_tensorboard
        self.recorder = Recorder(current_run(), fit, progress.record, events)
        self.display = Display(progress.step)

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
