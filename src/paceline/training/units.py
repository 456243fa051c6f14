"""Lengths and periods of training."""

import numbers
from collections.abc import Container
from typing import Any

from paceline.errors import InvalidType, InvalidValue


class TrainUnit:
    """A whole number is due at each multiple, and 0 never. A container is due at its members."""

    def __init__(self, value: int | Container[int]) -> None:
        name = type(self).__name__
        if isinstance(value, numbers.Integral) and not isinstance(value, bool):
            value = int(value)
            if value < 0:
                raise InvalidValue(f"{name}({value}) is negative. Give 0 or more.")
        elif isinstance(value, str) or not isinstance(value, Container):
            raise InvalidType(
                f"{name}({value!r}) takes a whole number or a list of them, as in {name}(100)."
            )
        self.value: Any = value

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value!r})"

    def _is_due(self, count: int) -> bool:
        if isinstance(self.value, int):
            return self.value > 0 and count % self.value == 0
        return count in self.value


class Batch(TrainUnit):
    """Counts steps: calls of `train_batch` on each rank."""


class Epoch(TrainUnit):
    """Counts passes over the training data."""


class Minutes(TrainUnit):
    """Wall time since the last checkpoint. Only `checkpoint_period` takes it."""

    def __init__(self, value: float) -> None:
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise InvalidType(f"Minutes({value!r}) takes a number, as in Minutes(10).")
        if not value > 0:
            raise InvalidValue(f"Minutes({value}) is not positive. Give more than 0.")
        self.value = value
