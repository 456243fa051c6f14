"""How long training goes on, and when it reports, validates and saves."""

from collections.abc import Callable
from dataclasses import dataclass

from paceline.errors import InvalidCall, did_you_mean
from paceline.training.data.feed import Position
from paceline.training.metrics import Metrics, scalar
from paceline.training.units import Batch, Epoch, Minutes, TrainUnit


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
    rows_in_a_step: Callable[[], int]
    """Asked only by a search that counts records."""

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
