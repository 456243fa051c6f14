"""Read a file where it is, without a copy."""

import io
import os
import time
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from paceline.artifacts.source import BLOCK_BYTES, Entry, Source
from paceline.common.retry import delay_before_retry
from paceline.errors import InvalidValue

_TRIES = 4


@dataclass(frozen=True)
class DataFile:
    name: str
    """Its path in the dataset."""
    size: int | None
    _source: Source = field(repr=False)
    _entry: Entry = field(repr=False)

    def open(self) -> BinaryIO:
        """Seekable. Each process makes its own connections, so loader workers may fork."""
        if self.size is None:
            raise InvalidValue(f"{self._source.label} does not tell its size. Pull it instead.")
        return io.BufferedReader(_Ranges(self._source, self._entry), BLOCK_BYTES // 16)


def files_of(source: Source) -> list[DataFile]:
    return [DataFile(entry.path, entry.size, source, entry) for entry in source.entries]


class _Ranges(io.RawIOBase):
    def __init__(self, source: Source, entry: Entry) -> None:
        self._source, self._entry, self._size, self._at = source, entry, entry.size or 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._at, os.SEEK_END: self._size}[whence]
        return self._at

    def readall(self) -> bytes:
        return self._take(self._size)

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, count: int, tries: int = 0) -> bytes:
        if (end := min(self._at + count, self._size)) <= self._at:
            return b""
        try:
            data = b"".join(self._source.read(self._entry, self._at, end))
        except ConnectionError:
            if tries + 1 == _TRIES:
                raise
            time.sleep(delay_before_retry(tries))
            return self._take(count, tries + 1)
        self._at += len(data)
        return data
