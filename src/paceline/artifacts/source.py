"""What every kind of source offers: a list of files, their bytes, and a way to check a copy."""

import abc
import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from paceline.errors import InvalidValue, NotFound
from paceline.store.catalog import digest_of
from paceline.store.used_data import INCOMPLETE, RECEIPT

MOST_FILES = 1_000_000
BLOCK_BYTES = 2**20


@dataclass(frozen=True, slots=True)
class Entry:
    path: str
    size: int | None
    """None where a server does not tell."""
    tag: str
    """Changes when the content does: a checksum if there is one."""


class Source(abc.ABC):
    label: str
    """For people and receipts, so without a password or a signature."""
    has_ranges = True

    @abc.abstractmethod
    def _list(self) -> Iterator[Entry]: ...

    @abc.abstractmethod
    def read(self, entry: Entry, start: int, end: int | None) -> Iterator[bytes]:
        """Raises ConnectionError where another try may help."""

    def has_checksum(self, entry: Entry) -> bool:
        return True

    @abc.abstractmethod
    def is_right(self, entry: Entry, copy: Path) -> bool:
        """Given that its size is right. True where there is no checksum."""

    @property
    def family(self) -> str:
        """What its versions have in common."""
        return self.label

    @functools.cached_property
    def entries(self) -> list[Entry]:
        found: dict[str, Entry] = {}
        for entry in self._list():
            if entry.path != RECEIPT:
                found[self._checked(entry.path)] = entry
            if len(found) > MOST_FILES:
                raise InvalidValue(
                    f"{self.label} has over {MOST_FILES:,} files, the limit. Pack them into "
                    "shards, or name one of its folders."
                )
        if not found:
            hint = (
                "Wildcards are not expanded" if "*" in self.label else "Name a place that has some"
            )
            raise NotFound(f"there are no files at {self.label}. {hint}.")
        folders = {path[:i] for path in found for i, sign in enumerate(path) if sign == "/"}
        if both := min(folders & found.keys(), default=None):
            raise InvalidValue(f"'{both}' in {self.label} is a file and a folder. Rename one.")
        return [found[path] for path in sorted(found)]

    @functools.cached_property
    def digest(self) -> str:
        return digest_of((entry.path, entry.tag) for entry in self.entries)

    @property
    def size(self) -> int:
        return sum(entry.size or 0 for entry in self.entries)

    def _checked(self, path: str) -> str:
        if not is_inside(path):
            raise InvalidValue(
                f"{self.label} holds {path!r}, which is no path inside a folder, so nothing is "
                "copied. Rename it there."
            )
        if INCOMPLETE in path.split("/"):
            raise InvalidValue(f"{self.label} holds an unfinished copy. Pull that again first.")
        return path


def is_inside(path: str) -> bool:
    """Whether it is the one plain spelling of a place below a folder."""
    plain = PurePosixPath(path)
    is_plain = str(plain) == path and bool(plain.parts) and "\0" not in path
    return is_plain and not plain.is_absolute() and ".." not in plain.parts


def hash_of(
    path: Path, algorithm: str, start: int = 0, length: int | None = None, prefix: bytes = b""
) -> str:
    digest = hashlib.new(algorithm, prefix, usedforsecurity=False)
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        left = float("inf") if length is None else length
        while left and (block := file.read(int(min(left, BLOCK_BYTES)))):
            digest.update(block)
            left -= len(block)
    return digest.hexdigest()
