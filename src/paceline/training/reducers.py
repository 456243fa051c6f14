"""Ways to turn many values of a metric into one."""

import abc
import enum
import itertools
from collections.abc import Callable
from typing import Any


class Reducer(enum.Enum):
    AVG = 1
    SUM = 2
    MAX = 3
    MIN = 4


class MetricReducer(abc.ABC):
    """For metrics that are no mean, such as F1. The trial feeds it by methods of its own."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Forget all. Called before each stretch of training and each validation."""

    @abc.abstractmethod
    def per_slot_reduce(self) -> Any:
        """This rank's part, as a picklable value."""

    @abc.abstractmethod
    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        """The metric, from the parts of the ranks that had rows, in rank order."""


class FunctionReducer(MetricReducer):
    """Collects values, and gives them all to one function."""

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self._function = function
        self.values: list[Any] = []

    def update(self, value: Any) -> None:
        self.values.append(value)

    def reset(self) -> None:
        self.values = []

    def per_slot_reduce(self) -> list[Any]:
        return self.values

    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        absent = object()
        rounds = itertools.zip_longest(*per_slot_metrics, fillvalue=absent)
        return self._function([value for one in rounds for value in one if value is not absent])
