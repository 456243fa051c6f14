"""Follow the pace of a pod's ranks and their use of the node, through one attempt."""

import collections
import contextlib
import dataclasses
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from paceline.common.retry import Clock
from paceline.common.step_times import StepTimes
from paceline.launch.resources import Sampled
from paceline.store.usage import PodUsage, RankTimes

_READ_SECONDS = 0.5
_WINDOW_SECONDS, _FEWEST_STEPS = 300.0, 20
"""The latest figures cover at least as much of both, once there has been that much."""
_MARK_SECONDS = 10.0
_FEWEST_LAPS = 12


class Window:
    """Turns a rank's totals into those of its latest stretch."""

    def __init__(self) -> None:
        self._marks = collections.deque[RankTimes]()

    def latest(self, total: RankTimes) -> RankTimes:
        marks = self._marks
        if not marks:
            marks.append(RankTimes(total.rank, 0, 0.0))
        if total.seconds - marks[-1].seconds >= _MARK_SECONDS:
            marks.append(total)
        while (
            len(marks) > 1
            and total.seconds - marks[1].seconds >= _WINDOW_SECONDS
            and total.steps - marks[1].steps >= _FEWEST_STEPS
        ):
            marks.popleft()
        sums = ("steps", "seconds", "rows", "data_seconds", "ranks_seconds", "save_seconds")
        now, then = vars(total), vars(marks[0])
        return dataclasses.replace(
            total, **{name: now[name] - then[name] for name in sums if then[name]}
        )


class Meter:
    def __init__(
        self,
        folder: Path,
        first_rank: int,
        sample: Callable[[Sequence[int]], Sampled | None],
        clock: Clock,
    ) -> None:
        """`folder` is the attempt's, on this node. `sample` must not block."""
        self._folder, self._sample, self._clock = folder, sample, clock
        self._read_at = clock.monotonic()
        self._times: dict[int, StepTimes] = {}
        self._windows = collections.defaultdict[int, Window](Window)
        self._seen = RankTimes(first_rank, 0, 0.0)
        self._last_step: tuple[int, float] | None = None
        self._sampled: Sampled | None = None
        self._latest = PodUsage()

    def latest(self, step: int | None, rank_pids: Sequence[int]) -> PodUsage:
        now = self._clock.monotonic()
        self._note_step(step, now)
        if now - self._read_at >= _READ_SECONDS:
            self._read_at, self._sampled = now, self._sample(rank_pids)
            ranks = [self._windows[total.rank].latest(total) for total in self._totals()]
            self._latest = PodUsage(ranks, self._sampled.latest if self._sampled else None)
        return self._latest

    def overall(self) -> PodUsage:
        sampled = self._sample([])
        return PodUsage(self._totals(), sampled.overall if sampled else None)

    def _note_step(self, step: int | None, now: float) -> None:
        """Time a script that has no session by when its step is seen to rise."""
        before, then = self._last_step or (0, None)
        if step and step != before:
            self._last_step, seen = (step, now), self._seen
            if then is not None and step > before:
                self._seen = RankTimes(
                    seen.rank, seen.steps + step - before, seen.seconds + now - then
                )

    def _totals(self) -> list[RankTimes]:
        with contextlib.suppress(OSError):
            for rank in StepTimes.ranks_in(self._folder):
                if rank not in self._times:
                    self._times[rank] = StepTimes.of(rank, self._folder)
                    self._windows.pop(rank, None)
        totals = [_totals_of(rank, times) for rank, times in self._times.items()] or [self._seen]
        return [each for each in totals if each.steps and each.seconds]


def _totals_of(rank: int, shared: StepTimes) -> RankTimes:
    times = StepTimes.from_buffer_copy(shared)  # the rank goes on writing
    slack = times.latest_slack
    return RankTimes(
        rank,
        times.steps,
        times.seconds,
        times.rows,
        times.data_seconds,
        times.ranks_seconds if slack else None,
        times.save_seconds,
        statistics.quantiles(slack, method="inclusive") if len(slack) >= _FEWEST_LAPS else None,
    )
