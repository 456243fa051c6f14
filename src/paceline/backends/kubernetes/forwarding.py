"""A port on loopback that leads to a pod's, as `kubectl port-forward` makes one.

Each connection has a websocket of its own, so one that breaks ends no other, and a pod that has
been replaced is found again.
"""

import contextlib
import socket
import socketserver
import threading
from collections.abc import Callable

from paceline.backends.kubernetes.api import Cluster, Refused
from paceline.backends.kubernetes.channel import open_websocket
from paceline.errors import InvalidValue, NotFound, PacelineError
from paceline.words import tell


class Forwarder(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 128

    def __init__(
        self, cluster: Cluster, find_pod: Callable[[], str], remote_port: int, port: int
    ) -> None:
        self._cluster, self._find_pod, self._remote_port = cluster, find_pod, remote_port
        self._pod = find_pod()
        self._final_error: PacelineError | None = None
        try:
            super().__init__(("127.0.0.1", port), socketserver.BaseRequestHandler)
        except OSError as error:
            raise InvalidValue(f"port {port}: {error.strerror}. Give another --port.") from None

    def service_actions(self) -> None:
        """Ends `serve_forever` once the pod, or the right to reach it, has gone for good."""
        if self._final_error:
            raise self._final_error

    def finish_request(self, request: socket.socket, client_address: object) -> None:  # type: ignore[override]
        try:
            far = self._connect()
        except (Refused, NotFound) as error:
            self._final_error = error
            return
        except (ConnectionError, PacelineError) as error:
            tell(f"a connection has failed: {error}")
            return
        with contextlib.closing(far):
            threading.Thread(target=_pass_on, args=(request, far), daemon=True).start()
            _pass_on(far, request)

    def _connect(self) -> socket.socket:
        with contextlib.suppress(ConnectionError, Refused):
            return self._open()
        self._pod = self._find_pod()  # which also renews a login that has expired
        return self._open()

    def _open(self) -> socket.socket:
        from kubernetes.stream.ws_client import PortForward

        query, doing = {"ports": self._remote_port}, f"forward a port to {self._pod}"
        websocket = open_websocket(self._cluster, self._pod, "portforward", query, doing)
        far: socket.socket = PortForward(websocket, [self._remote_port]).socket(self._remote_port)
        return far


def _pass_on(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
