"""Make a folder hold a whole copy of a source. Until it does, it shows none of the new files."""

import contextlib
import dataclasses
import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from paceline.artifacts.sources import Entry, FileSource, PathSource, is_inside
from paceline.artifacts.transfer import Fetch, is_valid_copy
from paceline.common.console import byte_size, counted, tell
from paceline.errors import InvalidValue, UsageError
from paceline.store.catalog import INCOMPLETE, RECEIPT
from paceline.store.folder import DamagedFile, Folder, Format, JsonFile


@dataclass(frozen=True)
class Receipt:
    source: str
    family: str
    digest: str
    """Empty while files are being moved in."""
    files: dict[str, list[int | str]] = field(default_factory=dict)
    """By path: the size and mtime that the pull left, and the source's tag."""


class Destination:
    """A folder that gets a copy: its receipt, its locks, and the moves that publish the copy."""

    def __init__(self, path: Path) -> None:
        self.path, self.work = path, path / INCOMPLETE
        self._receipt = JsonFile(Folder.at(path), RECEIPT, Format("paceline.receipt"), Receipt)

    def receipt(self) -> Receipt | None:
        with contextlib.suppress(DamagedFile):
            receipt = self._receipt.read()
            return receipt if receipt and all(map(is_inside, receipt.files)) else None
        return None

    def holds(self, digest: str) -> bool:
        """Return True if a whole copy of that version is here, untouched."""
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
        """Admit one writer on a file system at a time. The others then find its work done."""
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
        """Take a shared lock. While the file is open, nobody replaces the copy."""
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
        """Move the staged files into place. A folder that is new here is moved whole."""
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


@dataclass(frozen=True)
class Pulled:
    source: str
    path: str
    digest: str
    files: int
    size: int
    fetched: int
    """How many files were not there yet, or were damaged."""

    def __str__(self) -> str:
        whole = f"{counted(self.files, 'file')}, {byte_size(self.size)}"
        if self.fetched == 0:
            return f"{self.path} already holds {self.source} ({whole})"
        part = "" if self.fetched == self.files else f"; {self.fetched} fetched"
        return f"{self.path} holds {self.source} ({whole}{part})"


def pull(source: FileSource, folder: str | os.PathLike[str]) -> Pulled:
    """Copy the source into the folder, updating an earlier pull's files. Other files stay."""
    if not os.fspath(folder):
        raise InvalidValue("the destination is empty. Give a folder.")
    if re.match(r"[a-z0-9]{2,}:/", os.fspath(folder)):
        raise InvalidValue(
            "the destination is a URL. Give a folder. To put files in a bucket, use `paceline data "
            "push NAME SOURCE --store URL`."
        )
    target, fetched = Destination(Path(folder).expanduser().absolute()), 0
    if isinstance(source, PathSource) and target.path.resolve().is_relative_to(
        Path(source.label).resolve()
    ):
        raise InvalidValue(f"{folder} lies in {source.label}, the source. Give another folder.")
    try:
        if not target.holds(source.digest):
            with target.locked():
                fetched = _fill(target, source)
    except OSError as error:
        if isinstance(error, ConnectionError) or "://" in str(error.filename):
            raise
        raise UsageError(
            f"{source.label} cannot be copied to {folder}: {error.strerror}"
            f"{f' ({error.filename})' if error.filename else ''}. Fix that, and try again."
        ) from None
    size = sum(each.size or int(target.stamp(each.path)[0]) for each in source.entries)
    return Pulled(source.label, str(folder), source.digest, len(source.entries), size, fetched)


@contextlib.contextmanager
def local_copy(source: FileSource) -> Iterator[PathSource]:
    """Yield the source if it is on this machine, or else a temporary copy of it."""
    if isinstance(source, PathSource):
        yield source
        return
    with tempfile.TemporaryDirectory(prefix="paceline-") as between:
        pull(source, between)
        yield PathSource(Folder.at(between))


def remove_unless_in_use(copy: Folder) -> None:
    if copy.is_local and (receipt := (target := Destination(Path(copy.path))).receipt()):
        with contextlib.suppress(InvalidValue):
            target.check_not_in_use(receipt.family)
            copy.remove()


def _fill(target: Destination, source: FileSource) -> int:
    before = target.receipt() or Receipt(source.label, source.family, "")
    if before.family != source.family and before.digest != source.digest:
        raise InvalidValue(
            f"{target.path} holds a copy of {before.source}. Give another folder, or remove that."
        )
    if before.digest not in ("", source.digest):
        target.check_not_in_use(before.family)
    paths = {entry.path for entry in source.entries}
    target.check_no_link_leads_out({*paths, *before.files})
    missing = [entry for entry in source.entries if not _is_there(target, source, entry, before)]
    fetch = Fetch(source, work := target.work / source.digest[:16])
    target.drop_work(but=work)
    if not work.exists():
        _check_room(target, source, missing)
    if missing:
        fetch.run(missing)
        # From here on these paths are ours, whatever a kill leaves of them.
        owned = {**before.files, **{entry.path: [] for entry in missing}}
        target.write_receipt(dataclasses.replace(before, digest="", files=owned))
    dropped = [p for p, noted in before.files.items() if p not in paths and target.stamp(p)]
    edited = {p for p in dropped if before.files[p][:2] not in ([], target.stamp(p))}
    for path in set(dropped) - edited:
        target.remove(path)
    if dropped:
        spared = f", and kept {len(edited)} that you have changed" if edited else ""
        tell(
            f"removed {counted(len(dropped) - len(edited), 'file')} that the source lacks{spared}."
        )
    if missing:
        target.move_in(fetch.files)
    files = {entry.path: [*target.stamp(entry.path), entry.tag] for entry in source.entries}
    if (receipt := Receipt(source.label, source.family, source.digest, files)) != before:
        target.write_receipt(receipt)
    target.drop_work()
    return len(missing)


def _is_there(target: Destination, source: FileSource, entry: Entry, before: Receipt) -> bool:
    if not (stamp := target.stamp(entry.path)):
        return False
    if (noted := before.files.get(entry.path)) is not None:
        return noted == [*stamp, entry.tag]
    copy = target.path / entry.path
    if copy.is_dir() and any(path.startswith(f"{entry.path}/") for path in before.files):
        return False
    if source.has_checksum(entry) and copy.is_file() and is_valid_copy(source, entry, copy):
        return True
    raise InvalidValue(
        f"{copy} exists, and is not known to be a copy of the file in {source.label}. Move it "
        "away, or give another folder."
    )


def _check_room(target: Destination, source: FileSource, missing: list[Entry]) -> None:
    needed, free = sum(entry.size or 0 for entry in missing), shutil.disk_usage(target.path).free
    if 0 < free < needed:  # some network file systems always say 0
        raise UsageError(
            f"{source.label} needs {byte_size(needed)}, and {target.path} has {byte_size(free)} "
            "free. Make room, or give another folder."
        )
