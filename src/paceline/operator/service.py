"""The operator's process: leader election, health probes, and a check for Kubeflow's operator."""

import contextlib
import datetime
import http.server
import logging
import re
import signal
import socket
import socketserver
import threading
import time
import uuid
from collections.abc import Callable

from paceline.common.records import Json
from paceline.common.retry import Clock
from paceline.errors import ClusterError, Unreachable
from paceline.kube.api import Cluster, Refused
from paceline.operator.controller import Controller
from paceline.operator.scheduling import POD_GROUP, Gang

NAME = "paceline-operator"
KUBEFLOW_DEPLOYMENTS = ("training-operator", "kubeflow-training-operator", "pytorch-operator")

_KUBEFLOW_IMAGE = re.compile(r"(training|pytorch)-operator[^/]*$")
_KUBEFLOW_CHECK_SECONDS = 60.0
_HEARTBEAT_TIMEOUT_SECONDS = 180.0
_RENEW_PERIOD_SECONDS = 3.0
_RENEW_DEADLINE_SECONDS = 10.0
"""A leader that has not renewed for this long stops acting, well before its Lease expires."""
_LEASE_DURATION_SECONDS = 15

log = logging.getLogger(__name__)


def serve(
    cluster: Cluster,
    watched: str | None,
    gang_scheduler: str | None,
    port: int | None,
    identity: str | None = None,
) -> None:
    """Run the operator until SIGTERM or Ctrl-C. Its Lease is in `cluster.namespace`."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    gang = Gang(gang_scheduler) if gang_scheduler else None
    check_can_serve(cluster, gang)
    if not cluster.serves("PyTorchJob"):
        raise ClusterError("the cluster serves no PyTorchJob. Run `paceline operator install`.")
    lease = Lease(cluster, NAME, identity or f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}")
    controller = Controller(cluster, watched, gang, lambda: lease.is_held)
    must_stop, has_led = threading.Event(), False
    heartbeat = checked = time.monotonic()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: must_stop.set())

    def metrics() -> str:
        values = {"leader": int(lease.is_held), "passes_total": controller.passes}
        values |= {
            f'requests_total{{method="{m}",resource="{r}"}}': n
            for (m, r), n in dict(cluster.requests).items()
        }
        return "".join(f"paceline_operator_{name} {value}\n" for name, value in values.items())

    if port is not None:
        _serve_probes(
            port, lambda: time.monotonic() - heartbeat < _HEARTBEAT_TIMEOUT_SECONDS, metrics
        )
    try:
        while not must_stop.is_set():
            heartbeat = time.monotonic()
            try:
                lease.acquire_or_renew()
            except ClusterError as error:
                log.warning("cannot take or renew the Lease: %s", error)
            if lease.is_held and not has_led:
                log.info(
                    "leading, for %s", f"the namespace {watched}" if watched else "all namespaces"
                )
                controller.start()
                has_led = True
            if has_led and not (lease.is_held and controller.is_alive):
                raise ClusterError("the operator has lost its Lease or a thread, and must restart.")
            if heartbeat - checked > _KUBEFLOW_CHECK_SECONDS:
                with contextlib.suppress(Unreachable):  # a long outage loses the Lease anyway
                    refuse_beside_kubeflow(cluster)
                checked = heartbeat
            must_stop.wait(_RENEW_PERIOD_SECONDS)
    finally:
        lease.release()


def check_can_serve(cluster: Cluster, gang: Gang | None) -> None:
    """Raise ClusterError if the operator cannot work here. Also sets the PodGroup's apiVersion."""
    refuse_beside_kubeflow(cluster)
    if gang:
        cluster.versions[POD_GROUP] = gang.api_version
        if not cluster.serves(POD_GROUP):
            raise ClusterError(
                f"the cluster serves no PodGroup of {gang.api_version}. Install that scheduler, or "
                "leave out --gang-scheduler."
            )


