"""A pod's spool: what it writes for a bucket goes to its own disk first, and is sent from there.

The supervisor keeps sending. Any other process of the pod may send too, when it needs something
to have arrived, so what has been sent is noted on the disk, under a lock.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from paceline.common.console import tell
from paceline.common.locks import locked
from paceline.common.retry import retry_during_outage
from paceline.common.threads import for_each
from paceline.job.plan import MIRROR_VARIABLE, RUN_FOLDER_VARIABLE
from paceline.store.folder import Folder
from paceline.store.runs import RunFolder

SEGMENT_SUFFIX = ".jsonl"
_LINK_SUFFIX = ".paceline-link"
"""A bucket has no links, so one to a folder goes as a small file that holds its target."""
_MOST_UNSENT_LOG_BYTES = 256 * 2**20


class _Synced(NamedTuple):
    """A file as it was when both sides last had the same."""

    size: int
    mtime: int
    etag: str | None
    time: float


class _Mirror:
    """A local folder whose files belong in `home`, under the same names."""

    def __init__(self, root: Path, home: Folder) -> None:
        self.root, self._home = root, home

    def local(self, folder: Folder) -> Folder:
        return Folder.at(self.root / self._prefix(folder))

    def _prefix(self, folder: Folder) -> PurePosixPath:
        return PurePosixPath(folder.path).relative_to(self._home.path)

    def _scan(self, prefix: PurePosixPath | str = "") -> dict[str, tuple[int, int]]:
        states = {}
        for path in (self.root / prefix).rglob("*"):
            if (is_file := path.is_file()) or path.is_symlink():
                name = path.relative_to(self.root).as_posix() + ("" if is_file else _LINK_SUFFIX)
                with contextlib.suppress(FileNotFoundError):
                    states[name] = self._state(name)
        return states

    def _path(self, name: str) -> Path:
        return self.root / name.removesuffix(_LINK_SUFFIX)

    def _state(self, name: str) -> tuple[int, int]:
        facts = self._path(name).stat(follow_symlinks=not name.endswith(_LINK_SUFFIX))
        return facts.st_size, facts.st_mtime_ns

    @contextlib.contextmanager
    def _synced(self) -> Iterator[dict[str, _Synced]]:
        """Take the lock, and yield the notes. What the block has noted is kept even if it fails."""
        beside, name = Folder.at(self.root.parent), f"{self.root.name}.json"
        self.root.mkdir(parents=True, exist_ok=True)
        with locked(Path(f"{self.root}.lock")):
            before = {k: _Synced(*v) for k, v in json.loads(beside.read(name) or b"{}").items()}
            synced = dict(before)
            try:
                yield synced
            finally:
                if synced != before:
                    beside.write(name, json.dumps(synced).encode(), durable=False)

    def _send(
        self,
        synced: dict[str, _Synced],
        names: list[str],
        now: dict[str, tuple[int, int]],
        upload: Callable[[str], str | None],
    ) -> None:
        def send(name: str) -> None:
            with contextlib.suppress(FileNotFoundError):  # the next round deletes it
                if name in now:
                    synced[name] = _Synced(*now[name], upload(name), time.time())
                else:
                    self._home.delete(name)
                    del synced[name]

        # A newer checkpoint of the script's arrives before the older one goes.
        _in_parallel(send, [name for name in names if name in now])
        _in_parallel(send, [name for name in names if name not in now])


def _changed(synced: dict[str, _Synced], now: dict[str, tuple[int, int]]) -> list[str]:
    """Return the files that are new, edited or gone, the one longest unsent first."""
    names = {name for name in now if name not in synced or synced[name][:2] != now[name]}
    names |= synced.keys() - now.keys()
    return sorted(names, key=lambda name: (synced[name].time if name in synced else 0, name))


def _in_parallel(action: Callable[[str], None], names: list[str]) -> None:
    if len(names) > 1:
        for_each(names, action)
    elif names:
        action(names[0])


class Files(_Mirror):
    """The script's own files: `$PACELINE_OUTPUT`, and TensorBoard's events."""

    def send(self) -> None:
        def upload(name: str) -> str | None:
            if name.endswith(_LINK_SUFFIX):
                self._home.write(name, os.fsencode(self._path(name).readlink()))
            else:
                Folder.at(self.root).copy_file(name, self._home)
            return _etag(self._home.fs.info(f"{self._home.path}/{name}"))

        with self._synced() as synced:
            now = self._scan()
            self._send(synced, _changed(synced, now), now, upload)

    def fetch(self, folder: Folder) -> None:
        """Take over what other pods have written or deleted there. Unsent changes are kept."""
        prefix = self._prefix(folder)
        (self.root / prefix).mkdir(parents=True, exist_ok=True)
        with self._synced() as synced:
            now = self._scan(prefix)
            mine = {k: v for k, v in synced.items() if k.startswith(f"{prefix}/")}
            unsent = set(_changed(mine, now))
            entries = folder.fs.find(folder.path, detail=True).items()
            stored = {path[len(self._home.path) + 1 :]: _etag(entry) for path, entry in entries}

            def download(name: str) -> None:
                with contextlib.suppress(FileNotFoundError):
                    self._download(name)
                    synced[name] = _Synced(*self._state(name), stored[name], 0.0)

            for name in mine.keys() - stored.keys() - unsent:
                _remove_with_empty_folders(self._path(name), self.root / prefix)
                del synced[name]
            inside = (name for name in stored.keys() - unsent if ".." not in name.split("/"))
            news = [name for name in inside if name not in mine or mine[name].etag != stored[name]]
            _in_parallel(download, news)
            _date_folders({self._path(name).parent for name in news}, self.root / prefix)

    def _download(self, name: str) -> None:
        path = self._path(name)
        if name.endswith(_LINK_SUFFIX):
            if target := self._home.read(name):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.unlink(missing_ok=True)
                path.symlink_to(os.fsdecode(target))
            return
        self._home.copy_file(name, Folder.at(self.root))
        # Scripts pick their newest checkpoint by this time, and all nodes must pick the same.
        if mtime := self._home.fs.info(f"{self._home.path}/{name}").get("mtime"):
            os.utime(path, (mtime, mtime))


def _date_folders(changed: set[Path], top: Path) -> None:
    """Give each folder below `top` the time of its newest entry, in place of the download's."""
    folders = {f for each in changed for f in (each, *each.parents) if top in f.parents}
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError, ValueError):  # it is gone, or empty
            newest = max(entry.lstat().st_mtime_ns for entry in folder.iterdir())
            os.utime(folder, ns=(newest, newest))


