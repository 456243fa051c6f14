"""Streams of JSON lines. Each stream has one writer, and is cut into numbered segments."""

import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from paceline.records import dump_json, load_json
from paceline.store.folder import Folder, Format, sync

# An object store cannot append, so there the open segment is sent whole each time.
_LOCAL_SEGMENT_BYTES = 16 * 2**20
_REMOTE_SEGMENT_BYTES = 256 * 2**10
_SUFFIX = ".jsonl"

Line = dict[str, Any]


def _encode(lines: Iterable[Line]) -> bytes:
    return b"".join(dump_json(line, separators=(",", ":")).encode() + b"\n" for line in lines)


class StreamWriter:
    """Each segment starts with `header`, so that it can be read alone."""

    def __init__(
        self, folder: Folder, stream: str, format: Format, header: Line, delay: float = 0.0
    ) -> None:
        """On an object store, lines may wait `delay` seconds for others to travel with."""
        self._folder, self._stream, self._delay = folder, stream, delay
        self._header = _encode([format.stamp(header)])
        self._limit = _LOCAL_SEGMENT_BYTES if folder.is_local else _REMOTE_SEGMENT_BYTES
        self._segments = 0
        self._size = self._limit
        self._content = b""
        self._is_sent, self._sent_at = True, 0.0

    def append(self, lines: Iterable[Line]) -> None:
        data = _encode(lines)
        if self._size >= self._limit:
            self.send(at_once=True)
            self.sync()
            self._segments += 1
            self._content = self._header
            if self._folder.is_local:
                self._folder.write(self._name, self._header, durable=False)
            self._size = 0
        if self._folder.is_local:
            size, self._size = self._size, self._limit  # after a failed write, start a new segment
            with Path(self._folder.path, self._name).open("ab") as file:
                file.write(data)
            self._size = size + len(data)
        else:
            self._content += data
            self._size, self._is_sent = self._size + len(data), False
            self.send()

    def send(self, *, at_once: bool = False) -> None:
        """What is waiting for an object store, if it is due."""
        if not self._is_sent and (at_once or time.monotonic() - self._sent_at >= self._delay):
            try:
                self._folder.write(self._name, self._content)
                self._is_sent = True
            finally:
                self._sent_at = time.monotonic()

    def sync(self) -> None:
        path = Path(self._folder.path, self._name)
        if self._folder.is_local and path.exists():
            sync(path)

    @property
    def _name(self) -> str:
        return f"{self._stream}.{self._segments:05d}{_SUFFIX}"


class StreamReader:
    """Reads every stream in a folder. Each call gives only what is new since the last."""

    def __init__(self, folder: Folder, format: Format, skip: Collection[str] = ()) -> None:
        self._folder, self._format, self._skip = folder, format, skip
        self._offsets: dict[str, int] = {}
        self._headers: dict[str, Line] = {}

    def read(self) -> Iterator[tuple[Line, Iterator[Line]]]:
        """The header and the new lines of each segment that has grown, in name order."""
        news = {  # all of it first, so that a broken connection skips nothing
            name: self._folder.read(name, self._offsets.get(name, 0)) or b""
            for name, size in self._folder.sizes().items()
            if name.endswith(_SUFFIX)
            and name not in self._skip
            and size > self._offsets.get(name, 0)
        }
        for name, data in news.items():
            whole = data[: data.rfind(b"\n") + 1]  # the rest is a line still being written
            self._offsets[name] = self._offsets.get(name, 0) + len(whole)
            lines = whole.splitlines()
            if lines and name not in self._headers:
                self._headers[name] = self._format.parse(lines.pop(0), f"{self._folder}/{name}")
            if name in self._headers:
                yield self._headers[name], _parse(lines)


def _parse(lines: list[bytes]) -> Iterator[Line]:
    for line in lines:
        try:
            yield load_json(line)
        except ValueError:
            continue  # torn by a power cut
