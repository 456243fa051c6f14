"""Tell a hang from slow work, and from a wait for something outside the job."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.common.heartbeat import Phase
from paceline.job.plan import patience_for
from paceline.launch.processes import usage_of
from paceline.launch.ranks import Rank
from paceline.store.attempts import Pace, RankVitals, Vitals

_SLOW_STEP_FACTOR = 3
_SCAN_SECONDS = 0.5
_BUSY_SHARE_OF_A_CORE = 0.05
_BY_PATIENCE = (Pace.DONE, Pace.STEPS, Pace.PATIENT)


@dataclass(frozen=True)
class Stall:
    seconds: float
    is_certain: bool
    """Nothing outside the job could end it."""
    missing: tuple[int, ...] = ()
    """The ranks that have not come to a collective in which others wait."""


def stall_of(pods: Sequence[Vitals], timeout: float) -> Stall | None:
    """If the whole job has stood still for too long. One rank that moves excuses all."""
    pods = [pod for pod in pods if pod.pace is not Pace.DONE]
    if not timeout or not pods or not all(pod.ranks for pod in pods):
        return None
    ranks = [rank for pod in pods for rank in pod.ranks]
    quiet = min(rank.quiet_for for rank in ranks)
    if min(quiet, max(rank.frozen_for for rank in ranks)) > timeout:
        return Stall(quiet, is_certain=True)
    limit = max(timeout, _SLOW_STEP_FACTOR * max(pod.step_seconds for pod in pods))
    if any(pod.pace is Pace.PATIENT for pod in pods):
        limit = max(limit, patience_for(timeout))
    fewest = min(rank.collectives for rank in ranks)
    # A rank that waits for others may spin, so its use of the CPU is no sign of life.
    waiting = [r for r in ranks if r.blocked_for > timeout / 2 or r.collectives > fewest]
    still = min(rank.quiet_for if rank in waiting else rank.idle_for for rank in ranks)
    if still <= limit:
        return None
    missing = tuple(rank.rank for rank in ranks if waiting and rank not in waiting)
    return Stall(still, all(rank.blocked_for > timeout / 2 for rank in ranks), missing)


class _Clocks:
    """When one rank was last seen to do each thing."""

    def __init__(self, now: float) -> None:
        self.counts: tuple[float, ...] = ()
        self.cpu_seconds = 0.0
        self.moved_at = self.worked_at = self.unblocked_at = self.unfrozen_at = now


class VitalsMeter:
    def __init__(self, ranks: Sequence[Rank]) -> None:
        self._scanned_at = time.monotonic()
        self._clocks = {rank: _Clocks(self._scanned_at) for rank in ranks}

    def measure(self) -> Vitals:
        now, ranks = time.monotonic(), list(self._clocks)
        for rank, clocks in self._clocks.items():
            counts = (rank.pulse.beats, rank.pulse.collectives, rank.output.written_at)
            if counts != clocks.counts or rank.pulse.is_in_debugger:
                clocks.counts = counts
                clocks.moved_at = clocks.worked_at = now
            if not rank.pulse.is_blocked:
                clocks.unblocked_at = now
            if not rank.frozen:
                clocks.unfrozen_at = now
        moved_at = max(clocks.moved_at for clocks in self._clocks.values())
        if now - max(moved_at, self._scanned_at) > _SCAN_SECONDS:  # never while the job steps
            self._scan(now)
        running = {rank: clocks for rank, clocks in self._clocks.items() if rank.is_running}
        first = ranks[0].pulse
        return Vitals(
            pace=max(map(_pace_of, running), key=_BY_PATIENCE.index, default=Pace.DONE),
            ranks=[
                RankVitals(
                    rank.number,
                    quiet_for=now - clocks.moved_at,
                    idle_for=now - clocks.worked_at,
                    blocked_for=now - clocks.unblocked_at,
                    frozen_for=now - clocks.unfrozen_at,
                    collectives=rank.pulse.collectives,
                )
                for rank, clocks in running.items()
            ],
            step_seconds=max(rank.pulse.step_seconds for rank in ranks),
            step=None if first.phase == Phase.STARTING else first.step,
            total_steps=first.total_steps or None,
            train_seconds=first.train_seconds,
            has_read_hparams=any(rank.pulse.has_read_hparams for rank in ranks),
        )

    def _scan(self, now: float) -> None:
        usages = usage_of([rank.process.pid for rank in self._clocks])
        busy = _BUSY_SHARE_OF_A_CORE * (now - self._scanned_at)
        for rank, clocks in self._clocks.items():
            usage = usages and usages[rank.process.pid]
            if not usage or abs(usage.cpu_seconds - clocks.cpu_seconds) > busy:
                clocks.worked_at = now
            if usage:
                clocks.cpu_seconds, rank.frozen = usage.cpu_seconds, usage.is_stopped
        self._scanned_at = now


def _pace_of(rank: Rank) -> Pace:
    is_stepping = rank.pulse.phase in (Phase.TRAINING, Phase.OWN_LOOP)
    return Pace.STEPS if is_stepping and not rank.pulse.is_exiting else Pace.PATIENT