def _serve_probes(port: int, is_healthy: Callable[[], bool], metrics: Callable[[], str]) -> None:
    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            body = (metrics() if self.path == "/metrics" else "").encode()
            is_known = self.path in ("/healthz", "/metrics")
            self.send_response(404 if not is_known else 200 if is_healthy() else 503)
            self.send_header("content-type", "text/plain; version=0.0.4")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    class Server(http.server.ThreadingHTTPServer):
        address_family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET

        def server_bind(self) -> None:  # skips a slow DNS lookup of this host
            socketserver.TCPServer.server_bind(self)

    threading.Thread(target=Server(("", port), Handler).serve_forever, daemon=True).start()


class Lease:
    """Leader election, so that only one of the operator's pods acts."""

    def __init__(self, cluster: Cluster, name: str, identity: str, clock: Clock = time) -> None:
        self._cluster, self._name, self._identity, self._clock = cluster, name, identity, clock
        self._held_until = 0.0
        # The spec, and when we saw it change. Expiry counts from then, so clocks need not agree.
        self._seen: tuple[Json | None, float] = (None, 0.0)

    @property
    def is_held(self) -> bool:
        return self._clock.monotonic() < self._held_until

    def acquire_or_renew(self) -> None:
        """Take the Lease if it is free or expired, or renew it. Raises ClusterError."""
        began, lease = self._clock.monotonic(), self._cluster.get("Lease", self._name)
        spec = lease.get("spec", {}) if lease else {}
        if spec != self._seen[0]:
            self._seen = (spec, began)
        holder = spec.get("holderIdentity")
        has_expired = began - self._seen[1] > spec.get("leaseDurationSeconds", 0)
        if holder and holder != self._identity and not has_expired:
            self._held_until = 0.0
            return
        now = datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {**spec, "leaseDurationSeconds": _LEASE_DURATION_SECONDS, "renewTime": now}
        if holder != self._identity:
            spec |= {"holderIdentity": self._identity, "acquireTime": now}
            spec["leaseTransitions"] = spec.get("leaseTransitions", -1) + 1
        if lease:
            self._cluster.replace({**lease, "spec": spec})
        else:
            self._cluster.create({"kind": "Lease", "metadata": {"name": self._name}, "spec": spec})
        self._held_until = began + _RENEW_DEADLINE_SECONDS

    def release(self) -> None:
        """Free the Lease, so that the next leader need not wait for it to expire."""
        self._held_until = 0.0
        with contextlib.suppress(ClusterError):
            lease = self._cluster.get("Lease", self._name)
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                self._cluster.replace({**lease, "spec": {**lease["spec"], "holderIdentity": ""}})


def refuse_beside_kubeflow(cluster: Cluster) -> None:
    """Raise ClusterError if Kubeflow's operator runs, since the two would compete for pods."""
    for deployment in _deployments(cluster):
        metadata, spec = deployment["metadata"], deployment["spec"]
        images = (each.get("image", "") for each in spec["template"]["spec"]["containers"])
        is_kubeflow = metadata["name"] in KUBEFLOW_DEPLOYMENTS or any(
            map(_KUBEFLOW_IMAGE.search, images)
        )
        if is_kubeflow and spec.get("replicas", 1):
            raise ClusterError(
                f"Kubeflow's operator runs here, as the Deployment {metadata['namespace']}/"
                f"{metadata['name']}. paceline works with it as it is. To replace it, delete that "
                "Deployment and its validating webhook first, and keep its CRD."
            )


def _deployments(cluster: Cluster) -> list[Json]:
    """List all Deployments if RBAC allows it, or else those with Kubeflow's usual names."""
    everywhere, found = cluster.within(None), []
    with contextlib.suppress(Refused):
        return everywhere.find("Deployment")
    for name in KUBEFLOW_DEPLOYMENTS:
        with contextlib.suppress(Refused):
            found += everywhere.find("Deployment", fields=f"metadata.name={name}")
    return found
