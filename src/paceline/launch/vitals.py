"""Tell a hang from slow work."""

import contextlib
import os
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from paceline.launch.ranks import Ranks
from paceline.plan import patience_for
from paceline.pulse import Phase
from paceline.store.presence import Pace, Vitals

_SLOW_STEP_FACTOR = 3
_SCAN_SECONDS = 0.5
_BUSY_SHARE_OF_A_CORE = 0.05
_PACES = {Phase.TRAINING: Pace.STEPS, Phase.OWN_LOOP: Pace.ACTIVITY}
_BY_PATIENCE = (Pace.DONE, Pace.STEPS, Pace.ACTIVITY, Pace.PATIENT)


def hung_for(pods: Sequence[Vitals], timeout: float) -> float | None:
    """How long the whole job has stood still, if that is too long. One busy rank excuses all."""
    pods = [pod for pod in pods if pod.pace is not Pace.DONE]
    if not pods or not timeout:
        return None
    pace = max((pod.pace for pod in pods), key=_BY_PATIENCE.index)
    still = min(pod.since_beat for pod in pods)
    if min(still, max(pod.frozen_for for pod in pods)) > timeout:
        return still
    limit = max(timeout, _SLOW_STEP_FACTOR * max(pod.step_seconds for pod in pods))
    if pace is not Pace.STEPS:
        still = min(pod.since_activity for pod in pods)
    if pace is Pace.PATIENT:
        limit = max(limit, patience_for(timeout))
    return still if still > limit else None


class VitalsMeter:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._beats = 0
        self._beat_at = self._active_at = self._scanned_at = time.monotonic()
        self._cpu_seconds = 0.0
        self._frozen_since: float | None = None

    def note_output(self) -> None:
        self._active_at = time.monotonic()

    def measure(self) -> Vitals:
        now, everyone = time.monotonic(), self._ranks.all
        beats = sum(rank.pulse.beats for rank in everyone)
        if beats != self._beats:
            self._beats, self._beat_at, self._active_at, self._scanned_at = beats, now, now, now
            self._frozen_since = None
        elif now - self._scanned_at > _SCAN_SECONDS:
            self._scan(now)
        paces = [
            _PACES.get(Phase(rank.pulse.phase), Pace.PATIENT) if rank.is_running else Pace.DONE
            for rank in everyone
        ]
        first = everyone[0].pulse
        return Vitals(
            pace=max(paces, key=_BY_PATIENCE.index),
            since_beat=now - self._beat_at,
            since_activity=now - self._active_at,
            frozen_for=0.0 if self._frozen_since is None else now - self._frozen_since,
            step_seconds=max(rank.pulse.step_seconds for rank in everyone),
            step=None if first.phase == Phase.STARTING else first.step,
            total_steps=first.total_steps or None,
            train_seconds=first.train_seconds,
        )

    def _scan(self, now: float) -> None:
        groups = {self._ranks.agent.pid, *(rank.process.pid for rank in self._ranks.all)}
        cpu_seconds, frozen = _scan_processes(groups)
        busy = _BUSY_SHARE_OF_A_CORE * (now - self._scanned_at)
        if cpu_seconds is None or abs(cpu_seconds - self._cpu_seconds) > busy:
            self._active_at = now
        self._cpu_seconds, self._scanned_at = cpu_seconds or 0.0, now
        self._frozen_since = (self._frozen_since or now) if frozen else None
        for rank in self._ranks.all:
            rank.frozen = rank.process.pid in frozen


def _scan_processes(groups: Collection[int]) -> tuple[float | None, set[int]]:
    """The CPU time of the groups, where it can be known, and those with a stopped member."""
    if not Path("/proc/self/stat").exists():
        return None, set()
    ticks, frozen = 0, set()
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            fields = (path / "stat").read_bytes().rpartition(b")")[2].split()
            state, group, user_ticks, system_ticks = fields[0], int(fields[2]), *fields[11:13]
            if group in groups:
                ticks += int(user_ticks) + int(system_ticks)
                if state == b"T":
                    frozen.add(group)
    return ticks / os.sysconf("SC_CLK_TCK"), frozen
