"""Leader election by a Lease, so that only one of the operator's pods acts."""

import contextlib
import datetime
import time

from paceline.common.records import Json
from paceline.errors import ClusterError
from paceline.kube.api import Cluster

_DURATION_SECONDS = 15
_SECONDS_TO_RENEW = 10.0
"""A leader that has not renewed for so long stops, well before another may start."""


class Lease:
    def __init__(self, cluster: Cluster, name: str, identity: str) -> None:
        self._cluster, self._name, self._identity = cluster, name, identity
        self._held_until = 0.0
        # Timed on this clock from when it was last seen to change, so clocks need not agree.
        self._seen: tuple[Json | None, float] = (None, 0.0)

    @property
    def is_held(self) -> bool:
        return time.monotonic() < self._held_until

    def try_to_hold(self) -> None:
        """Take it if it is free, and renew it if it is ours. Raises ClusterError."""
        began, lease = time.monotonic(), self._cluster.get("Lease", self._name)
        spec = lease.get("spec", {}) if lease else {}
        if spec != self._seen[0]:
            self._seen = (spec, began)
        holder = spec.get("holderIdentity")
        has_run_out = began - self._seen[1] > spec.get("leaseDurationSeconds", 0)
        if holder and holder != self._identity and not has_run_out:
            self._held_until = 0.0
            return
        now = datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {**spec, "leaseDurationSeconds": _DURATION_SECONDS, "renewTime": now}
        if holder != self._identity:
            changes = spec.get("leaseTransitions", -1) + 1
            spec |= {
                "holderIdentity": self._identity,
                "acquireTime": now,
                "leaseTransitions": changes,
            }
        if lease:
            self._cluster.replace({**lease, "spec": spec})
        else:
            self._cluster.create({"kind": "Lease", "metadata": {"name": self._name}, "spec": spec})
        self._held_until = began + _SECONDS_TO_RENEW

    def give_up(self) -> None:
        """So that the next need not wait for it to run out."""
        self._held_until = 0.0
        with contextlib.suppress(ClusterError):
            lease = self._cluster.get("Lease", self._name)
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                self._cluster.replace({**lease, "spec": {**lease["spec"], "holderIdentity": ""}})
