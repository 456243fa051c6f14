"""A proxy in front of an S3 server that fails on demand. As a script, it runs in a pod.

It needs only the standard library, and passes requests on unchanged, so their signatures hold.
"""

import contextlib
import http.client
import http.server
import json
import random
import socket
import sys
from urllib.parse import urlsplit

CONTROL_PATH = "/_faults"


def error_body(code):
    return f"<Error><Code>{code}</Code><Message>a fault of the test</Message></Error>".encode()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        proxy = self.server
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.path == CONTROL_PATH:
            vars(proxy).update(json.loads(self.body))
            counts = {"requests": len(proxy.requests), "failed": proxy.failed}
            return self.answer(200, json.dumps(counts).encode())
        proxy.requests.append(f"{self.command} {self.path}")
        if proxy.is_down or proxy.chance.random() < proxy.share_of_503:
            proxy.failed += 1
            return self.hang_up() if proxy.is_down else self.answer(503, error_body("SlowDown"))
        return proxy.intercept(self) or self.answer(*self.ask_server())

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = _serve

    def ask_server(self):
        """Pass the request on. Return the status, the body and the headers of the answer."""
        headers = {k: v for k, v in self.headers.items() if k != "Expect"}
        with contextlib.closing(http.client.HTTPConnection(self.server.target)) as far:
            far.request(self.command, self.path, self.body, headers)
            reply = far.getresponse()
            kept = {k: v for k, v in reply.getheaders() if k.lower() != "transfer-encoding"}
            return reply.status, reply.read(), kept

    def answer(self, status, body=b"", headers=None):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)
        return True

    def hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)
        return True


class FaultyProxy(http.server.ThreadingHTTPServer):
    """Set `is_down` or `share_of_503`, here or by a POST of JSON to CONTROL_PATH.

    `intercept(request)` returns True if it has dealt with a request itself.
    """

    request_queue_size = 128

    def __init__(self, target, address=("127.0.0.1", 0)):
        super().__init__(address, _Handler)
        self.target, self.chance = urlsplit(target).netloc, random.Random(0)
        self.is_down, self.share_of_503, self.intercept = False, 0.0, lambda request: False
        self.requests, self.failed = [], 0

    def handle_error(self, *_):
        """A client or the server has hung up, which the other side then sees too."""


if __name__ == "__main__":
    proxy = FaultyProxy(sys.argv[1], ("", int(sys.argv[2])))
    print("listening", flush=True)
    proxy.serve_forever()
