"""Store the files of a source as the next version of a name."""

import contextlib
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.artifacts.from_folder import PathSource
from paceline.artifacts.progress import Progress
from paceline.artifacts.pulling import pull
from paceline.artifacts.source import Entry, Source, hash_of
from paceline.artifacts.workers import for_each
from paceline.errors import SourceChanged
from paceline.store.catalog import Catalog, Version, digest_of
from paceline.store.checkpoints import FileDigest
from paceline.store.folder import Folder, sync


def push(catalog: Catalog, name: str, source: Source) -> tuple[Version, bool]:
    """The version, and whether it is new. A push that was cut off goes on where it was."""
    first = catalog.next_number(name)
    with _on_this_machine(source) as local:
        files = _digests(local)
        digest = digest_of((file.path, file.sha256) for file in files)
        latest = catalog.versions(name)[-1:]
        folder = latest[0].folder if latest and latest[0].digest == digest else None
        _upload(local, catalog.content(name, folder or f"{first}-{digest[:16]}"), bool(folder))
    if folder:
        catalog.list_files(name, folder, files)
        return latest[0], False
    about = {"source": source.label}
    return catalog.publish(name, f"{first}-{digest[:16]}", files, about, first), True


def push_model(catalog: Catalog, name: str, path: Path, about: dict[str, Any]) -> Version:
    """A version that has these very files is given again, as to a script that was restarted."""
    local, folder = PathSource(Folder.at(path)), uuid.uuid4().hex[:16]
    files = _digests(local)
    if same := catalog.with_digest(name, digest_of((file.path, file.sha256) for file in files)):
        _upload(local, catalog.content(name, same.folder), mending=True)
        catalog.list_files(name, same.folder, files)
        return same
    try:
        _upload(local, catalog.content(catalog.checked(name), folder), mending=False)
    except BaseException:
        with contextlib.suppress(OSError):
            catalog.discard(name, folder)
        raise
    return catalog.publish(name, folder, files, about, catalog.next_number(name))


@contextlib.contextmanager
def _on_this_machine(source: Source) -> Iterator[PathSource]:
    if isinstance(source, PathSource):
        yield source
        return
    with tempfile.TemporaryDirectory(prefix="paceline-") as between:
        pull(source, between)
        yield PathSource(Folder.at(between))


def _digests(local: PathSource) -> list[FileDigest]:
    files: list[FileDigest] = []
    with Progress(f"reading {local.label}", local.size) as progress:

        def read(entry: Entry) -> None:
            checksum = hash_of(Path(local.folder.path, entry.path), "sha256")
            files.append(FileDigest(entry.path, entry.size or 0, checksum))
            progress.add(entry.size or 0)

        for_each(local.entries, read)
    return sorted(files, key=lambda file: file.path)


def _upload(local: PathSource, content: Folder, mending: bool) -> None:
    """`mending` is for a version that has these very files, of which one may be damaged."""
    present = content.tree()
    with Progress(f"storing {local.label}", local.size) as progress:

        def put(entry: Entry) -> None:
            own, stored = Path(local.folder.path, entry.path), f"{content.path}/{entry.path}"
            is_there = present.get(entry.path) == entry.size
            if is_there and mending:  # to check a remote file would cost as much as to send it
                is_there = content.is_local and _are_alike(own, Path(stored))
            if not is_there:
                _copy(own, Path(stored)) if content.is_local else content.fs.put_file(own, stored)
                if not local.is_unchanged(entry):
                    content.delete(entry.path)
                    raise SourceChanged(str(own))
            progress.add(entry.size or 0)

        for_each(local.entries, put)


def _are_alike(one: Path, other: Path) -> bool:
    return hash_of(one, "sha256") == hash_of(other, "sha256")


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}")
    try:
        shutil.copyfile(source, draft)
        sync(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
