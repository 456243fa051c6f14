"""Copy a run's files from one store to another."""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from paceline.errors import FormatError
from paceline.store.checkpoints import MANIFEST
from paceline.store.folder import Folder
from paceline.store.runs import JOB_FILE

_PARALLEL_FILES = 4
_UNCHANGING = ("checkpoints/", "code/")
_PUBLISHING = (MANIFEST, JOB_FILE)


def copy_folder(source: Folder, target: Folder, leave_alone: tuple[str, ...] = ()) -> None:
    """Make `target` hold the files of `source`. Files that publish others are written last."""

    def files_of(folder: Folder) -> dict[str, int]:
        sizes = folder.tree()
        return {name: size for name, size in sizes.items() if not name.startswith(leave_alone)}

    wanted, present = files_of(source), files_of(target)
    if stray := next((name for name in wanted if ".." in PurePosixPath(name).parts), None):
        raise FormatError(f"{source} holds '{stray}', which would lie outside it. Remove that.")
    for name in sorted(present.keys() - wanted.keys(), key=lambda n: not n.endswith(_PUBLISHING)):
        target.delete(name)
    contents = [
        name
        for name, size in wanted.items()
        if not name.endswith(_PUBLISHING)
        and not (name.startswith(_UNCHANGING) and present.get(name) == size)
    ]
    pool = ThreadPoolExecutor(_PARALLEL_FILES)
    try:
        list(pool.map(lambda name: _copy_file(source, target, name), contents))
    finally:
        pool.shutdown(cancel_futures=True)
    for ending in _PUBLISHING:
        for name in (name for name in wanted if name.endswith(ending)):
            _copy_file(source, target, name)


def _copy_file(source: Folder, target: Folder, name: str) -> None:
    # Not fs.get or fs.put, which would read brackets and stars in file names as patterns.
    old, new = f"{source.path}/{name}", f"{target.path}/{name}"
    with contextlib.suppress(FileNotFoundError):  # a live run prunes its files
        if target.is_local:
            Path(new).parent.mkdir(parents=True, exist_ok=True)
            draft = Path(new).with_name(f".{Path(new).name[:200]}.part")
            try:
                source.fs.get_file(old, str(draft))
                draft.replace(new)
            finally:
                draft.unlink(missing_ok=True)
        elif source.is_local:
            target.fs.put_file(old, new)
        else:
            with tempfile.NamedTemporaryFile(prefix="paceline-") as between:
                source.fs.get_file(old, between.name)
                target.fs.put_file(between.name, new)
