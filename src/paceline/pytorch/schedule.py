"""The arguments of `fit`, checked, and completed from the run's experiment config."""

from dataclasses import dataclass
from typing import Any

from paceline.core.cluster_info import get_cluster_info
from paceline.core.current_run import current_run
from paceline.core.notices import notice_once
from paceline.errors import InvalidCall, InvalidType, InvalidValue, did_you_mean
from paceline.pytorch.data.feed import Position
from paceline.pytorch.metrics import Metrics, scalar
from paceline.pytorch.settings import TrialSettings
from paceline.pytorch.units import Batch, Epoch, Minutes, TrainUnit

DEFAULT_REPORTING_PERIOD = Batch(100)
DEFAULT_CHECKPOINT_PERIOD = Minutes(5)
_POLICIES = ("best", "all", "none")


@dataclass(frozen=True)
class Schedule:
    max_length: TrainUnit
    checkpoint_period: TrainUnit
    validation_period: TrainUnit | None
    reporting_period: TrainUnit | None
    checkpoint_policy: str
    step_zero_validation: bool
    test_mode: bool
    metric: str | None
    smaller_is_better: bool

    @property
    def seconds_between_saves(self) -> float | None:
        period = self.checkpoint_period
        return 60.0 * period.value if isinstance(period, Minutes) else None

    def is_over(self, step: int, position: Position) -> bool:
        done = step if isinstance(self.max_length, Batch) else position.epoch
        return bool(done >= self.max_length.value)

    def score(self, validation: Metrics) -> float | None:
        """Lower is better. None where the run names no metric, or the value is NaN."""
        if self.metric is None:
            return None
        value = validation.get(self.metric)
        number = scalar(value) if getattr(value, "size", 1) == 1 else None
        if number is None and self.checkpoint_policy == "best":
            found = f"is {value!r}, not one number" if self.metric in validation else "is missing"
            raise InvalidCall(
                f"the validation metric '{self.metric}', which searcher.metric names, {found}."
                f"{did_you_mean(self.metric, validation.keys() - {self.metric})} "
                f"The validation gave: {', '.join(validation)}."
            )
        if number is None or number != number:
            return None
        return number if self.smaller_is_better else -number


def is_due(period: TrainUnit | None, step: int, position: Position) -> bool:
    if isinstance(period, Batch):
        return period._is_due(step)
    return isinstance(period, Epoch) and position.steps == 0 and period._is_due(position.epoch)


def make_schedule(
    settings: TrialSettings,
    max_length: TrainUnit | None,
    checkpoint_period: TrainUnit | None,
    validation_period: TrainUnit | None,
    reporting_period: TrainUnit | None,
    checkpoint_policy: str,
    step_zero_validation: bool,
    test_mode: bool,
) -> Schedule:
    """What the script leaves at its default comes from the config, in a run that has one."""
    run = current_run()
    if info := get_cluster_info():
        config = info.trial._config
        configured = _length(config["searcher"].get("max_length"), settings)
        if max_length and configured and repr(max_length) != repr(configured):
            notice_once(
                f"the script's max_length, {max_length}, wins over the config's {configured}."
            )
        max_length = max_length or configured
        checkpoint_period = checkpoint_period or _period(config["min_checkpoint_period"], settings)
        validation_period = validation_period or _period(config["min_validation_period"], settings)
        if reporting_period is DEFAULT_REPORTING_PERIOD:
            reporting_period = Batch(config["scheduling_unit"])
        if checkpoint_policy == "best":
            checkpoint_policy = config["checkpoint_policy"]
        step_zero_validation = step_zero_validation or config["perform_initial_validation"]
    _check(max_length, checkpoint_period, validation_period, reporting_period, checkpoint_policy)
    assert max_length is not None
    searcher = (settings._exp_conf or {}).get("searcher") or {}
    test_mode = test_mode or bool(run and run.plan.test)
    if test_mode or (checkpoint_policy == "best" and info is None):
        checkpoint_policy = "all"
    return Schedule(
        Batch(1) if test_mode else max_length,
        checkpoint_period or DEFAULT_CHECKPOINT_PERIOD,
        validation_period,
        reporting_period,
        checkpoint_policy,
        step_zero_validation,
        test_mode,
        searcher.get("metric"),
        searcher.get("smaller_is_better", True),
    )


def _check(length: Any, checkpoint: Any, validation: Any, reporting: Any, policy: Any) -> None:
    if length is None:
        raise InvalidValue(
            "fit needs max_length, such as Epoch(1) or Batch(100), and a Loop's epochs a count or "
            "steps=. In a run made from an experiment config, searcher.max_length also serves."
        )
    if not isinstance(length, Batch | Epoch) or not isinstance(length.value, int):
        raise InvalidType(f"max_length is {length!r}. Give Batch(n) or Epoch(n), with one number.")
    if not isinstance(checkpoint, Batch | Epoch | Minutes | None):
        raise InvalidType(
            f"checkpoint_period is {checkpoint!r}. Give Batch(n), Epoch(n) or Minutes(n)."
        )
    for name, period in (("validation_period", validation), ("reporting_period", reporting)):
        if not isinstance(period, Batch | Epoch | None):
            raise InvalidType(f"{name} is {period!r}. Give Batch(n) or Epoch(n).")
    if policy not in _POLICIES:
        raise InvalidValue(
            f"checkpoint_policy is {policy!r}.{did_you_mean(str(policy), _POLICIES)} "
            "Give 'best', 'all' or 'none'."
        )


def _length(length: dict[str, Any] | int | None, settings: TrialSettings) -> TrainUnit | None:
    if not isinstance(length, dict):
        return None if length is None else Batch(length)
    ((unit, count),) = length.items()
    if unit == "records":
        return Batch(max(count // settings.get_global_batch_size(), 1) if count else 0)
    units: dict[str, type[TrainUnit]] = {"batches": Batch, "epochs": Epoch, "minutes": Minutes}
    return units[unit](count)


def _period(period: dict[str, Any], settings: TrialSettings) -> TrainUnit | None:
    return _length(period, settings) if any(period.values()) else None
