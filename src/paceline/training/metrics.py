"""Combine the metrics of batches and ranks so that every row counts once."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from paceline.errors import InvalidCall
from paceline.training.distributed import DistributedContext
from paceline.training.reducers import Reducer
from paceline.training.stopwatch import stopwatch

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Weighted:
    """What one rank measured on one batch."""

    metrics: Metrics
    weight: float


class TrainingWindow:
    """The training metrics since the last report. Tensors stay on their device until then."""

    def __init__(self, distributed: DistributedContext) -> None:
        self._distributed = distributed
        self._own: list[Weighted] = []
        self.settled: list[Metrics] = []
        self._not_finite_since: tuple[str, int] | None = None
        self.fills_gaps = False
        """Whether a step or a rank may leave out a metric."""

    def __bool__(self) -> bool:
        return bool(self._own or self.settled)

    def add(self, metrics: Mapping[str, Any], weight: float) -> None:
        self._own.append(Weighted({name: _copied(v) for name, v in metrics.items()}, weight))

    def state(self) -> tuple[list[Metrics], Sequence[tuple[Metrics, float]]]:
        """Return the steps that are combined, and this rank's part of those that are not yet."""
        own = [(batch.metrics, batch.weight) for batch in self._own]
        for metrics, _ in own:
            if tensors := {k: v for k, v in metrics.items() if isinstance(v, torch.Tensor)}:
                if not all(tensor.is_cpu for tensor in tensors.values()):
                    return self.settled, own
                metrics.update(to_numpy(tensors))
        return self.settled, deque(own)  # which a snapshot pickles in one go

    def load(self, settled: list[Metrics], own: Sequence[tuple[Metrics, float]]) -> None:
        self.settled, self._own = settled, [Weighted(*batch) for batch in own]

    def settle(self) -> list[Metrics]:
        """A collective: combine each step's metrics over the ranks, and return them."""
        own = [Weighted(to_numpy(batch.metrics), batch.weight) for batch in self._own]
        with stopwatch.votes:
            gathered = self._distributed.allgather(own)
        for ranks in zip(*gathered, strict=True):
            self._fill([rank.metrics for rank in ranks])
            self.settled.append(_across_ranks(ranks))
        self._own = []
        return self.settled

    def first_not_finite(self, step: int) -> str:
        """Say since when a metric has not been finite. `step` is the last settled one."""
        for number, metrics in enumerate(self.settled, start=step - len(self.settled) + 1):
            values = ((name, scalar(value)) for name, value in metrics.items())
            name = next((name for name, value in values if not math.isfinite(value or 0)), None)
            self._not_finite_since = (self._not_finite_since or (name, number)) if name else None
        since = self._not_finite_since
        return f", and '{since[0]}' has not been since step {since[1]}" if since else ""

    def close(self, step: int) -> tuple[Metrics, list[Metrics]]:
        """A collective: return the means and each step's metrics, and start the next window."""
        steps = self.settle()
        self._fill(steps)
        names = _common_names(steps, "train_batch")
        means = {name: _mean((step[name], 1.0) for step in steps) for name in names}
        if all(math.isfinite(mean or 0) for mean in means.values()):
            self._not_finite_since = None
        else:
            self.first_not_finite(step)
        self.settled = []
        return means, steps

    def _fill(self, all_metrics: list[Metrics]) -> None:
        if self.fills_gaps:
            absent = dict.fromkeys(name for metrics in all_metrics for name in metrics)
            for metrics in all_metrics:
                metrics.update({**absent, **metrics})


def reduce_validation(batches: Sequence[Weighted], reducer: Any) -> Metrics:
    names = _common_names([batch.metrics for batch in batches], "evaluate_batch")
    chosen = dict(reducer) if isinstance(reducer, Mapping) else dict.fromkeys(names, reducer)
    if chosen.keys() != set(names):
        raise InvalidCall(
            f"evaluation_reducer names {sorted(chosen)}, and evaluate_batch returns "
            f"{sorted(names)}. Give exactly one reducer for each metric."
        )
    return {
        name: _reduce(name, [(b.metrics[name], b.weight) for b in batches], chosen[name])
        for name in names
    }


def to_numpy(metrics: Mapping[str, Any]) -> Metrics:
    def converted(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        value = value.detach().cpu()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()[()]

    return {name: converted(value) for name, value in metrics.items()}


def scalar(value: Any) -> float | None:
    """Return the mean of a number or an array, and None for anything else."""
    if isinstance(value, float | int | np.floating | np.integer):
        return float(value)
    array = _numeric(value)
    return None if array is None or array.size == 0 else float(array.mean(dtype=np.float64))


def _copied(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def _across_ranks(ranks: Sequence[Weighted]) -> Metrics:
    counted = [rank for rank in ranks if rank.weight] or ranks[:1]
    if len(ranks) == 1:
        return ranks[0].metrics
    names = _common_names([rank.metrics for rank in counted], "train_batch")
    return {n: _mean((rank.metrics[n], rank.weight or 1.0) for rank in counted) for n in names}


def _mean(weighted: Iterable[tuple[Any, float]]) -> np.float64 | None:
    pairs = [(number, weight) for v, weight in weighted if (number := scalar(v)) is not None]
    if not pairs:
        return None
    return np.float64(sum(v * weight for v, weight in pairs) / sum(weight for _, weight in pairs))


def _reduce(name: str, weighted: list[tuple[Any, float]], reducer: Any) -> Any:
    if not isinstance(reducer, Reducer):
        raise InvalidCall(
            f"evaluation_reducer gives {reducer!r} for '{name}'. Give Reducer.AVG, SUM, MAX or "
            "MIN. For anything else, use context.wrap_reducer."
        )
    arrays = [
        (a, w) for value, w in weighted if (a := _numeric(value)) is not None and a.size and w
    ]
    if not arrays:
        return None
    if reducer is Reducer.AVG:
        # Values of one shape are each a batch's mean. Others have an element per row or token.
        per_batch = len({array.shape for array, _ in arrays}) == 1
        return _mean((array, weight if per_batch else array.size) for array, weight in arrays)
    elements = np.concatenate([array.ravel() for array, _ in arrays])
    elements = elements.astype(np.float64 if elements.dtype.kind == "f" else np.int64)
    if reducer is Reducer.SUM:
        return elements.sum()
    return elements.max() if reducer is Reducer.MAX else elements.min()


def _numeric(value: Any) -> np.ndarray[Any, Any] | None:
    if isinstance(value, list | tuple):
        value = list(to_numpy(dict(enumerate(value))).values())  # type: ignore[arg-type]
    try:
        array = np.asarray(value)
    except ValueError:  # ragged
        return None
    return array if array.dtype.kind in "biuf" else None


def _common_names(batches: Sequence[Metrics], method: str) -> list[str]:
    names = list(batches[0]) if batches else []
    for batch in batches:
        if batch.keys() != batches[0].keys():
            raise InvalidCall(
                f"{method} returned the metrics {sorted(names)} and then {sorted(batch)}. Return "
                "the same names each time, with None for a value that is missing."
            )
    return names
