"""What this pod says of itself, and what it knows of the job's other pods."""

import contextlib
import os
import time

from paceline.store.attempts import Member, PodState, Presence, Presences, Vitals

_PUBLISH_SECONDS = 0.25
_LEASE_SECONDS = 30.0


class Peers:
    def __init__(self, presences: Presences, me: Member, launch: int, poll_factor: int = 1) -> None:
        self._publish_seconds = _PUBLISH_SECONDS * poll_factor
        self._presences, self._me, self._launch = presences, me, launch
        self._published: tuple[PodState, int] | None = None
        self._published_at = 0.0
        # Silence is timed on this pod's clock, so clocks need not agree and a laptop may sleep.
        self._heard: dict[int, tuple[float, float]] = {}

    def publish(
        self,
        state: PodState,
        attempt: int = 0,
        vitals: Vitals | None = None,
        rank_pids: dict[str, int] | None = None,
    ) -> None:
        now = time.monotonic()
        if self._published != (state, attempt) or now - self._published_at > self._publish_seconds:
            self._published, self._published_at = (state, attempt), now
            presence = Presence(
                self._me, self._launch, time.time(), state, attempt, vitals, os.getpid(), rank_pids
            )
            with contextlib.suppress(OSError):  # a full disk must not take the launcher down
                self._presences.publish(presence)

    def alive(self) -> dict[Member, Presence]:
        now, found = time.monotonic(), {}
        for index, presence in self._presences.read(self._launch).items():
            if index not in self._heard or self._heard[index][0] != presence.time:
                self._heard[index] = (presence.time, now)
            is_heard = now - self._heard[index][1] < _LEASE_SECONDS or presence.member == self._me
            if presence.state is not PodState.GONE and is_heard:
                found[presence.member] = presence
        return found

    def ready_for(self, attempt: int) -> list[Member]:
        ready = [
            member
            for member, presence in self.alive().items()
            if presence.state is PodState.READY and presence.attempt == attempt
        ]
        return sorted(ready, key=lambda member: member.index)
