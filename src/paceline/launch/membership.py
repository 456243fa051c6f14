"""Which of a job's pods are alive: each one publishes a presence record and reads the others'."""

import contextlib
import os

from paceline.common.retry import Clock
from paceline.store.attempts import PodActivity, PodId, PodState, Presence
from paceline.store.runs import RunFolder

_PUBLISH_SECONDS = 0.25
_LEASE_SECONDS = 30.0
"""A pod whose presence record has not changed for this long is lost."""
_LONGEST_GAP_SECONDS = 5.0
"""Of a gap between two reads, at most this much counts against a lease."""


class Membership:
    """One pod's view of the pods of a launch.

    Leases are timed on this pod's clock, so clocks need not agree. They run only while this pod
    can read the store: during an outage, or while a laptop sleeps, the others cannot write either.
    """

    def __init__(self, run: RunFolder, me: PodId, launch: int, clock: Clock) -> None:
        self.me, self.launch, self.clock = me, launch, clock
        self._presences = run.presences
        self._publish_seconds = _PUBLISH_SECONDS * run.folder.poll_factor
        self._published: tuple[PodState, int] | None = None
        self._published_at = self._read_at = self._lease_time = 0.0
        self._last_change: dict[int, tuple[float, float]] = {}
        """By pod index: the time in its record, and the `_lease_time` when that was first read."""

    def publish(
        self,
        state: PodState,
        attempt: int = 0,
        activity: PodActivity | None = None,
        rank_pids: dict[str, int] | None = None,
    ) -> None:
        """Renew this pod's lease. A new state is written at once, and the same one when due."""
        now = self.clock.monotonic()
        if self._published != (state, attempt) or now - self._published_at > self._publish_seconds:
            self._published, self._published_at = (state, attempt), now
            details = (state, attempt, activity, os.getpid(), rank_pids)
            with contextlib.suppress(OSError):  # a full disk must not take the launcher down
                self._presences.publish(Presence(self.me, self.launch, self.clock.time(), *details))

    def alive(self) -> dict[PodId, Presence]:
        """Return the pods that have neither left nor let their lease expire."""
        presences, now = self._presences.read(self.launch), self.clock.monotonic()
        self._lease_time += min(now - self._read_at, _LONGEST_GAP_SECONDS)
        self._read_at, found = now, {}
        for index, presence in presences.items():
            if index not in self._last_change or self._last_change[index][0] != presence.time:
                self._last_change[index] = (presence.time, self._lease_time)
            has_lease = self._lease_time - self._last_change[index][1] < _LEASE_SECONDS
            if presence.state is not PodState.GONE and (has_lease or presence.member == self.me):
                found[presence.member] = presence
        return found

    def ready_for(self, attempt: int) -> list[PodId]:
        """Return the pods that wait for this attempt to start, in the order of their indexes."""
        ready = [
            member
            for member, presence in self.alive().items()
            if presence.state is PodState.READY and presence.attempt == attempt
        ]
        return sorted(ready, key=lambda member: member.index)
