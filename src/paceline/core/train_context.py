"""`context.train` of the Core API: metrics, and what a search makes of them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from paceline.common.heartbeat import own_heartbeat
from paceline.common.records import jsonable
from paceline.errors import InvalidType, InvalidValue
from paceline.search.objective import Objective, rungs_of
from paceline.store.folder import Format, JsonFile
from paceline.store.metrics import TRAINING, VALIDATION, Report, describe, read_metrics
from paceline.training.current_run import current_run
from paceline.training.distributed import DistributedContext
from paceline.training.recorder import Recorder, RecordMark


class TrainContext:
    """Only the chief's reports count."""

    def __init__(self, distributed: DistributedContext, fit: int, has_events: bool) -> None:
        self._rank, self._fit, self._has_events = distributed.rank, fit, has_events
        self._run = run = current_run()
        config = run.plan.experiment.config if run and run.plan.experiment else {}
        self._searcher: dict[str, Any] = config.get("searcher", {})
        self._objective = Objective.of(config)
        self._rungs = rungs_of(run.files, run.plan) if run and not self._rank else None
        self._recorder: Recorder | None = None
        self._metadata: dict[str, Any] | None = None
        self._step = 0
        self._on_validation: Callable[[int, dict[str, Any], float | None], None] = lambda *_: None

    def report_training_metrics(
        self,
        steps_completed: int,
        metrics: Mapping[str, Any],
        batch_metrics: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        batches = jsonable(list(batch_metrics or ()))
        names = dict.fromkeys(name for batch in batches for name in batch)
        per_step = {name: [_number(batch.get(name)) for batch in batches] for name in names}
        self._report(TRAINING, steps_completed, metrics, per_step)

    def report_validation_metrics(self, steps_completed: int, metrics: Mapping[str, Any]) -> None:
        plain = self._report(VALIDATION, steps_completed, metrics, {})
        step, score = self._step, self._objective.score(plain.get(self._objective.metric or ""))
        self._on_validation(step, plain, score)
        if self._rungs and self._rungs.times:
            unit = self._rungs.time_metric
            if (time := _number(plain.get(unit, step if unit == "batches" else None))) is None:
                raise InvalidValue(
                    f"searcher.time_metric is '{unit}'. Report it with these metrics."
                )
            self._rungs.enter(time, step, score)

    def report_metrics(self, group: str, steps_completed: int, metrics: Mapping[str, Any]) -> None:
        if group == VALIDATION:
            self.report_validation_metrics(steps_completed, metrics)
        else:
            self._report(str(group), steps_completed, metrics, {})

    def report_progress(self, progress: float) -> None:
        if not 0 <= progress <= 1:
            raise InvalidValue(f"report_progress got {progress}. Give a share from 0 to 1.")
        if progress:
            own_heartbeat().total_steps = round(own_heartbeat().step / progress)

    def set_status(self, status: str) -> None:
        if self._rank == 0:
            print(f"status: {status}", flush=True)

    def get_experiment_best_validation(self) -> float | None:
        """Return the best value of the searcher's metric, over all trials so far."""
        if self._run is None or not (metric := self._objective.metric):
            return None
        runs = self._run.files.search_run().trials() or [self._run.files]
        reports = (r for run in runs for r in read_metrics(run.metrics) if r.group == VALIDATION)
        return self._objective.best(report.metrics.get(metric) for report in reports)

    def get_tensorboard_path(self) -> Path | None:
        return self._run.tensorboard_path(self._rank) if self._run else None

    def set_metadata(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = jsonable(metadata)
        if (stored := self._stored_metadata()) and self._rank == 0:
            stored.write({"metadata": self._metadata})

    def get_metadata(self) -> dict[str, Any] | None:
        if self._metadata is None and (stored := self._stored_metadata()):
            self._metadata = (stored.read() or {}).get("metadata")
        return self._metadata

    @property
    def _is_stopped(self) -> bool:
        return bool(self._rungs and self._rungs.is_stopped_by(self._step))

    def _sync(self) -> None:
        if self._recorder:
            self._recorder.sync()

    def _report(
        self, group: str, step: int, metrics: Mapping[str, Any], per_step: dict[str, Any]
    ) -> dict[str, Any]:
        if not isinstance(metrics, Mapping) or not hasattr(step, "__index__"):
            raise InvalidType(
                "a report takes steps_completed, a whole number, and a dict of metrics."
            )
        self._step = own_heartbeat().step = int(step)
        report = Report(group, self._step, jsonable(metrics), per_step, self._fit)
        if self._rank == 0:
            numbers = {k: v for k, v in report.metrics.items() if _number(v) is not None}
            print(f"{group} at step {step}: {describe(numbers)}", flush=True)
            if self._run:
                self._recorder = self._recorder or self._open_recorder(report)
                self._recorder.write(report, events=True)
        return report.metrics

    def _open_recorder(self, first: Report) -> Recorder:
        """After a restart, drop the stored reports from this first one's step on."""
        assert self._run is not None
        earlier = [each for each in read_metrics(self._run.files.metrics) if each.fit == self._fit]
        repeated = (
            index
            for index, each in enumerate(earlier)
            if each.step > first.step or (each.group, each.step) == (first.group, first.step)
        )
        keep = RecordMark(next(repeated, len(earlier)))
        return Recorder(self._run, self._fit, keep, self._has_events)

    def _stored_metadata(self) -> JsonFile[dict[str, Any]] | None:
        if self._run is None:
            return None
        return JsonFile(self._run.files.folder, "metadata.json", Format("paceline.metadata"), dict)


def _number(value: Any) -> float | None:
    return value if isinstance(value, int | float) else None
