"""Servers on loopback that a test sets up for itself."""

import contextlib
import http.server
import json
import os
import re
import socket
import socketserver
import subprocess
import threading

from paceline.common.addresses import reserve_port
from support.cli import wait_for
from support.faulty_proxy import FaultyProxy


@contextlib.contextmanager
def reserved_port():
    """Nothing listens on it, and no other test is given it."""
    with reserve_port("127.0.0.1") as reserved:
        yield reserved.getsockname()[1]


def accepts(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@contextlib.contextmanager
def program(words, port, **variables):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    env = {**os.environ, "TEST_MARK": "", **variables}
    process = subprocess.Popen(list(map(str, words)), env=env, start_new_session=True, **quiet)
    try:
        wait_for(lambda: process.poll() is not None or accepts(port))
        assert process.poll() is None
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.wait()


@contextlib.contextmanager
def serving(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        try:
            server.url = f"http://127.0.0.1:{server.server_address[1]}"
            yield server
        finally:
            server.shutdown()


class _Files(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        site, path = self.server, self.path.partition("?")[0]
        site.logins.append(self.headers["Authorization"])
        if (content := site.files.get(path)) is None:
            return self.send_error(404)
        if isinstance(content, str):
            return self._answer(302, {"Location": content}, b"")
        if self.headers["If-Match"] not in (None, etag := f'"{hash(content)}"'):
            return self.send_error(412)
        span = site.has_ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if not span:
            return self._answer(200, {"ETag": etag}, content)
        start, last = int(span[1]), int(span[2] or len(content) - 1)
        headers = {"ETag": etag, "Content-Range": f"bytes {start}-{last}/{len(content)}"}
        return self._answer(206, headers, content[start : last + 1])

    def _answer(self, status, headers, body):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(self.server.tamper(body))

    def log_message(self, *_):
        pass


def web_server(files, has_ranges=True):
    """A text in `files` is a redirect. Its `tamper` sees each body on the way out."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Files)
    server.files, server.has_ranges, server.logins, server.tamper = files, has_ranges, [], bytes
    return serving(server)


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.target)) as far:
            threading.Thread(target=self._upwards, args=(far,), daemon=True).start()
            with contextlib.suppress(OSError):
                while (data := far.recv(2**16)) and (data := self.server.tamper(data)):
                    self.server.relayed += len(data)
                    self.request.sendall(data)
                self.request.shutdown(socket.SHUT_RDWR)

    def _upwards(self, far):
        with contextlib.suppress(OSError):
            while data := self.request.recv(2**16):
                far.sendall(data)
            far.shutdown(socket.SHUT_RDWR)


def relay(url):
    """A wire to one of our servers. Its `tamper` sees what comes back, and cuts it by None."""
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay, bind_and_activate=False)
    server.request_queue_size = 64
    server.server_bind()
    server.server_activate()
    server.target, server.tamper, server.relayed = int(url.rpartition(":")[2]), bytes, 0
    return serving(server)


def faulty_s3(url):
    """A FaultyProxy on loopback, in front of one of our S3 servers."""
    return serving(FaultyProxy(url))


class _Webhook(_Files):
    def do_POST(self):
        self.server.messages.append(
            json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        )
        self._answer(next(self.server.statuses, 200), {"Location": "/elsewhere"}, b"")


def webhook(*statuses):
    """It keeps its `messages`, and answers with these statuses first."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Webhook)
    server.messages, server.statuses, server.tamper = [], iter(statuses), bytes
    return serving(server)
