"""The ASGI app: routes, the token, limits and metrics."""

import asyncio
import hmac
import json
import re
import time
import traceback
import zlib
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import prometheus_client as prometheus
import torch

from paceline import __version__
from paceline.common.addresses import is_own_host
from paceline.common.records import Json
from paceline.serving import protocol
from paceline.serving.batcher import Batcher, ModelFailed
from paceline.serving.model import Model
from paceline.serving.options import ServerOptions
from paceline.serving.signature import BadInput, TensorSpec

Receive = Callable[[], Awaitable[dict[str, Any]]]
Headers = dict[bytes, bytes]

_ROUTE = re.compile(
    r"/(?P<api>v[12])/models/(?P<name>[^/:]+)(/versions/(?P<version>[^/:]+))?"
    r"(?P<verb>/infer|/ready|:predict)?/?"
)
_JSON_LENGTH = b"inference-header-content-length"
_BODY_SECONDS = 60
_BODIES_IN_MEMORY = 16
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
# What a model raises for inputs that it cannot take. Anything else is a fault of its own.
_OF_THE_INPUT = (ValueError, IndexError, AssertionError, RuntimeError)


class Response(NamedTuple):
    status: int
    body: bytes
    kind: bytes = b"application/json"
    headers: tuple[tuple[bytes, bytes], ...] = ()


class Refusal(Exception):
    def __init__(self, status: int, text: str, *headers: tuple[bytes, bytes]) -> None:
        self.response = _json({"error": text}, status)._replace(headers=headers)


