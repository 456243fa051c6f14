"""A folder that gets a copy: its receipt, its locks, and the moves that make the copy appear."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from paceline.artifacts.source import is_inside
from paceline.common.console import tell
from paceline.errors import InvalidValue
from paceline.store.folder import DamagedFile, Folder, Format, JsonFile
from paceline.store.used_data import INCOMPLETE, RECEIPT


@dataclass(frozen=True)
class Receipt:
    source: str
    family: str
    digest: str
    """Empty while files are being moved in."""
    files: dict[str, list[int | str]] = field(default_factory=dict)
    """By path: the size and the time of change as they were left, and the source's tag."""


class Destination:
    def __init__(self, path: Path) -> None:
        self.path, self.work = path, path / INCOMPLETE
        self._receipt = JsonFile(Folder.at(path), RECEIPT, Format("paceline.receipt"), Receipt)

    def receipt(self) -> Receipt | None:
        with contextlib.suppress(DamagedFile):
            receipt = self._receipt.read()
            return receipt if receipt and all(map(is_inside, receipt.files)) else None
        return None

    def holds(self, digest: str) -> bool:
        """Whether a whole copy of that version is here, untouched."""
        receipt = self.receipt()
        if receipt is None or receipt.digest != digest or self.work.exists():
            return False
        return all(self.stamp(path) == facts[:2] for path, facts in receipt.files.items())

    def stamp(self, path: str) -> list[int | str]:
        try:
            facts = os.lstat(f"{self.path}/{path}")
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [facts.st_size, facts.st_mtime_ns]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """One writer on a file system at a time. The others wait, and find its work done."""
        lock = self.work / "lock"
        while True:
            with contextlib.suppress(FileNotFoundError):  # the writer before us is clearing up
                self.work.mkdir(parents=True, exist_ok=True)
                self.check_no_link_leads_out([f"{INCOMPLETE}/lock"])
                file = lock.open("a")
                if not _try_lock(file, fcntl.LOCK_EX):
                    tell(f"waiting for another process, which is filling {self.path}.")
                    fcntl.flock(file, fcntl.LOCK_EX)
                if lock.exists() and os.path.samestat(lock.stat(), os.fstat(file.fileno())):
                    break
                file.close()
        with file:
            try:
                yield
            finally:
                if [each.name for each in self.work.iterdir()] == [lock.name]:
                    lock.unlink()
                    file.close()  # first, or NFS would keep the file under another name
                    with contextlib.suppress(OSError):  # the next writer has come
                        self.work.rmdir()

    def use(self) -> IO[bytes]:
        """While the file is open, nobody replaces the copy by another version."""
        file = (self.path / RECEIPT).open("rb")
        fcntl.flock(file, fcntl.LOCK_SH)
        return file

    def check_not_in_use(self, holding: str) -> None:
        with (self.path / RECEIPT).open("r+b") as file:
            if not _try_lock(file, fcntl.LOCK_EX):
                raise InvalidValue(
                    f"{self.path} holds another version of {holding}, which a running job reads. "
                    "Give another path, or wait for that job."
                )

    def check_no_link_leads_out(self, paths: Iterable[str]) -> None:
        for folder in {(self.path / path).parent for path in paths}:
            if not folder.resolve().is_relative_to(self.path.resolve()):
                raise InvalidValue(f"{folder} is a link that leads out of {self.path}. Remove it.")

    def drop_work(self, but: Path | None = None) -> None:
        for folder in self.work.iterdir():
            if folder.is_dir() and folder != but:
                shutil.rmtree(folder)

    def write_receipt(self, receipt: Receipt) -> None:
        self._receipt.write(receipt)

    def move_in(self, staged: Path, inner: str = "") -> None:
        """Whole folders at once, where they are new."""
        for each in (staged / inner).iterdir():
            target = self.path / inner / each.name
            if each.is_dir() and target.is_dir():
                self.move_in(staged, f"{inner}{each.name}/")
            else:
                each.replace(target)

    def remove(self, path: str) -> None:
        (self.path / path).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for folder in Path(path).parents[:-1]:
                (self.path / folder).rmdir()


def _try_lock(file: IO[str] | IO[bytes], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
