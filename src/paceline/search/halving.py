"""Asynchronous successive halving: at each rung, a trial goes on only if it is among the best."""

import itertools
import math
from collections.abc import Sequence

from paceline.job.plan import Bracket, Plan
from paceline.store.runs import RunFolder
from paceline.store.searches import RungDecision, RungScore


def rung_counts(
    max_time: int, max_trials: int, divisor: float, max_rungs: int, mode: str
) -> list[int]:
    """Return the number of rungs of each bracket, largest first."""
    most = min(max_rungs, *(_whole_log(each, divisor) + 1 for each in (max_time, max_trials)))
    fewest = {"aggressive": most, "standard": (most - 1) // 2 + 1, "conservative": 1}[mode]
    return list(range(most, fewest - 1, -1))


def brackets(
    counts: Sequence[int], max_time: int, max_trials: int, divisor: float
) -> list[Bracket]:
    """Share the trials among the brackets, so that each spends about as many steps."""
    counts = sorted(counts, reverse=True)[:max_trials]
    weights = [divisor ** (count - 1) / count for count in counts]
    shares = [max(int(max_trials * weight / sum(weights)), 1) for weight in weights]
    shares[0] += max_trials - sum(shares)
    while shares[0] < 1:  # the others' minimum of one has overdrawn the first
        shares[shares.index(max(shares))] -= 1
        shares[0] += 1
    return [
        Bracket(share, [max(int(max_time / divisor ** (count - 1 - i)), 1) for i in range(count)])
        for count, share in zip(counts, shares, strict=True)
    ]


def bracket_order(shared: Sequence[Bracket]) -> list[int]:
    """Return the bracket of each trial in turn, so that the brackets advance side by side."""
    turns = [(n / each.trials, i) for i, each in enumerate(shared) for n in range(each.trials)]
    return [index for _, index in sorted(turns)]


def goes_on(own: float | None, rung: Sequence[float | None], divisor: float) -> bool:
    """Return True if `own` is among the best of `rung`, which includes it. Lower is better."""
    better = sum(other is not None and (own is None or other < own) for other in rung)
    return better < max(int(len(rung) / divisor), 1)


def _whole_log(value: int, base: float) -> int:
    return math.floor(math.log(value, base) + 1e-9)


class Rungs:
    """One trial's way through the rungs of its bracket, recorded in the search's folder."""

    def __init__(self, run: RunFolder, plan: Plan) -> None:
        assert plan.trial is not None
        search = run.search_run().plan().search
        assert search is not None
        self._name, self._trial, self._files = run.name, plan.trial, run.search_run().search
        self._divisor, self.time_metric = search.divisor, search.time_metric
        self.times = search.brackets[plan.trial.bracket].rungs
        stored = (self._files.decision(run.name, rung).read() for rung in range(len(self.times)))
        self._decisions = [decision for decision in itertools.takewhile(bool, stored) if decision]

    def is_stopped_by(self, step: int) -> bool:
        return any(not decision.goes_on and decision.step <= step for decision in self._decisions)

    def enter(self, time: float, step: int, score: float | None) -> None:
        """Enter a validation's score at each rung it has reached, until one stops the trial."""
        bracket, place = self._trial.bracket, self._trial.place
        while all(decision.goes_on for decision in self._decisions):
            rung = len(self._decisions)
            if rung == len(self.times) or time < self.times[rung]:
                return
            self._files.score(bracket, rung, place).write(RungScore(score))
            is_top = rung + 1 == len(self.times)
            scores = [] if is_top else self._files.scores(bracket, rung)
            decision = RungDecision(not is_top and goes_on(score, scores, self._divisor), step)
            self._files.decision(self._name, rung).write(decision)
            self._decisions.append(decision)

    def enter_as_failed(self) -> None:
        rung = len(self._decisions)
        if rung < len(self.times) and all(decision.goes_on for decision in self._decisions):
            self._files.score(self._trial.bracket, rung, self._trial.place).create(RungScore(None))

    @property
    def stopped_early_at(self) -> int | None:
        """The rung that stopped the trial, counted from 1, or None if it was not stopped early."""
        is_early = self._decisions and not self._decisions[-1].goes_on
        return len(self._decisions) if is_early and len(self._decisions) < len(self.times) else None
