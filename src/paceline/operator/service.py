"""The operator as a process: it stands by until it leads, and answers probes."""

import contextlib
import http.server
import logging
import signal
import socket
import socketserver
import threading
import time
import uuid
from collections.abc import Callable

from paceline.errors import ClusterError, Unreachable
from paceline.kube.api import Cluster
from paceline.operator.controller import Controller
from paceline.operator.gang import Gang
from paceline.operator.job_pass import POD_GROUP
from paceline.operator.lease import Lease
from paceline.operator.rivals import refuse_beside_kubeflow

NAME = "paceline-operator"

_LEASE_SECONDS, _RIVAL_SECONDS, _STUCK_SECONDS = 3.0, 60.0, 180.0

log = logging.getLogger(__name__)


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
