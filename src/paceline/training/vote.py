"""Ranks learn of signals, timers and failed saves at different times, and act at one step."""

import math
import signal
import threading
import time
from dataclasses import astuple, dataclass
from types import FrameType
from typing import Any, NoReturn

from paceline.common.heartbeat import own_heartbeat
from paceline.job.plan import EXIT_REPLACE_ME
from paceline.training.distributed import DistributedContext

_SECONDS_BETWEEN_VOTES = 0.2
_MOST_STEPS_BETWEEN_VOTES = 16
_SHARE_OF_TIME_FOR_VOTES, _MOST_SECONDS_BETWEEN_VOTES = 0.01, 2.0

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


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
        self._steps_between, self._seconds = 1, 0.0
        self._held_at = time.monotonic()

    def is_due_after_step(self) -> bool:
        self._steps += 1
        return self._steps >= self._steps_between

    def hold(self, own: Ballot) -> Ballot:
        if self._distributed.size == 1:
            return own
        began = time.monotonic()
        step_seconds = (began - self._held_at) / max(self._steps, 1)
        ballots = self._distributed.allgather_numbers([self._seconds, step_seconds, *astuple(own)])
        _, slowest, *outcome = map(max, zip(*ballots, strict=True))
        self._seconds = time.monotonic() - began
        if self._steps:
            cost = min(ballot[0] for ballot in ballots)  # the others also waited for the last
            seconds = min(cost / _SHARE_OF_TIME_FOR_VOTES, _MOST_SECONDS_BETWEEN_VOTES)
            affordable = math.ceil(max(seconds, _SECONDS_BETWEEN_VOTES) / max(slowest, 1e-9))
            self._steps_between = min(affordable, _MOST_STEPS_BETWEEN_VOTES)
        self._steps, self._held_at = 0, time.monotonic()
        return Ballot(*map(int, outcome))


class Preemption:
    def __init__(self) -> None:
        self.signal = 0
        self._is_leaving = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Preemption":
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._is_leaving:
            return  # a repeated SIGTERM must not cut the script's own clean-up short
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.signal and kind in (None, GeneratorExit):
            signal.raise_signal(self.signal)  # it came too late for the loop to act on

    def leave(self, agreed_signal: int) -> NoReturn:
        """Exit, after the save, as the signal would have, but through Python's clean-up."""
        if agreed_signal == signal.SIGINT:
            self.signal = 0
            raise KeyboardInterrupt
        self._is_leaving = own_heartbeat().preempted = True
        raise SystemExit(EXIT_REPLACE_ME)

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
