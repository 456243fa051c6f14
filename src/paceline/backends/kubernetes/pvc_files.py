"""The fsspec file system of a `claim://` store: requests to `pvc_server` in a pod."""

import io
import json
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from fsspec import AbstractFileSystem

from paceline.errors import Unreachable
from paceline.kube.streams import STDIN, STDOUT, Channel

_CHUNK_BYTES = 8 * 2**20
_TRIES = 4


class ClaimFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """A path starts with the PVC's name. A broken connection is reopened silently."""

    protocol = "claim"
    cachable = False

    def __init__(self, connect: Callable[[], Channel]) -> None:
        super().__init__()
        self._connect = connect
        self._channel: Channel | None = None
        self._lock = threading.Lock()

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return _entry(path, *self._ask("info", path)[0][1:])

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        entries = [_entry(f"{path}/{name}", *facts) for name, *facts in self._ask("ls", path)[0]]
        return entries if detail else [entry["name"] for entry in entries]

    def find(self, path: str, detail: bool = False, **_: Any) -> Any:
        entries = [_entry(f"{path}/{name}", *facts) for name, *facts in self._ask("find", path)[0]]
        by_name = {entry["name"]: entry for entry in entries}
        return by_name if detail else list(by_name)

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        content = io.BytesIO()
        self._fetch(path, content, start or 0, end)
        return content.getvalue()

    def get_file(self, rpath: str, lpath: str, **_: Any) -> None:
        with Path(lpath).open("wb") as file:
            self._fetch(rpath, file, 0, None)

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite", **_: Any) -> None:
        self._store(path, io.BytesIO(value), mode)

    def put_file(self, lpath: str, rpath: str, **_: Any) -> None:
        with Path(lpath).open("rb") as file:
            self._store(rpath, file, "overwrite")

    def rm_file(self, path: str) -> None:
        self._ask("unlink", path)

    def rm(self, path: str, **_: Any) -> None:
        self._ask("rmtree", path)

    def disconnect(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close()

    def _fetch(self, path: str, target: IO[bytes], start: int, end: int | None) -> None:
        while True:
            wanted = _CHUNK_BYTES if end is None else max(min(_CHUNK_BYTES, end - start), 0)
            start += (count := target.write(self._ask("read", path, b"", start, wanted)[1]))
            if count < _CHUNK_BYTES:
                return

    def _store(self, path: str, source: IO[bytes], mode: str) -> None:
        draft, offset = uuid.uuid4().hex, 0
        while len(chunk := source.read(_CHUNK_BYTES)) == _CHUNK_BYTES:
            self._ask("write", path, chunk, draft, offset, None)
            offset += _CHUNK_BYTES
        self._ask("write", path, chunk, draft, offset, mode)

    def _ask(self, verb: str, path: str, data: bytes = b"", *options: Any) -> tuple[Any, bytes]:
        header = json.dumps([verb, path.partition("/")[2], len(data), *options]).encode()
        with self._lock:
            error, value, data = self._exchange(header + b"\n" + data)
        if error:
            raise OSError(*error, self.unstrip_protocol(path))
        return value, data

    def _exchange(self, request: bytes) -> tuple[Any, Any, bytes]:
        for _ in range(_TRIES):
            try:
                self._channel = self._channel or self._connect()
                self._channel.send(STDIN, request)
                return _read_reply(self._channel)
            except ConnectionError as error:
                self.disconnect()
                trouble = error
            except BaseException:  # after Ctrl-C, half an answer would be taken for the next
                self.disconnect()
                raise
        raise Unreachable(
            f"the pod that holds the store's claim does not answer ({trouble}). Try again, or "
            "look at that pod with kubectl."
        )


def _read_reply(channel: Channel) -> tuple[Any, Any, bytes]:
    received, complaints, header = bytearray(), b"", None
    while header is None or len(received) < header[2]:
        if (frame := channel.receive()) is None:
            last_words = complaints.decode(errors="replace").strip().rpartition("\n")[2]
            raise ConnectionError(channel.failure or last_words or "it has ended")
        if frame[0] != STDOUT:
            complaints += frame[1]
            continue
        received += frame[1]
        if header is None and b"\n" in frame[1]:
            line, _, received = received.partition(b"\n")
            header = json.loads(line)
    return header[0], header[1], bytes(received)


def _entry(path: str, size: int, is_folder: bool, changed: float) -> dict[str, Any]:
    kind = "directory" if is_folder else "file"
    return {"name": path, "size": size, "type": kind, "mtime": changed}
