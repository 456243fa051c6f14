"""What a training needs of a search: the metric that ranks it, and the rungs that may stop it."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from paceline.errors import InvalidCall, did_you_mean
from paceline.job.plan import Plan
from paceline.search.halving import Rungs
from paceline.store.runs import RunFolder


@dataclass(frozen=True)
class Objective:
    metric: str | None = None
    smaller_is_better: bool = True

    @classmethod
    def of(cls, config: Mapping[str, Any] | None) -> "Objective":
        """Read an experiment config's `searcher`, which may be absent."""
        searcher = (config or {}).get("searcher") or {}
        return cls(searcher.get("metric"), searcher.get("smaller_is_better", True))

    @property
    def sign(self) -> int:
        return 1 if self.smaller_is_better else -1

    def score(self, value: object) -> float | None:
        """Turn the metric's value into a score, where lower is better. NaN has no score."""
        if isinstance(value, int | float) and not math.isnan(value):
            return self.sign * value
        return None

    def best(self, values: Iterable[object]) -> float | None:
        scores = [score for score in map(self.score, values) if score is not None]
        return self.sign * min(scores) if scores else None

    def unusable(self, validation: Mapping[str, Any]) -> InvalidCall:
        """Build the error for a validation that does not give the metric as one number."""
        name = self.metric or ""
        found = f"is {validation[name]!r}, not one number" if name in validation else "is missing"
        return InvalidCall(
            f"the validation metric '{name}', which searcher.metric names, {found}."
            f"{did_you_mean(name, validation.keys() - {name})} "
            f"The validation gave: {', '.join(validation)}."
        )


def rungs_of(run: RunFolder, plan: Plan) -> Rungs | None:
    return Rungs(run, plan) if plan.trial else None


def missing_time_metric(name: str, known: Collection[str]) -> InvalidCall:
    return InvalidCall(
        f"searcher.time_metric is '{name}', which the validation does not give as a number."
        f"{did_you_mean(name, set(known) - {name})} Return it, or use batches."
    )
