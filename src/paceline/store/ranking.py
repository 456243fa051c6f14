"""The trials of a search, best first."""

import math
from dataclasses import dataclass
from typing import Any

from paceline.plan import Plan
from paceline.search.space import varied
from paceline.store.checkpoints import Manifest
from paceline.store.metrics import VALIDATION, read_metrics
from paceline.store.retention import best_first
from paceline.store.runs import RunFolder


@dataclass(frozen=True)
class Standing:
    run: RunFolder
    number: int
    hparams: dict[str, Any]
    """Those that the search varies."""
    steps: int
    value: float | None
    """The best that a validation has given for the searcher's metric."""
    checkpoint: Manifest | None
    """Its best or, if none was validated, its latest."""


def standing_of(run: RunFolder) -> Standing:
    plan, reports, saved = run.plan(), read_metrics(run.metrics), run.checkpoints.published()
    assert plan.experiment is not None
    config = plan.experiment.config
    metric = config["searcher"].get("metric", "")
    values = (r.metrics.get(metric) for r in reports if r.group == VALIDATION)
    numbers = [
        value for value in values if isinstance(value, int | float) and not math.isnan(value)
    ]
    return Standing(
        run,
        plan.number,
        varied(config["hyperparameters"], plan.experiment.hparams),
        max((report.step for report in reports), default=0),
        min(numbers, key=lambda value: _sign(plan) * value, default=None),
        next(iter([*best_first(saved), *saved[-1:]]), None),
    )


def ranking(search: RunFolder) -> list[Standing]:
    sign, standings = _sign(search.plan()), map(standing_of, search.trials())
    return sorted(standings, key=lambda s: (s.value is None, sign * (s.value or 0), s.number))


def _sign(plan: Plan) -> int:
    assert plan.experiment is not None
    return 1 if plan.experiment.config["searcher"]["smaller_is_better"] else -1
