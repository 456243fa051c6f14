"""A journal of the user's files that a run under `paceline verify` changes, to put them back.

A few steps of a throwaway run would otherwise replace the `best.pt` of a real one.
"""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from paceline.common.locks import locked
from paceline.errors import PacelineError

JOURNAL_VARIABLE = "PACELINE_UNDO_JOURNAL"

_NOT_THE_USERS = ("/proc/", "/sys/")
_CACHES = {"__pycache__", ".cache"}


class Journal:
    """Only the first change to a path counts. All of a run's processes share one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._workdir = Path((folder / "workdir").read_text(errors="surrogateescape"))
        self._scratch = str(folder.with_name("paceline-"))

    def note_training(self) -> None:
        """What is made before this, such as a downloaded dataset, stays."""
        (self.folder / "training").touch()

    def note(self, path: Path, *, is_moved_here: bool = False) -> bool:
        """Call this before a file is made, replaced or deleted, or before a folder is made.

        Return True if there is a file that will be restored.
        """
        if not self._is_the_users(path):
            return False
        copy = self.folder / hashlib.sha256(os.fsencode(path)).hexdigest()
        with locked(self.folder / "lock"):  # no rank may write while another still copies
            if (record := copy.with_suffix(".json")).exists():
                return os.path.lexists(copy)
            if path.is_symlink() or path.is_file():
                copy.unlink(missing_ok=True)
                shutil.copy2(path, copy, follow_symlinks=False)
            elif path.exists():
                return False
            is_junk = is_moved_here or (self.folder / "training").exists()
            entry = {"path": str(path), "is_junk": is_junk}
            (draft := copy.with_suffix(".draft")).write_text(json.dumps(entry))
            draft.rename(record)
        return os.path.lexists(copy)

    def _is_the_users(self, path: Path) -> bool:
        """The working folder is theirs even if it lies in a cache, or is named like our scratch."""
        is_scratch = str(path).startswith(self._scratch)
        if path.is_relative_to(self._workdir):
            is_scratch &= not str(self._workdir).startswith(self._scratch)
            path = path.relative_to(self._workdir)
        return not (is_scratch or str(path).startswith(_NOT_THE_USERS) or _CACHES & {*path.parts})

    def undo(self) -> None:
        """Restore what was replaced or deleted, and remove the junk in the working folder."""
        made, copies = [], {}
        for record in self.folder.glob("*.json"):
            entry = json.loads(record.read_text())
            if os.path.lexists(copy := record.with_suffix("")):
                copies[Path(entry["path"])] = copy
            elif entry["is_junk"] and Path(entry["path"]).is_relative_to(self._workdir):
                made.append(Path(entry["path"]))
        for path in sorted(made, reverse=True):
            with contextlib.suppress(OSError):  # a folder may have another's files by now
                path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
        failures = []
        for path, copy in sorted(copies.items()):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                if path.is_symlink() or copy.is_symlink():
                    path.unlink(missing_ok=True)
                # In place, since a real run may have it open.
                if not (path.is_file() and _is_unchanged(path, copy)):
                    shutil.copyfile(copy, path, follow_symlinks=False)
                    with contextlib.suppress(PermissionError):  # of a colleague's file
                        shutil.copystat(copy, path, follow_symlinks=False)
            except OSError as error:
                failures.append(f"{path} ({error.strerror}). Copy it back from {copy}.")
        if failures:
            raise PacelineError(f"verify could not put back {' Nor '.join(failures)}")


def _is_unchanged(path: Path, copy: Path) -> bool:
    """As when the script was not allowed to write it."""
    own, kept = path.stat(), copy.stat()
    return (own.st_mtime_ns, own.st_size) == (kept.st_mtime_ns, kept.st_size)


@contextlib.contextmanager
def undone(workdir: str) -> Iterator[dict[str, str]]:
    """Yield the variables for a run. Its processes must have ended when the block does."""
    folder = Path(tempfile.mkdtemp(prefix="paceline-undo-")).resolve()
    (folder / "workdir").write_text(os.path.realpath(workdir), errors="surrogateescape")
    journal = Journal(folder)
    try:
        yield {JOURNAL_VARIABLE: str(journal.folder)}
    finally:
        journal.undo()
        shutil.rmtree(journal.folder)  # not if that has failed, since it has the only copies


@functools.cache
def own_journal() -> Journal:
    """Return that of the run which this process belongs to."""
    return Journal(Path(os.environ[JOURNAL_VARIABLE]))
