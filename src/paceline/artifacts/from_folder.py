"""A path on this machine, a folder of any fsspec file system, and a version in a store."""

import os
from collections.abc import Iterator
from pathlib import Path

from paceline.artifacts.source import Entry, Source, hash_of
from paceline.errors import FormatError, InvalidValue, NotFound
from paceline.store.catalog import Catalog, Version
from paceline.store.folder import Folder

_NO_DATA = (".git", ".DS_Store")
_SIGNS_OF_CHANGE = ("md5Hash", "etag", "ETag", "mtime", "last_modified")


class FolderSource(Source):
    """It has no checksums, so only sizes are compared."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.label = folder, str(folder)

    def _list(self) -> Iterator[Entry]:
        fs, top = self.folder.fs, self.folder.path
        found = {path: e for path, e in fs.find(top, detail=True).items() if e["type"] == "file"}
        if not found and (size := self._size_as_file()) is not None:
            found = {top: {"size": size}}
        if top in found:
            self.folder = Folder(fs, top.rpartition("/")[0])
        for path, facts in found.items():
            sign = next((facts[key] for key in _SIGNS_OF_CHANGE if facts.get(key)), "")
            yield Entry(path[len(self.folder.path) + 1 :], facts["size"], f"{facts['size']}:{sign}")

    def read(self, entry: Entry, start: int, end: int | None) -> Iterator[bytes]:
        try:
            yield self.folder.fs.cat_file(f"{self.folder.path}/{entry.path}", start=start, end=end)
        except FileNotFoundError:
            raise FormatError(
                f"{entry.path} is missing from {self.label}, in {self.folder}. Push it again."
            ) from None

    def has_checksum(self, entry: Entry) -> bool:
        return False

    def is_right(self, entry: Entry, copy: Path) -> bool:
        return True

    def _size_as_file(self) -> int | None:
        try:
            facts = self.folder.fs.info(self.folder.path)
        except FileNotFoundError:
            return None
        return int(facts["size"]) if facts["type"] == "file" else None


class PathSource(FolderSource):
    """Links are followed."""

    def _list(self) -> Iterator[Entry]:
        top = Path(self.folder.path)
        if not os.path.exists(top):  # noqa: PTH110 - Path.exists raises for a name that is too long
            raise NotFound(f"there is no {top}. Check the path.")
        if not top.is_dir():
            self.folder = Folder.at(top.parent)
        for path in _walk(top, frozenset()):
            yield self._entry(path.relative_to(self.folder.path).as_posix())

    def is_unchanged(self, entry: Entry) -> bool:
        return self._entry(entry.path) == entry

    def has_checksum(self, entry: Entry) -> bool:
        return True

    def is_right(self, entry: Entry, copy: Path) -> bool:
        return hash_of(Path(self.folder.path, entry.path), "sha256") == hash_of(copy, "sha256")

    def _entry(self, name: str) -> Entry:
        facts = Path(self.folder.path, name).stat()
        return Entry(name, facts.st_size, f"{facts.st_size}:{facts.st_mtime_ns}")


class StoredSource(FolderSource):
    def __init__(self, catalog: Catalog, version: Version) -> None:
        super().__init__(catalog.content(version.name, version.folder))
        self._catalog, self.version, self.label = catalog, version, str(version)

    @property
    def family(self) -> str:
        return f"the {self._catalog.noun} {self.version.name}"

    def _list(self) -> Iterator[Entry]:
        return (Entry(f.path, f.size, f.sha256) for f in self._catalog.files(self.version))

    def has_checksum(self, entry: Entry) -> bool:
        return True

    def is_right(self, entry: Entry, copy: Path) -> bool:
        return hash_of(copy, "sha256") == entry.tag


def _walk(path: Path, above: frozenset[Path]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.is_dir() or (real := path.resolve()) in above:
        raise InvalidValue(f"{path} is a broken or circular link, or no plain file. Remove it.")
    else:
        for inner in path.iterdir():
            if inner.name not in _NO_DATA:
                yield from _walk(inner, above | {real})