class App:
    def __init__(self, model: Model, options: ServerOptions, token: str | None) -> None:
        self.model, self._options = model, options
        self._token = token and f"Bearer {token}".encode()
        self.is_ready = self.is_alive = True
        self._open = self._bytes = 0
        self._most_bytes = options.max_body * 2**20
        own: Any = {"namespace": "paceline_serve", "registry": prometheus.CollectorRegistry()}
        self._registry = own["registry"]
        prometheus.ProcessCollector(registry=self._registry)
        self._requests = prometheus.Counter("requests", "Inference requests.", ["code"], **own)
        self._seconds = prometheus.Histogram("request_seconds", "Latency.", buckets=_SECONDS, **own)
        sizes = [2**power for power in range(9)]
        rows = prometheus.Histogram("batch_rows", "Rows in a batch.", buckets=sizes, **own)
        self.failed_loads = prometheus.Counter("failed_loads", "Of new versions.", **own)
        prometheus.Gauge("queue", "Open requests.", **own).set_function(lambda: self._open)
        version = prometheus.Gauge("version", "The one that is served.", ["model"], **own)
        version.labels(model.version.name).set_function(lambda: self.model.version.number)
        self.batcher = Batcher(rows.observe)

    async def __call__(
        self, scope: Json, receive: Receive, send: Callable[[Json], Awaitable[None]]
    ) -> None:
        began = time.perf_counter()
        try:
            response = await self._answer(
                scope["method"], scope["path"], dict(scope["headers"]), receive
            )
        except Refusal as refusal:
            response = refusal.response
        except BadInput as error:
            response = _json({"error": str(error)}, 400)
        except ModelFailed as failure:
            response = self._blame(failure.__cause__ or failure)
        headers = [
            (b"content-type", response.kind),
            (b"content-length", b"%d" % len(response.body)),
        ]
        start = {"status": response.status, "headers": [*headers, *response.headers]}
        await send({"type": "http.response.start", **start})
        await send({"type": "http.response.body", "body": response.body})
        if scope["method"] == "POST":
            self._requests.labels(response.status).inc()
            self._seconds.observe(time.perf_counter() - began)

    async def _answer(self, method: str, path: str, headers: Headers, receive: Receive) -> Response:
        if path in ("/v2/health/live", "/v2/health/ready"):  # for probes, which have no token
            health = {"live": self.is_alive, "ready": self.is_alive and self.is_ready}
            return _json(health, 200 if health[path.rpartition("/")[2]] else 503)
        self._admit(headers)
        model, route = self.model, _ROUTE.fullmatch(path)
        is_inference = route is not None and route["verb"] in ("/infer", ":predict")
        if method not in (("POST",) if is_inference else ("GET", "HEAD")):
            if route:
                allowed = "POST" if is_inference else "GET"
                raise Refusal(405, f"send {allowed} to this path.", (b"allow", allowed.encode()))
        elif route is None and (response := self._about_server(path.rstrip("/"))):
            return response
        name, number = model.version.name, str(model.version.number)
        if route is None or (route["api"], route["verb"]) in (("v1", "/infer"), ("v2", ":predict")):
            raise Refusal(
                404, f"no such path. POST to /v2/models/{name}/infer or /v1/models/{name}:predict."
            )
        if route["name"] != name or route["version"] not in (None, number):
            raise Refusal(404, f"this server has only the model {name}, at version {number}.")
        if is_inference:
            return await self._infer(model, route["api"] == "v1", headers, receive)
        if route["verb"] or route["api"] == "v1":
            return _json({"name": name, "ready": self.is_ready}, 200 if self.is_ready else 503)
        signature = model.signature
        return _json(
            {
                "name": name,
                "versions": [number],
                "platform": signature.platform,
                "inputs": [*map(_metadata, signature.inputs)],
                "outputs": [*map(_metadata, signature.outputs)],
            }
        )

    def _admit(self, headers: Headers) -> None:
        if self._token:
            if not hmac.compare_digest(headers.get(b"authorization", b""), self._token):
                text = "send the server's token, in the header `Authorization: Bearer TOKEN`."
                raise Refusal(401, text, (b"www-authenticate", b"Bearer"))
        # A web page could otherwise reach loopback through a name of its own.
        elif self._options.needs_token and not is_own_host(
            headers.get(b"host", b"").decode("latin-1")
        ):
            raise Refusal(
                403,
                "call it as 127.0.0.1 or localhost. Behind a proxy, give a token or --no-token.",
            )

    def _about_server(self, path: str) -> Response | None:
        if path == "/metrics":
            text = prometheus.generate_latest(self._registry)
            return Response(200, text, b"text/plain; version=0.0.4; charset=utf-8")
        if path in ("/v1/models", "/v2/models"):
            return _json({"models": [self.model.version.name]})
        if path == "":  # where KServe's V1 looks for life
            return _json({"status": "alive"})
        about = {"name": "paceline", "version": __version__, "extensions": ["binary_tensor_data"]}
        return _json(about) if path == "/v2" else None

    async def _infer(
        self, model: Model, is_v1: bool, headers: Headers, receive: Receive
    ) -> Response:
        parts: list[bytes] = []
        self._open += 1
        try:
            self._check_room(int(headers.get(b"content-length", 0)))
            body = await self._read(headers, receive, parts)
            try:
                if is_v1:
                    request = protocol.parse_v1(body, model.signature)
                else:
                    request = protocol.parse_v2(body, headers.get(_JSON_LENGTH))
            except RecursionError:
                raise BadInput("the data is nested too deeply.") from None
            model.signature.check(request.inputs)
            outputs = await self.batcher.submit(model, request.inputs)
        finally:
            self._open -= 1
            self._bytes -= sum(map(len, parts))
        if is_v1:
            return Response(200, protocol.format_v1(outputs))
        text, binary = protocol.format_v2(
            request, outputs, model.version.name, model.version.number
        )
        if not binary:
            return Response(200, text)
        length = _JSON_LENGTH, b"%d" % len(text)
        return Response(200, text + binary, b"application/octet-stream", (length,))

    async def _read(self, headers: Headers, receive: Receive, parts: list[bytes]) -> bytes:
        """Return the body. `parts` collects what counts against the memory of all requests."""
        size, loop, task = 0, asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        timer = loop.call_later(_BODY_SECONDS, task.cancel)
        try:
            while True:
                message = await receive()
                parts.append(part := message.get("body", b""))
                self._bytes += len(part)
                self._check_room(size := size + len(part))
                if not message.get("more_body"):
                    break
        except asyncio.CancelledError:
            text = f"the body has not arrived within {_BODY_SECONDS} seconds."
            raise Refusal(408, text, (b"connection", b"close")) from None
        finally:
            timer.cancel()
        body = b"".join(parts)
        if headers.get(b"content-encoding") in (b"gzip", b"deflate"):
            try:
                body = zlib.decompressobj(wbits=47).decompress(body, self._most_bytes + 1)
            except zlib.error as error:
                raise BadInput(f"the body is not compressed as its header says: {error}.") from None
            parts.append(body)
            self._bytes += len(body)
            self._check_room(len(body))
        return body

    def _check_room(self, size: int) -> None:
        if size > self._most_bytes:
            limit = self._options.max_body
            raise Refusal(
                413, f"the body is over {limit} MiB. Send fewer rows, or raise --max-body."
            )
        if (
            self._open > self._options.max_queue
            or self._bytes > _BODIES_IN_MEMORY * self._most_bytes
        ):
            raise Refusal(503, "the queue is full. Try again.", (b"retry-after", b"1"))

    def _blame(self, error: BaseException) -> Response:
        text = " ".join(str(error).split())[:600]
        if text.startswith("CUDA error") and "out of memory" not in text:
            self.is_alive = False  # every later call would fail too
        is_short = isinstance(error, torch.OutOfMemoryError) or "allocate memory" in text
        if isinstance(error, _OF_THE_INPUT) and self.is_alive and not is_short:
            return _json({"error": f"the model cannot take these inputs: {text}"}, 400)
        traceback.print_exception(error)
        return _json({"error": f"the model has failed: {type(error).__name__}: {text}"}, 500)


def _metadata(spec: TensorSpec) -> Json:
    return {"name": spec.name, "datatype": spec.datatype, "shape": spec.shape}


def _json(data: Json, status: int = 200) -> Response:
    return Response(status, json.dumps(data).encode())
