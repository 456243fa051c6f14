"""Time what a rank's steps wait for: data, other ranks and saves.

It only reads clocks. On CUDA it asks whether work is done, and never waits for that.
"""

import collections
import contextlib
from collections.abc import Iterator
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from paceline.common.heartbeat import launchers_folder
from paceline.common.step_times import StepTimes

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

_LAP_SECONDS = 0.1
_END: Any = object()


class Wait:
    """Adds up the time inside its `with` blocks, less that of other waits within them."""

    def __init__(self, watch: "Stopwatch") -> None:
        self._watch, self._began, self.seconds = watch, 0.0, 0.0

    def __enter__(self) -> None:
        self._began = monotonic() - self._watch.waited

    def __exit__(self, *_: object) -> None:
        watch = self._watch
        seconds = monotonic() - watch.waited - self._began
        watch.waited += seconds
        if watch.gpu is None or not _is_busy(watch.gpu):  # a GPU that still has work lost nothing
            self.seconds += seconds

    def take(self) -> float:
        seconds, self.seconds = self.seconds, 0.0
        return seconds

    def for_each(self, items: Iterator[T]) -> Iterator[T]:
        while True:
            with self:
                item = next(items, _END)
            if item is _END:
                return
            yield item
            del item  # a batch may be large


class Stopwatch:
    def __init__(self) -> None:
        self.data, self.gradients, self.votes, self.saves = (Wait(self) for _ in range(4))
        self.waited, self.rows = 0.0, 0
        self.gpu: torch.device | None = None
        self.times = StepTimes()
        self._steps, self._slack, self._lap_seconds = 0, 0.0, 0.0
        self._stored_at: float | None = None
        self.gradient_events = collections.deque[tuple[Any, Any]]()
        """Pairs of CUDA events around waits for gradients, which the GPU has yet to reach."""

    def start(self, rank: int, device: "torch.device") -> None:
        """Begin a training. Its first step, which may compile and start workers, is left out."""
        if folder := launchers_folder():
            with contextlib.suppress(OSError):  # a full disk costs only the figures
                self.times = StepTimes.of(rank, folder)
        self.gpu, self._stored_at = device if device.type == "cuda" else None, None

    def count_step(self) -> None:
        self._steps += 1
        now = monotonic()
        if self._stored_at is None:
            self.gradient_events.clear()
            self._store(StepTimes(), now, 0.0)
        elif now - self._stored_at >= _LAP_SECONDS:
            self._store(self.times, now, now - self._stored_at)

    def _store(self, times: StepTimes, now: float, seconds: float) -> None:
        while self.gradient_events and self.gradient_events[0][1].query():
            before, after = self.gradient_events.popleft()
            self.gradients.seconds += before.elapsed_time(after) / 1000
        gradients, saves = self.gradients.take(), self.saves.take()
        ranks = gradients + self.votes.take()
        times.seconds += seconds
        times.steps += self._steps
        times.rows += self.rows
        times.data_seconds += self.data.take()
        times.ranks_seconds += ranks
        times.save_seconds += saves
        self._stored_at, self._steps, self.rows = now, 0, 0
        if seconds:
            self._slack += ranks + saves  # rank 0 is not slow for saving what all ranks share
            self._lap_seconds += seconds
            if gradients:  # while they accumulate, no rank waits for another
                times.add_lap(self._slack / self._lap_seconds)
                self._slack = self._lap_seconds = 0.0


def _is_busy(gpu: "torch.device") -> bool:
    from torch import cuda  # the Core API needs no torch

    with contextlib.suppress(RuntimeError):  # a kernel has failed, as the script is about to learn
        return cuda.is_current_stream_capturing() or not cuda.current_stream(gpu).query()
    return False


stopwatch = Stopwatch()
