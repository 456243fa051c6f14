"""Fetch files into a working folder, piece by piece, going on from what an earlier try left."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from paceline.artifacts.progress import Progress
from paceline.artifacts.source import Entry, Source
from paceline.artifacts.workers import for_each
from paceline.common.retry import delay_before_retry
from paceline.errors import FormatError

PIECE_BYTES = 8 * 2**20
_FRUITLESS_TRIES = 4


@dataclass(frozen=True, slots=True)
class _Piece:
    entry: Entry
    start: int
    end: int | None


class Fetch:
    def __init__(self, source: Source, folder: Path) -> None:
        """Nothing but this very version of the source may ever have been fetched into `folder`."""
        self._source, self.files, self._journal = source, folder / "files", folder / "journal"
        self._left: dict[str, int] = {}
        self._wrong: list[Entry] = []
        self._lock = threading.Lock()

    def run(self, entries: Sequence[Entry]) -> None:
        """When it returns, each file is whole and has passed its check."""
        for folder in {(self.files / entry.path).parent for entry in entries}:
            folder.mkdir(parents=True, exist_ok=True)
        self._round(entries, self._read_journal())
        if wrong := self._wrong:  # damaged on the way, or by a power cut since the last try
            self._wrong = []
            self._round(wrong, set())
        if self._wrong:
            raise FormatError(
                f"{self._wrong[0].path} of {self._source.label} does not match its size or "
                "checksum, twice. It is damaged at the source. Push or upload it again."
            )

    def _round(self, entries: Sequence[Entry], done: set[tuple[str, int]]) -> None:
        total = sum(entry.size or 0 for entry in entries)
        with (
            Progress(f"fetching {self._source.label}", total) as progress,
            self._journal.open("ab", buffering=0) as journal,
        ):

            def fetch(piece: _Piece) -> None:
                if (piece.entry.path, piece.start) in done:
                    progress.add((piece.end or 0) - piece.start)
                else:
                    self._fetch(piece, progress)
                    journal.write(f"\n{json.dumps([piece.entry.path, piece.start])}".encode())
                self._check_if_last(piece.entry)

            for_each(self._pieces(entries), fetch)

    def _pieces(self, entries: Sequence[Entry]) -> Iterator[_Piece]:
        for entry in entries:
            size = entry.size or 0
            step = PIECE_BYTES if self._source.has_ranges else size + 1
            starts = range(0, max(size, 1), step)
            self._left[entry.path] = len(starts)
            for start in starts:
                yield _Piece(entry, start, entry.size and min(start + step, size))

    def _fetch(self, piece: _Piece, progress: Progress) -> None:
        file = os.open(self.files / piece.entry.path, os.O_WRONLY | os.O_CREAT, 0o666)
        at, furthest, fruitless = piece.start, piece.start, 0
        try:
            while at != piece.end:
                try:
                    for block in self._source.read(piece.entry, at, piece.end):
                        at += _write_at(file, block, at)
                        progress.add(len(block))
                    break
                except ConnectionError:
                    fruitless, furthest = 0 if at > furthest else fruitless + 1, max(at, furthest)
                    if fruitless == _FRUITLESS_TRIES:
                        raise
                    time.sleep(delay_before_retry(fruitless))
                    at = at if self._source.has_ranges else 0
            if piece.end == piece.entry.size:
                os.ftruncate(file, at)
        finally:
            os.close(file)

    def _check_if_last(self, entry: Entry) -> None:
        with self._lock:
            self._left[entry.path] -= 1
            if self._left[entry.path]:
                return
            del self._left[entry.path]
        if not is_right_copy(self._source, entry, self.files / entry.path):
            self._wrong.append(entry)

    def _read_journal(self) -> set[tuple[str, int]]:
        done = set()
        for line in self._journal.read_bytes().splitlines() if self._journal.exists() else ():
            with contextlib.suppress(ValueError, TypeError):  # torn by a kill
                path, start = json.loads(line)
                done.add((path, start))
        return done


def is_right_copy(source: Source, entry: Entry, copy: Path) -> bool:
    try:
        size = copy.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return False
    return entry.size in (None, size) and source.is_right(entry, copy)


def _write_at(file: int, block: bytes, offset: int) -> int:
    rest = memoryview(block)
    while rest:
        rest = rest[os.pwrite(file, rest, offset + len(block) - len(rest)) :]
    return len(block)
