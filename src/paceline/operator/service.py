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
from paceline.errors import ClusterError, Unreachable
from paceline.kube.api import Cluster, Refused
from paceline.operator.controller import Controller
from paceline.operator.scheduling import POD_GROUP, Gang

NAME = "paceline-operator"

_LEASE_SECONDS, _RIVAL_SECONDS, _STUCK_SECONDS = 3.0, 60.0, 180.0

log = logging.getLogger(__name__)

_DURATION_SECONDS = 15
_SECONDS_TO_RENEW = 10.0
"""A leader that has not renewed for so long stops, well before another may start."""

KUBEFLOWS_NAMES = ("training-operator", "kubeflow-training-operator", "pytorch-operator")

_KUBEFLOWS_IMAGE = re.compile(r"(training|pytorch)-operator[^/]*$")


def serve(
    cluster: Cluster,
    watched: str | None,
    gang_scheduler: str | None,
    port: int | None,
    identity: str | None = None,
) -> None:
    """Until SIGTERM or Ctrl-C. The Lease is in the cluster's namespace."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    gang = Gang(gang_scheduler) if gang_scheduler else None
    check_can_serve(cluster, gang)
    if not cluster.serves("PyTorchJob"):
        raise ClusterError("the cluster serves no PyTorchJob. Run `paceline operator install`.")
    lease = Lease(cluster, NAME, identity or f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}")
    controller = Controller(cluster, watched, gang, lambda: lease.is_held)
    must_stop, has_led = threading.Event(), False
    beat = checked = time.monotonic()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: must_stop.set())

    def metrics() -> str:
        facts = {"leader": int(lease.is_held), "passes_total": controller.passes}
        facts |= {
            f'requests_total{{method="{m}",resource="{r}"}}': n
            for (m, r), n in dict(cluster.requests).items()
        }
        return "".join(f"paceline_operator_{name} {value}\n" for name, value in facts.items())

    if port is not None:
        _answer_probes(port, lambda: time.monotonic() - beat < _STUCK_SECONDS, metrics)
    try:
        while not must_stop.is_set():
            beat = time.monotonic()
            try:
                lease.try_to_hold()
            except ClusterError as error:
                log.warning("cannot take or renew the Lease: %s", error)
            if lease.is_held and not has_led:
                log.info(
                    "leading, for %s", f"the namespace {watched}" if watched else "all namespaces"
                )
                controller.start()
                has_led = True
            if has_led and not (lease.is_held and controller.is_whole):
                raise ClusterError(
                    "the operator has lost its Lease or a thread, and must start anew."
                )
            if beat - checked > _RIVAL_SECONDS:
                with contextlib.suppress(Unreachable):  # the Lease says when that has gone on
                    refuse_beside_kubeflow(cluster)
                checked = beat
            must_stop.wait(_LEASE_SECONDS)
    finally:
        lease.give_up()


def check_can_serve(cluster: Cluster, gang: Gang | None) -> None:
    refuse_beside_kubeflow(cluster)
    if gang:
        cluster.versions[POD_GROUP] = gang.api_version
        if not cluster.serves(POD_GROUP):
            raise ClusterError(
                f"the cluster serves no PodGroup of {gang.api_version}. Install that scheduler, or "
                "leave out --gang-scheduler."
            )


def _answer_probes(port: int, is_well: Callable[[], bool], metrics: Callable[[], str]) -> None:
    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            body = (metrics() if self.path == "/metrics" else "").encode()
            is_known = self.path in ("/healthz", "/metrics")
            self.send_response(404 if not is_known else 200 if is_well() else 503)
            self.send_header("content-type", "text/plain; version=0.0.4")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    class Server(http.server.ThreadingHTTPServer):
        address_family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET

        def server_bind(self) -> None:  # without the lookup of this host's name
            socketserver.TCPServer.server_bind(self)

    threading.Thread(target=Server(("", port), Handler).serve_forever, daemon=True).start()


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


def refuse_beside_kubeflow(cluster: Cluster) -> None:
    for deployment in _deployments(cluster):
        metadata, spec = deployment["metadata"], deployment["spec"]
        images = (each.get("image", "") for each in spec["template"]["spec"]["containers"])
        is_theirs = metadata["name"] in KUBEFLOWS_NAMES or any(map(_KUBEFLOWS_IMAGE.search, images))
        if is_theirs and spec.get("replicas", 1):
            raise ClusterError(
                f"Kubeflow's operator runs here, as the Deployment {metadata['namespace']}/"
                f"{metadata['name']}. paceline works with it as it is. To replace it, delete that "
                "Deployment and its validating webhook first, and keep its CRD."
            )


def _deployments(cluster: Cluster) -> list[Json]:
    """All for an admin. The operator's own account may ask only for Kubeflow's usual names."""
    everywhere, found = cluster.within(None), []
    with contextlib.suppress(Refused):
        return everywhere.find("Deployment")
    for name in KUBEFLOWS_NAMES:
        with contextlib.suppress(Refused):
            found += everywhere.find("Deployment", fields=f"metadata.name={name}")
    return found
