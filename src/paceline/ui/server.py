"""HTTP on loopback: who may ask, and in what form the answers go out."""

import contextlib
import hmac
import secrets
import socketserver
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from typing import Any
from urllib.parse import parse_qsl

from paceline.common.addresses import is_own_host
from paceline.common.records import strict_json
from paceline.errors import ClusterError, InvalidValue, PacelineError, UsageError
from paceline.ui.api import Api
from paceline.ui.background import Pending, explain

DEFAULT_PORT = 8642

# With any port, so that `ssh -L` works. A page that rebinds its own name to 127.0.0.1 fails here.
_TYPES = {
    "html": "text/html; charset=utf-8",
    "js": "text/javascript; charset=utf-8",
    "css": "text/css; charset=utf-8",
    "svg": "image/svg+xml",
}
_HEADERS = {
    # With trusted types and no policy, the browser refuses to parse any string as HTML.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Dashboard(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, port: int, api: Api) -> None:
        self.api, self.token = api, secrets.token_urlsafe(24)
        static = resources.files("paceline.ui") / "static"
        self.files = {
            f"/static/{file.name}": (_TYPES[suffix], file.read_bytes())
            for file in static.iterdir()
            if (suffix := file.name.rpartition(".")[2]) in _TYPES
        }
        self.page = self.files.pop("/static/index.html")
        super().__init__(("127.0.0.1", port), _Handler)

    @property
    def address(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}/?token={self.token}"

    def server_bind(self) -> None:
        socketserver.TCPServer.server_bind(self)  # HTTPServer's asks DNS, which may take seconds

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], OSError):  # a browser hangs up at will
            super().handle_error(request, client_address)


def listen(port: int | None, store: str | None) -> Dashboard:
    api = Api(store)
    try:
        server = Dashboard(DEFAULT_PORT if port is None else port, api)
    except OSError as error:
        if port is not None:
            raise UsageError(
                f"port {port} cannot be used: {error.strerror}. Give another, or leave out --port."
            ) from None
        server = Dashboard(0, api)
    threading.Thread(target=_read_ahead, args=(api,), daemon=True).start()
    return server


def _read_ahead(api: Api) -> None:
    """List the runs while the user opens the browser. The page reports any error."""
    with contextlib.suppress(PacelineError, OSError):
        api.runs()


class _Handler(BaseHTTPRequestHandler):
    server: Dashboard
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 120

    def do_GET(self) -> None:
        path, _, rest = self.path.partition("?")
        query = dict(parse_qsl(rest))
        hosts = self.headers.get_all("Host", [])
        if len(hosts) != 1 or not is_own_host(hosts[0]):
            self._refuse(HTTPStatus.FORBIDDEN, "Open the dashboard as 127.0.0.1 or localhost.")
        elif path in self.server.files:  # the package's own code, with nothing of the user's
            self._send(HTTPStatus.OK, *self.server.files[path])
        elif not self._has_token(query):
            self._refuse(
                HTTPStatus.UNAUTHORIZED,
                "The token is missing or old. Open the address that `paceline ui` has printed.",
            )
        elif path == "/":
            self._send(HTTPStatus.OK, *self.server.page)
        elif path.startswith("/api/"):
            status, answer = self._answer(path.removeprefix("/api/"), query)
            self._send(status, "application/json", strict_json(answer).encode())
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "There is no such page. The dashboard is at /.")

    def _only_get(self) -> None:
        self._refuse(HTTPStatus.METHOD_NOT_ALLOWED, "The dashboard is read-only. Use GET.")

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = _only_get

    def _has_token(self, query: dict[str, str]) -> bool:
        """The token is never a cookie, since browsers send those to every port of a host."""
        given = query.get("token") or self.headers.get("Authorization", "").removeprefix("Bearer ")
        return hmac.compare_digest(given.encode(errors="replace"), self.server.token.encode())

    def _answer(self, topic: str, query: dict[str, str]) -> tuple[HTTPStatus, dict[str, Any]]:
        try:
            return HTTPStatus.OK, self.server.api.answer(topic, query)
        except Pending:
            return HTTPStatus.ACCEPTED, {}
        except Exception as error:
            return _status_for(error), {"error": explain(error)}

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        self.close_connection = True  # an unread body would be taken for the next request
        self._send(status, "text/plain; charset=utf-8", f"{message}\n".encode())

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        self.send_response(status)
        headers = {**_HEADERS, "Content-Type": kind, "Content-Length": str(len(body))}
        if self.close_connection:
            headers["Connection"] = "close"
        if status is HTTPStatus.METHOD_NOT_ALLOWED:
            headers["Allow"] = "GET"
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since a request line may hold the token."""


def _status_for(error: Exception) -> HTTPStatus:
    if isinstance(error, InvalidValue):
        return HTTPStatus.BAD_REQUEST
    if isinstance(error, UsageError):
        return HTTPStatus.NOT_FOUND
    is_remote = isinstance(error, ClusterError)
    return HTTPStatus.BAD_GATEWAY if is_remote else HTTPStatus.INTERNAL_SERVER_ERROR
