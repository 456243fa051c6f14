"""Serve a model on uvicorn until a signal, and follow its alias."""

import contextlib
import gc
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import uvicorn

from paceline.common.addresses import is_loopback
from paceline.common.console import tell
from paceline.common.redaction import mask
from paceline.errors import InvalidValue, PacelineError, UsageError, store_errors
from paceline.serving.app import App
from paceline.serving.model import Model, chosen_device
from paceline.serving.options import TOKEN_VARIABLE, ServerOptions
from paceline.store.catalog import Catalog, Version
from paceline.store.runs import Store

_POLL_SECONDS = 0.25
_RETRY_SECONDS = 60.0
_IDLE_SECONDS = 620  # longer than a load balancer's, so that it is the one to close
_SECONDS_TO_FINISH = 20


class _Server(uvicorn.Server):
    def __init__(self, app: App, options: ServerOptions) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_lame_duck=options.drain,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        super().__init__(config)
        self._app = app

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's own, this lets the program end with status 0."""
        self._app.is_ready, self.force_exit, self.should_exit = False, self.should_exit, True

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or not self._app.is_alive


def serve_as_told(path: str) -> None:
    """Serve in a pod, whose status then says why that has failed."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # a first process ignores it otherwise
    told = json.loads(Path(path).read_text())
    handler = {name: text.encode("latin-1") for name, text in told["handler"].items()}
    try:
        with store_errors():
            serve(
                Store(told["store"]).models,
                told["reference"],
                ServerOptions(**told["options"]),
                handler,
            )
    except PacelineError as error:
        with contextlib.suppress(OSError):
            Path("/dev/termination-log").write_text(mask(str(error)))
        sys.exit(f"error: {mask(str(error))}")


def serve(
    catalog: Catalog, reference: str, options: ServerOptions, handler: dict[str, bytes]
) -> None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip() if options.needs_token else None
    if options.needs_token and not token and not is_loopback(options.host):
        raise InvalidValue(
            f"other machines could call {options.host}. Set {TOKEN_VARIABLE} to a secret that "
            "callers must send, or add --no-token."
        )
    version, device = catalog.find(reference), chosen_device(options.device)

    def load(version: Version) -> Model:
        model = Model(catalog, version, device, handler, options.max_batch)
        tell(*(f"{version}: {note}" for note in model.signature.notes))
        return model

    gc.freeze()  # torch's own objects would make each collection a pause
    with _bound(options.host, options.port) as listener:
        app = App(load(version), options, token)
        has_ended = threading.Event()
        follower = _Follower(app, catalog, reference, load)
        threading.Thread(target=follower.follow, args=(has_ended,), daemon=True).start()
        listener.listen(2048)
        host, port = listener.getsockname()[:2]
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        print(f"serving {version} on {device} at {address}/v2/models/{version.name}", flush=True)
        try:
            _Server(app, options).run([listener])
        finally:
            has_ended.set()
            app.batcher.close()
    if not app.is_alive:
        raise PacelineError("the GPU has failed, and cannot recover. Start the server again.")


def _bound(host: str, port: int) -> socket.socket:
    """Take the port before the model is loaded, which may take long."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidValue(
            f"{host}, port {port}: {reason}. Give another --port or --host."
        ) from None
    return listener


class _Follower:
    """Loads, warms and checks the version that the alias moves to, and only then switches."""

    def __init__(
        self, app: App, catalog: Catalog, reference: str, load: Callable[[Version], Model]
    ) -> None:
        self._app, self._catalog, self._reference, self._load = app, catalog, reference, load
        self._next_try: dict[int, float] = {}
        self._said, self._has_garbage = "", False

    def follow(self, has_ended: threading.Event) -> None:
        while not has_ended.wait(_POLL_SECONDS * self._catalog.folder.poll_factor):
            if self._has_garbage:  # the old model, which may hold much of a GPU
                self._has_garbage = False
                gc.collect()
            try:
                with store_errors():
                    self._look()
            except Exception as error:  # whatever is wrong with the store, the model still answers
                if str(error) != self._said:
                    tell(f"still serving {self._app.model.version}: {error}")
                self._said = str(error)

    def _look(self) -> None:
        number, old = self._catalog.number_of(self._reference), self._app.model
        if number == old.version.number:
            self._next_try, self._said = {}, ""
            return
        if time.monotonic() < self._next_try.get(number or 0, 0):
            return
        version = self._catalog.find(self._reference)
        if version.number == old.version.number:  # as when the latest has been removed
            self._next_try = {number or 0: time.monotonic() + _RETRY_SECONDS}
            return
        try:
            new = self._load(version)
            if refusal := new.signature.refusal_of(old.signature):
                raise InvalidValue(
                    f"{version} would fail the present callers, since {refusal}. To serve it "
                    "anyway, start the server again."
                )
        except UsageError:
            self._next_try = {number or 0: time.monotonic() + _RETRY_SECONDS}
            self._app.failed_loads.inc()
            raise
        self._app.model, self._said = new, ""
        tell(f"now serving {version}, in place of {old.version}.")
        self._has_garbage = True
