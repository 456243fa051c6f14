"""What a store on this machine knows without asking any cluster."""

import functools
import os
from collections.abc import Callable

from paceline.backends.base import Handle
from paceline.backends.status import stored_status
from paceline.backends.table import backend_at
from paceline.client.locations import local_store
from paceline.errors import PacelineError
from paceline.job.status import RunStatus
from paceline.store.runs import RunFolder, Store


class LastSeen:
    """A list of runs for polling. A run at rest is read again only when its status changes."""

    def __init__(self, location: str | None) -> None:
        self.store = local_store(location)
        self._resting: dict[str, tuple[object, RunStatus]] = {}

    def statuses(self, on_error: Callable[[str], None]) -> list[RunStatus]:
        """Return every run's status. One that cannot be read goes to `on_error`."""
        statuses, resting = [], {}
        runs = self.store.folder / "runs"
        for name in runs.names():
            stamp, known = _stamp(f"{runs.path}/{name}"), self._resting.get(name)
            try:
                status = known[1] if known and known[0] == stamp else self.status(name)
            except (PacelineError, OSError) as error:
                on_error(str(error))
                continue
            if status:
                statuses.append(status)
                if stamp and not status.state.is_active:
                    resting[name] = stamp, status
        self._resting = resting
        return statuses

    def status(self, name: str) -> RunStatus | None:
        if not (entry := self._entry(name)):
            return None
        if entry.pointer.read():
            return stored_status(entry)
        return backend_at(None, self.store).observe(Handle(entry, entry))

    def identity(self, name: str) -> object:
        """Return a value that changes when the run moves, or another takes its name."""
        entry = self._entry(name)
        return entry and (entry.pointer.read(), stored_status(entry).created)

    def remote_stores(self) -> dict[str, Callable[[], Store]]:
        """Return the stores of runs on clusters, by their labels. None is contacted yet."""
        found: dict[str, Callable[[], Store]] = {}
        for entry in self.store.runs():
            try:
                pointer = entry.pointer.read()
            except PacelineError:
                continue  # the list of runs tells of it
            if pointer and pointer.store and pointer.settings:
                backend = backend_at(pointer, self.store)
                found[backend.store_label] = functools.partial(backend.shared_store, to_write=False)
        return found

    def _entry(self, name: str) -> RunFolder | None:
        is_plain = name and "/" not in name and not name.startswith(".")
        return entry if is_plain and (entry := self.store.run(name)).exists() else None


def _stamp(folder: str) -> object:
    """Every document is written by a rename, which the folder's own time shows too."""
    try:
        own, status = os.stat(folder), os.stat(f"{folder}/status.json")  # noqa: PTH116 - quicker
    except OSError:
        return None
    return own.st_mtime_ns, status.st_ino, status.st_mtime_ns
