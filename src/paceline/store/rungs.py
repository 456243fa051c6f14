"""A trial's way up the rungs of its search. A verdict is stored, so a restart meets the same."""

import itertools

from paceline.plan import Plan
from paceline.search.halving import goes_on
from paceline.store.runs import RunFolder
from paceline.store.searches import Entry, Verdict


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
