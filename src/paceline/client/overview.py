"""What a store on this machine knows without asking any cluster."""

import functools
import os
from collections.abc import Callable
from typing import Any

from paceline.backends.host.backend import LocalBackend, stored_status
from paceline.client.lookup import local_store
from paceline.common.records import to_json
from paceline.errors import PacelineError
from paceline.job.status import RunStatus
from paceline.store.runs import RunFolder, Store


class LastSeen:
    """For asking again and again: a run at rest is read again only when its status is written."""

    def __init__(self, location: str | None) -> None:
        self.store = local_store(location)
        self._resting: dict[str, tuple[object, RunStatus]] = {}

    def statuses(self, on_error: Callable[[str], None]) -> list[RunStatus]:
        """One run that cannot be read does not hide the others."""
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
        return stored_status(entry) if entry.pointer.read() else LocalBackend(entry).status()

    def identity(self, name: str) -> object:
        """It changes when the run moves, and when another takes its name."""
        entry = self._entry(name)
        return entry and (entry.pointer.read(), stored_status(entry).created)

    def far_stores(self) -> dict[str, Callable[[], Store]]:
        """Those that the runs on clusters point to, by their labels. None is contacted yet."""
        found: dict[str, Callable[[], Store]] = {}
        for entry in self.store.runs():
            try:
                pointer = entry.pointer.read()
            except PacelineError:
                continue  # the list of runs tells of it
            if pointer and pointer.store and pointer.settings:
                from paceline.backends.kubernetes.pvc import Home

                home = Home(pointer)
                label = f"{pointer.store} in {home.label}" if home.settings.claim else pointer.store
                found[label] = functools.partial(getattr, home, "store")
        return found

    def _entry(self, name: str) -> RunFolder | None:
        is_plain = name and "/" not in name and not name.startswith(".")
        return entry if is_plain and (entry := self.store.run(name)).exists() else None


def models_json(store: Store) -> list[dict[str, Any]]:
    versions = store.models.versions()
    aliases = {name: store.models.aliases(name) for name in {each.name for each in versions}}
    return [
        {**to_json(v), "aliases": [a for a, n in aliases[v.name].items() if n == v.number]}
        for v in versions
    ]


def _stamp(folder: str) -> object:
    """Every document is written by a rename, which the folder's own time shows too."""
    try:
        own, status = os.stat(folder), os.stat(f"{folder}/status.json")  # noqa: PTH116 - quicker
    except OSError:
        return None
    return own.st_mtime_ns, status.st_ino, status.st_mtime_ns
