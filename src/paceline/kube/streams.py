"""Websockets to a pod, as `kubectl exec` and `kubectl port-forward` open them."""

import contextlib
import json
import os
import shutil
import signal
import socket
import socketserver
import termios
import threading
import tty
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from paceline.common.console import tell
from paceline.errors import ClusterError, InvalidValue, NotFound, PacelineError
from paceline.kube.api import Cluster, Refused

# Stream numbers of the exec protocol. Standard error is 2.
STDIN, STDOUT, _STATUS, _RESIZE, _CLOSE = 0, 1, 3, 4, 255

_PROTOCOLS = {"exec": "v5.channel.k8s.io,v4.channel.k8s.io", "portforward": "v4.channel.k8s.io"}
_FRAME_BYTES = 2**18
_CLOSE_OPCODE = 8
_ANY_SHELL = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"]


class Channel:
    """The streams of a command in a pod. Methods raise ConnectionError if the pod is lost."""

    def __init__(
        self,
        cluster: Cluster,
        pod: str,
        container: str,
        command: Sequence[str],
        *,
        tty: bool = False,
        timeout: float | None = None,
    ) -> None:
        import websocket

        self._errors = (websocket.WebSocketException, OSError)
        self._sending = threading.Lock()
        self.exit_code: int | None = None
        self.failure = ""
        query = {"container": container, "command": command, "stdin": "true", "stdout": "true"}
        query["tty" if tty else "stderr"] = "true"
        self._socket = _open_websocket(cluster, pod, "exec", query, f"run a command in {pod}")
        self._socket.settimeout(timeout)

    def send(self, stream: int, data: bytes) -> None:
        try:
            with self._sending:
                for start in range(0, len(data), _FRAME_BYTES):
                    self._socket.send_binary(bytes([stream]) + data[start : start + _FRAME_BYTES])
        except self._errors as error:
            raise ConnectionError(str(error)) from None

    def end_input(self) -> None:
        self.send(_CLOSE, bytes([STDIN]))

    def receive(self) -> tuple[int, bytes] | None:
        """Return the next stream number and its data, or None once the command has ended."""
        while self.exit_code is None:
            try:
                opcode, frame = self._socket.recv_data()
            except self._errors as error:
                raise ConnectionError(str(error)) from None
            if opcode == _CLOSE_OPCODE:
                raise ConnectionError("the connection was closed")
            if len(frame) > 1 and frame[0] == _STATUS:
                self._read_exit_status(frame[1:])
            elif len(frame) > 1:
                return frame[0], frame[1:]
        return None

    def close(self) -> None:
        with contextlib.suppress(*self._errors):
            self._socket.shutdown()

    def _read_exit_status(self, text: bytes) -> None:
        status = json.loads(text)
        causes = (status.get("details") or {}).get("causes", ())
        code = next((int(c["message"]) for c in causes if c.get("reason") == "ExitCode"), None)
        if code is None and status.get("status") != "Success":
            code, self.failure = 126, status.get("message", "")
        self.exit_code = code or 0


def _open_websocket(
    cluster: Cluster, pod: str, subresource: str, query: Mapping[str, Any], action: str
) -> Any:
    import websocket
    from kubernetes.stream.ws_client import create_websocket

    url = cluster.url(f"{cluster.path('Pod', pod)}/{subresource}", query).replace("http", "ws", 1)
    headers = {**cluster.credentials(), "sec-websocket-protocol": _PROTOCOLS[subresource]}
    try:
        return create_websocket(cluster.login.configuration, url, headers)
    except websocket.WebSocketBadStatusException as error:
        if error.status_code not in (401, 403):  # such as a pod that has just ended
            raise ConnectionError(f"pod {pod} answers with status {error.status_code}") from None
        body = getattr(error, "resp_body", None) or b""
        raise cluster.error_for(error.status_code, body, action) from None
    except (websocket.WebSocketException, OSError) as error:
        raise ConnectionError(str(error)) from None


def run_in_pod(
    cluster: Cluster, pod: str, container: str, preamble: str, command: Sequence[str]
) -> int:
    """Run `command`, or else a shell, attached to this terminal, and return its exit code.

    `preamble` is shell text that runs first. No shell parses `command`.
    """
    is_terminal = os.isatty(0) and os.isatty(1)
    argv = ["sh", "-c", f'{preamble}; exec "$@"', "sh", *(command or _ANY_SHELL)]
    channel = Channel(cluster, pod, container, argv, tty=is_terminal)
    with contextlib.closing(channel), _raw(channel) if is_terminal else contextlib.nullcontext():
        threading.Thread(target=_forward_stdin, args=(channel,), name="input", daemon=True).start()
        while frame := channel.receive():
            with os.fdopen(frame[0], "wb", closefd=False) as stream:
                stream.write(frame[1])
    if channel.failure:
        raise ClusterError(f"no shell could be started in {pod}: {channel.failure}")
    return channel.exit_code or 0


def _forward_stdin(channel: Channel) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, 2**16):
            channel.send(STDIN, data)
        channel.end_input()


@contextlib.contextmanager
def _raw(channel: Channel) -> Iterator[None]:
    """Put the terminal in raw mode, and pass its size on to the pod."""

    def resize(*_: object) -> None:
        width, height = shutil.get_terminal_size()
        with contextlib.suppress(ConnectionError):
            channel.send(_RESIZE, json.dumps({"Width": width, "Height": height}).encode())

    resize()
    # Resize in a thread: the signal may arrive while the main thread holds the send lock.
    handler = signal.signal(signal.SIGWINCH, lambda *_: threading.Thread(target=resize).start())
    mode = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, mode)
        signal.signal(signal.SIGWINCH, handler)


class Forwarder(socketserver.ThreadingTCPServer):
    """Forwards a loopback port to a pod. `find_pod` is asked again if that pod is replaced."""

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
        """End `serve_forever` once the pod, or the right to reach it, is gone for good."""
        if self._final_error:
            raise self._final_error

    def finish_request(self, request: socket.socket, client_address: object) -> None:  # type: ignore[override]
        try:
            remote = self._connect()
        except (Refused, NotFound) as error:
            self._final_error = error
            return
        except (ConnectionError, PacelineError) as error:
            tell(f"a connection has failed: {error}")
            return
        with contextlib.closing(remote):
            threading.Thread(target=_copy, args=(request, remote), daemon=True).start()
            _copy(remote, request)

    def _connect(self) -> socket.socket:
        with contextlib.suppress(ConnectionError, Refused):
            return self._open()
        self._pod = self._find_pod()  # this also renews an expired login
        return self._open()

    def _open(self) -> socket.socket:
        from kubernetes.stream.ws_client import PortForward

        query, action = {"ports": self._remote_port}, f"forward a port to {self._pod}"
        websocket = _open_websocket(self._cluster, self._pod, "portforward", query, action)
        remote: socket.socket = PortForward(websocket, [self._remote_port]).socket(
            self._remote_port
        )
        return remote


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