def _etag(entry: dict[str, Any]) -> str:
    """Other file systems than S3 tell their versions apart by size and time."""
    return str(entry.get("etag") or (entry["size"], entry.get("mtime")))


def _remove_with_empty_folders(path: Path, top: Path) -> None:
    """An empty `checkpoint-100` would still count as a checkpoint to the script."""
    path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        while (path := path.parent) != top:
            path.rmdir()


class Records(_Mirror):
    """Logs and metrics. A bucket cannot append, so an open segment is sent whole each time."""

    def send(self, folder: Folder | None = None, most_open: int | None = None) -> int:
        """Send all changes or those in `folder`. Return how many were of files still open."""
        prefix = f"{self._prefix(folder)}/" if folder else ""
        with self._synced() as synced:
            now = {n: s for n, s in self._scan().items() if not Path(n).name.startswith(".")}
            closed = _closed_segments(now)
            changed = [name for name in _changed(synced, now) if name.startswith(prefix)]
            still_open = [name for name in changed if name not in closed][:most_open]
            self._send(synced, [*(n for n in changed if n in closed), *still_open], now, self._put)
            for name in closed:
                if name in synced and synced[name][:2] == self._state(name):
                    del synced[name]
                    (self.root / name).unlink()
        return len(still_open)

    def trim(self) -> int:
        """Drop the oldest unsent logs beyond the bound, and return their size. Never metrics."""
        with self._synced() as synced:
            now, dropped = self._scan(), 0
            logs = [name for name in _closed_segments(now) if Path(name).parent.name == "logs"]
            excess = sum(now[name][0] for name in logs) - _MOST_UNSENT_LOG_BYTES
            for name in sorted(logs, key=lambda name: now[name][1]):
                if dropped < excess:
                    dropped += now[name][0]
                    synced.pop(name, None)
                    (self.root / name).unlink()
        return dropped

    def _put(self, name: str) -> None:
        self._home.write(name, (self.root / name).read_bytes())


def _closed_segments(names: dict[str, tuple[int, int]]) -> set[str]:
    segments = sorted(name for name in names if name.endswith(SEGMENT_SUFFIX))
    last_of_stream = {name.rsplit(".", 2)[0]: name for name in segments}
    return set(segments) - set(last_of_stream.values())


class Spool:
    def __init__(self, root: Path, run: RunFolder) -> None:
        """The trials of a search share its spool."""
        self.home = run.search_run().folder
        self.files = Files(root, self.home)
        self.records = Records(root.with_name(f"{root.name}-records"), self.home)

    @classmethod
    def of(cls, run: RunFolder) -> "Spool | None":
        """Return this pod's spool, unless the store is a file system."""
        root = os.environ.get(MIRROR_VARIABLE)
        return cls(Path(root), run) if root and not run.folder.is_local else None

    @classmethod
    def for_folder(cls, folder: Folder) -> "Spool | None":
        """Return this pod's spool if the folder is one of its run's."""
        if folder.is_local or not (location := os.environ.get(RUN_FOLDER_VARIABLE)):
            return None
        spool = cls.of(RunFolder(Folder(folder.fs, Folder.at(location).path)))
        return spool if spool and folder.path.startswith(f"{spool.home.path}/") else None

    def send_all(self) -> None:
        try:
            retry_during_outage(self.records.send)
            retry_during_outage(self.files.send)
        except OSError as error:
            tell(f"some logs, metrics or output could not be sent to {self.home}: {error}")

    def send_all_in_thread(self) -> threading.Thread:
        thread = threading.Thread(target=self.send_all, name="spool", daemon=True)
        thread.start()
        return thread


class _Patient:
    """A file system whose calls wait out an outage."""

    def __init__(self, fs: Any) -> None:
        self.impatient = fs

    def __getattr__(self, name: str) -> Callable[..., Any]:
        call = getattr(object.__getattribute__(self, "impatient"), name)
        return lambda *args, **kwargs: retry_during_outage(lambda: call(*args, **kwargs))


def patient(run: RunFolder) -> RunFolder:
    """Return the run for a caller that has nothing else to do until the store answers."""
    return (
        run if run.folder.is_local else RunFolder(Folder(_Patient(run.folder.fs), run.folder.path))
    )


def impatient(run: RunFolder) -> RunFolder:
    fs = run.folder.fs
    return RunFolder(Folder(fs.impatient, run.folder.path)) if isinstance(fs, _Patient) else run
