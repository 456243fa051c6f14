"""Ranks learn of signals, timers and failed saves at different times, and act at one step."""

import time
from dataclasses import astuple, dataclass

from paceline.training.distributed import DistributedContext

_SECONDS_BETWEEN_VOTES = 0.05
_MOST_STEPS_BETWEEN_VOTES = 16


@dataclass(frozen=True)
class Ballot:
    """The outcome of a vote holds the largest value that any rank gave for each field."""

    signal: int = 0
    stop_requested: int = 0
    timer_due: int = 0
    save_failed: int = 0
    validating: int = 0
    snapshot_not_due: int = 1
    staying: int = 1


class Vote:
    """Fast steps share a vote, so that its collective costs next to nothing."""

    def __init__(self, distributed: DistributedContext) -> None:
        self._distributed = distributed
        self._steps = 0
        self._steps_between = 1
        self._held_at = time.monotonic()

    def is_due_after_step(self) -> bool:
        self._steps += 1
        return self._steps >= self._steps_between

    def hold(self, own: Ballot) -> Ballot:
        if self._distributed.size == 1:
            return own
        step_seconds = (time.monotonic() - self._held_at) / max(self._steps, 1)
        ballots = self._distributed._exchange([step_seconds, *astuple(own)])
        slowest, *outcome = map(max, zip(*ballots, strict=True))
        if self._steps:
            affordable = int(_SECONDS_BETWEEN_VOTES / max(slowest, 1e-9))
            self._steps_between = max(1, min(affordable, _MOST_STEPS_BETWEEN_VOTES))
        self._steps, self._held_at = 0, time.monotonic()
        return Ballot(*map(int, outcome))
