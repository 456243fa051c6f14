"""Send reduced metrics to the record and the screen. Only the chief has a Reporter."""

from paceline.core.current_run import current_run
from paceline.core.recorder import Recorder
from paceline.pytorch.context import PyTorchTrialContext
from paceline.pytorch.display import Display
from paceline.pytorch.metrics import Metrics, scalar
from paceline.pytorch.progress import Progress
from paceline.store.metrics import TRAINING, VALIDATION, Report


class Reporter:
    def __init__(self, context: PyTorchTrialContext, fit: int, progress: Progress) -> None:
        self._context, self._fit = context, fit
        events = context.get_enable_tensorboard_logging()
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
        self.recorder.write(report, events=self._context.get_enable_tensorboard_logging())
        return report
