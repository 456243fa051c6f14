"""A folder on any fsspec file system, with the few operations that the store relies on."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from paceline.common.records import dump_json, from_json, load_json, to_json
from paceline.errors import FormatError

T = TypeVar("T")
_HASH_BLOCK_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Format:
    """The name and version that a stored document carries."""

    name: str
    version: int = 1

    def stamp(self, data: dict[str, Any]) -> dict[str, Any]:
        return {"format": self.name, "version": self.version, **data}

    def parse(self, text: bytes, where: str) -> dict[str, Any]:
        try:
            data = load_json(text)
        except ValueError:
            data = None
        if not isinstance(data, dict) or data.pop("format", None) != self.name:
            raise DamagedFile(f"{where} is damaged: it is not a {self.name} file.")
        version = data.pop("version", None)
        if not isinstance(version, int) or version > self.version:
            raise FormatError(
                f"{where} has version {version} of {self.name}, and this release reads up to "
                f"version {self.version}. Upgrade paceline."
            )
        return data


class DamagedFile(FormatError):
    """A stored file cannot be parsed."""


class Folder:
    def __init__(self, fs: Any, path: str) -> None:
        self.fs = fs
        self.path = path.rstrip("/")
        self.is_local = isinstance(fs, LocalFileSystem)

    @classmethod
    def at(cls, url: str | os.PathLike[str]) -> "Folder":
        if str(url).startswith("s3://"):
            from paceline.store.s3 import S3FileSystem

            return cls(S3FileSystem(), str(url).removeprefix("s3://"))
        if "://" in str(url):
            return cls(*fsspec.core.url_to_fs(str(url)))
        return cls(LocalFileSystem(), str(Path(url).expanduser().absolute()))

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.fs, f"{self.path}/{name}")

    def __str__(self) -> str:
        return self.path if self.is_local else str(self.fs.unstrip_protocol(self.path))

    @property
    def poll_factor(self) -> int:
        """Poll this many times less often: an object store is slow, and charges by the request."""
        return 1 if self.is_local else 10

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def names(self) -> list[str]:
        """Return the sorted names in this folder, without files that are still being written."""
        try:
            paths = self.fs.ls(self.path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        names = (path.rstrip("/").rpartition("/")[2] for path in paths)
        return sorted(name for name in names if not name.startswith("."))

    def sizes(self) -> dict[str, int]:
        """Return the sizes of the files among `names`, in one request to a remote store."""
        if self.is_local:
            return {name: self.size(name) or 0 for name in self.names()}
        try:
            entries = self.fs.ls(self.path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        sizes = {e["name"].rpartition("/")[2]: e["size"] for e in entries if e["type"] == "file"}
        return {name: size for name, size in sorted(sizes.items()) if not name.startswith(".")}

    def tree(self) -> dict[str, int]:
        """Return the size of every file below this folder, by its relative path."""
        entries = self.fs.find(self.path, detail=True)
        files = {path: entry for path, entry in entries.items() if entry["type"] == "file"}
        return {path[len(self.path) + 1 :]: entry["size"] for path, entry in files.items()}

    def size(self, name: str) -> int | None:
        try:
            path = f"{self.path}/{name}"
            return os.stat(path).st_size if self.is_local else int(self.fs.size(path))  # noqa: PTH116
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read(self, name: str, start: int = 0) -> bytes | None:
        try:
            if not self.is_local:
                return bytes(self.fs.cat_file(f"{self.path}/{name}", start=start or None))
            # Lists and polls read many small files, and fsspec or pathlib would double the time.
            with open(f"{self.path}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
                file.seek(start)
                return file.readall()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_range(self, name: str, start: int, end: int) -> bytes:
        return bytes(self.fs.cat_file(f"{self.path}/{name}", start=start, end=end))

    def write(self, name: str, data: bytes, *, durable: bool = True) -> None:
        """Replace the file atomically: readers see the old content or the new, never a part."""
        if self.is_local:
            self._publish_locally(name, data, exclusive=False, durable=durable)
        else:
            self.fs.pipe_file(f"{self.path}/{name}", data)

    def create(self, name: str, data: bytes) -> bool:
        """Write only if the file is absent. Of several racing callers, exactly one gets True."""
        try:
            if self.is_local:
                self._publish_locally(name, data, exclusive=True, durable=True)
            else:
                self.fs.pipe_file(f"{self.path}/{name}", data, mode="create")
        except FileExistsError:
            return False
        return True

    def copy_file(self, name: str, target: "Folder", *, durable: bool = False) -> None:
        """Copy one file to the same name in `target`, where it appears whole or not at all."""
        # Not fs.get or fs.put, which would read brackets and stars in file names as patterns.
        old, new = f"{self.path}/{name}", f"{target.path}/{name}"
        if target.is_local:
            Path(new).parent.mkdir(parents=True, exist_ok=True)
            draft = Path(new).with_name(f".{uuid.uuid4().hex}")
            try:
                self.fs.get_file(old, str(draft))
                if durable:
                    sync(draft)
                draft.replace(new)
            finally:
                draft.unlink(missing_ok=True)
        elif self.is_local:
            target.fs.put_file(old, new)
        else:
            with tempfile.NamedTemporaryFile(prefix="paceline-") as between:
                self.fs.get_file(old, between.name)
                target.fs.put_file(between.name, new)

    def sha256(self, name: str) -> str:
        digest = hashlib.sha256()
        with self.fs.open(f"{self.path}/{name}", "rb") as content:
            while block := content.read(_HASH_BLOCK_BYTES):
                digest.update(block)
        return digest.hexdigest()

    def claim_number(self) -> int:
        """Take the next number of this folder, counting from 1."""
        number = max((int(name) for name in self.names() if name.isdigit()), default=0) + 1
        while not self.create(f"{number:06d}", b""):
            number += 1
        return number

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(f"{self.path}/{name}")

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self.is_local:
                shutil.rmtree(self.path)
            else:
                self.fs.rm(self.path, recursive=True)

    def _publish_locally(self, name: str, data: bytes, *, exclusive: bool, durable: bool) -> None:
        target = Path(self.path, name)
        mode = _mode_of_made_folder(target.parent)
        draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
        try:
            draft.touch(mode & 0o666)
            draft.write_bytes(data)
            if durable:
                sync(draft)
            if exclusive:
                os.link(draft, target)
            else:
                draft.replace(target)
            if durable:
                sync(target.parent)
        finally:
            draft.unlink(missing_ok=True)


def _mode_of_made_folder(folder: Path) -> int:
    """Make the folder, and return the mode for its entries: private if the folder is."""
    try:
        return 0o777 if folder.stat().st_mode & 0o077 else 0o700
    except FileNotFoundError:
        folder.mkdir(mode := _mode_of_made_folder(folder.parent), exist_ok=True)
        return mode


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class JsonFile(Generic[T]):
    """One versioned JSON file that holds a dataclass, or a dict."""

    folder: Folder
    name: str
    format: Format
    kind: type[T]

    def read(self) -> T | None:
        text = self.folder.read(self.name)
        if text is None:
            return None
        where = f"{self.folder}/{self.name}"
        try:
            return from_json(self.kind, self.format.parse(text, where))
        except (TypeError, ValueError) as error:
            raise DamagedFile(f"{where} is damaged: {error}") from None

    def write(self, value: T, *, durable: bool = True) -> None:
        self.folder.write(self.name, self.encode(value), durable=durable)

    def create(self, value: T) -> bool:
        return self.folder.create(self.name, self.encode(value))

    def encode(self, value: T) -> bytes:
        data = value if isinstance(value, dict) else to_json(value)
        return dump_json(self.format.stamp(data), indent=1).encode() + b"\n"
