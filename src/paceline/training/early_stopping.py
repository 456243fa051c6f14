"""A training's part in a search that stops trials early: validate at each rung, and obey."""

from paceline.errors import InvalidCall, did_you_mean
from paceline.search.halving import Rungs
from paceline.training.current_run import current_run
from paceline.training.metrics import Metrics, scalar
from paceline.training.notices import notice_once
from paceline.training.progress import Progress
from paceline.training.replica import Replica
from paceline.training.schedule import Schedule, is_due

_COUNTERS = ("batches", "records", "epochs")


class EarlyStopping:
    """Every rank calls these methods at the same steps. The chief alone reads the store."""

    def __init__(self, replica: Replica, schedule: Schedule, progress: Progress) -> None:
        self._replica, self._schedule, self._progress = replica, schedule, progress
        run = current_run()
        self._rungs: Rungs | None = None
        self._times: list[int] = []
        self._unit = ""
        self.is_stopped = False
        if run and run.plan.trial:
            own = self._rungs = (
                Rungs(run.files, run.plan) if replica.distributed.rank == 0 else None
            )
            facts = own and (own.times, own.time_metric, own.is_stopped_by(progress.step))
            self._times, self._unit, self.is_stopped = replica.distributed.broadcast(facts) or (
                [],
                "",
                False,
            )

    def wants_validation(self) -> bool:
        step, position = self._progress.step, self._progress.position
        if not self._times:
            return False
        if self._unit not in _COUNTERS:  # only a validation can tell the time
            if self._schedule.validation_period:
                return False
            notice_once(f"validating at each report, to learn the search's time, '{self._unit}'.")
            return is_due(self._schedule.reporting_period, step, position)
        if self._unit == "epochs":
            return position.steps == 0 and position.epoch in self._times
        return any(self._counted(step - 1) < time <= self._counted(step) for time in self._times)

    def judge(self, metrics: Metrics, score: float | None) -> None:
        if not self._times:
            return
        step, unit, rungs = self._progress.step, self._unit, self._rungs
        if unit not in _COUNTERS and scalar(metrics.get(unit)) is None:
            raise InvalidCall(
                f"searcher.time_metric is '{unit}', which the validation does not give as a number."
                f"{did_you_mean(unit, {*metrics, *_COUNTERS} - {unit})} Return it, or use batches."
            )
        if rungs:
            time = self._counted(step) if unit in _COUNTERS else scalar(metrics[unit])
            rungs.enter(time or 0, step, score)
        self.is_stopped = self._replica.distributed.broadcast(
            bool(rungs and rungs.is_stopped_by(step))
        )

    def _counted(self, step: int) -> int:
        if self._unit == "epochs":
            return self._progress.position.epoch
        return step * self._schedule.rows_in_a_step() if self._unit == "records" else step
