"""Asynchronous successive halving: at each rung, a trial goes on only if it is among the best."""

import itertools
import math
from collections.abc import Sequence

from paceline.job.plan import Bracket, Plan
from paceline.store.runs import RunFolder
from paceline.store.searches import Entry, Verdict


def rung_counts(
    max_time: int, max_trials: int, divisor: float, max_rungs: int, mode: str
) -> list[int]:
    """One for each bracket, largest first."""
    most = min(max_rungs, *(_whole_log(each, divisor) + 1 for each in (max_time, max_trials)))
    fewest = {"aggressive": most, "standard": (most - 1) // 2 + 1, "conservative": 1}[mode]
    return list(range(most, fewest - 1, -1))


def brackets(
    counts: Sequence[int], max_time: int, max_trials: int, divisor: float
) -> list[Bracket]:
    """They share the trials so that each spends about as many steps."""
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
    """The bracket of each trial in turn. They advance side by side."""
    turns = [(n / each.trials, i) for i, each in enumerate(shared) for n in range(each.trials)]
    return [index for _, index in sorted(turns)]


def goes_on(own: float | None, rung: Sequence[float | None], divisor: float) -> bool:
    """`rung` includes `own`. Lower is better, and None is last."""
    better = sum(other is not None and (own is None or other < own) for other in rung)
    return better < max(int(len(rung) / divisor), 1)


def _whole_log(value: int, base: float) -> int:
    return math.floor(math.log(value, base) + 1e-9)


class Rungs:
    def __init__(self, run: RunFolder, plan: Plan) -> None:
        assert plan.trial is not None
        search = run.search_run().plan().search
        assert search is not None
        self._name, self._trial, self._files = run.name, plan.trial, run.search_run().search
        self._divisor, self.time_metric = search.divisor, search.time_metric
        self.times = search.brackets[plan.trial.bracket].rungs
        stored = (self._files.verdict(run.name, rung).read() for rung in range(len(self.times)))
        self._verdicts = [verdict for verdict in itertools.takewhile(bool, stored) if verdict]

    def is_stopped_by(self, step: int) -> bool:
        return any(not verdict.goes_on and verdict.step <= step for verdict in self._verdicts)

    def enter(self, time: float, step: int, score: float | None) -> None:
        """A validation enters each rung that it has reached, until one stops the trial."""
        bracket, place = self._trial.bracket, self._trial.place
        while all(verdict.goes_on for verdict in self._verdicts):
            rung = len(self._verdicts)
            if rung == len(self.times) or time < self.times[rung]:
                return
            self._files.entry(bracket, rung, place).write(Entry(score))
            is_top = rung + 1 == len(self.times)
            scores = [] if is_top else self._files.scores(bracket, rung)
            verdict = Verdict(not is_top and goes_on(score, scores, self._divisor), step)
            self._files.verdict(self._name, rung).write(verdict)
            self._verdicts.append(verdict)

    def enter_as_failed(self) -> None:
        rung = len(self._verdicts)
        if rung < len(self.times) and all(verdict.goes_on for verdict in self._verdicts):
            self._files.entry(self._trial.bracket, rung, self._trial.place).create(Entry(None))

    @property
    def stopped_early_at(self) -> int | None:
        """The rung, from 1."""
        is_early = self._verdicts and not self._verdicts[-1].goes_on
        return len(self._verdicts) if is_early and len(self._verdicts) < len(self.times) else None
