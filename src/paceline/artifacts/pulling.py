"""Make a folder hold a whole copy of a source. Until it does, it shows none of the new files."""

import contextlib
import dataclasses
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from paceline.artifacts.destination import Destination, Receipt
from paceline.artifacts.fetching import Fetch, is_right_copy
from paceline.artifacts.from_folder import PathSource
from paceline.artifacts.source import Entry, Source
from paceline.common.console import byte_size, counted, tell
from paceline.errors import InvalidValue, UsageError
from paceline.store.folder import Folder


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


def pull(source: Source, folder: str | os.PathLike[str]) -> Pulled:
    """Files that an earlier pull of the same source left are brought up to date. Others stay."""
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
            f"{f' ({error.filename})' if error.filename else ''}. Mend that, and try again."
        ) from None
    size = sum(each.size or int(target.stamp(each.path)[0]) for each in source.entries)
    return Pulled(source.label, str(folder), source.digest, len(source.entries), size, fetched)


def remove_unless_in_use(copy: Folder) -> None:
    if copy.is_local and (receipt := (target := Destination(Path(copy.path))).receipt()):
        with contextlib.suppress(InvalidValue):
            target.check_not_in_use(receipt.family)
            copy.remove()


def _fill(target: Destination, source: Source) -> int:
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
        kept = f", and kept {len(edited)} that you have changed" if edited else ""
        tell(f"removed {counted(len(dropped) - len(edited), 'file')} that the source lacks{kept}.")
    if missing:
        target.move_in(fetch.files)
    files = {entry.path: [*target.stamp(entry.path), entry.tag] for entry in source.entries}
    if (receipt := Receipt(source.label, source.family, source.digest, files)) != before:
        target.write_receipt(receipt)
    target.drop_work()
    return len(missing)


def _is_there(target: Destination, source: Source, entry: Entry, before: Receipt) -> bool:
    if not (stamp := target.stamp(entry.path)):
        return False
    if (noted := before.files.get(entry.path)) is not None:
        return noted == [*stamp, entry.tag]
    copy = target.path / entry.path
    if copy.is_dir() and any(path.startswith(f"{entry.path}/") for path in before.files):
        return False
    if source.has_checksum(entry) and copy.is_file() and is_right_copy(source, entry, copy):
        return True
    raise InvalidValue(
        f"{copy} exists, and is not known to be a copy of the file in {source.label}. Move it "
        "away, or give another folder."
    )


def _check_room(target: Destination, source: Source, missing: list[Entry]) -> None:
    needed, free = sum(entry.size or 0 for entry in missing), shutil.disk_usage(target.path).free
    if 0 < free < needed:  # some network file systems always say 0
        raise UsageError(
            f"{source.label} needs {byte_size(needed)}, and {target.path} has {byte_size(free)} "
            "free. Make room, or give another folder."
        )
