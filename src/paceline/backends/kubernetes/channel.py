"""A command in a running pod, as `kubectl exec` starts one: its streams, over one websocket."""

import contextlib
import json
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from paceline.backends.kubernetes.api import Cluster

STDIN, STDOUT, STDERR, _STATUS, RESIZE, _CLOSE = 0, 1, 2, 3, 4, 255

_PROTOCOLS = {"exec": "v5.channel.k8s.io,v4.channel.k8s.io", "portforward": "v4.channel.k8s.io"}
_FRAME_BYTES = 2**18


class Channel:
    """Its methods raise ConnectionError when the pod or the network goes away."""

    def __init__(
        self,
        cluster: Cluster,
        pod: str,
        container: str,
        command: Sequence[str],
        *,
        tty: bool = False,
        patience: float | None = None,
    ) -> None:
        import websocket

        self._errors = (websocket.WebSocketException, OSError)
        self._sending = threading.Lock()
        self.exit_code: int | None = None
        self.failure = ""
        query = {"container": container, "command": command, "stdin": "true", "stdout": "true"}
        query["tty" if tty else "stderr"] = "true"
        self._socket = open_websocket(cluster, pod, "exec", query, f"run a command in {pod}")
        self._socket.settimeout(patience)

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
        """None once the command has ended."""
        while self.exit_code is None:
            try:
                opcode, frame = self._socket.recv_data()
            except self._errors as error:
                raise ConnectionError(str(error)) from None
            if opcode == 8:
                raise ConnectionError("the connection was closed")
            if len(frame) > 1 and frame[0] == _STATUS:
                self._note_end(frame[1:])
            elif len(frame) > 1:
                return frame[0], frame[1:]
        return None

    def close(self) -> None:
        with contextlib.suppress(*self._errors):
            self._socket.shutdown()

    def _note_end(self, text: bytes) -> None:
        status = json.loads(text)
        causes = (status.get("details") or {}).get("causes", ())
        code = next((int(c["message"]) for c in causes if c.get("reason") == "ExitCode"), None)
        if code is None and status.get("status") != "Success":
            code, self.failure = 126, status.get("message", "")
        self.exit_code = code or 0


def open_websocket(
    cluster: Cluster, pod: str, part: str, query: Mapping[str, Any], doing: str
) -> Any:
    import websocket
    from kubernetes.stream.ws_client import create_websocket

    url = cluster.url(f"{cluster.path('Pod', pod)}/{part}", query).replace("http", "ws", 1)
    headers = {**cluster.credentials(), "sec-websocket-protocol": _PROTOCOLS[part]}
    try:
        return create_websocket(cluster.login.configuration, url, headers)
    except websocket.WebSocketBadStatusException as error:
        if error.status_code not in (401, 403):  # such as a pod that has just ended
            raise ConnectionError(f"pod {pod} answers with status {error.status_code}") from None
        body = getattr(error, "resp_body", None) or b""
        raise cluster.error_for(error.status_code, body, doing) from None
    except (websocket.WebSocketException, OSError) as error:
        raise ConnectionError(str(error)) from None
