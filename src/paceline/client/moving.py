"""Move a run at rest to another store. Its old home keeps a copy, which is marked as moved."""

import dataclasses
import socket
from typing import Any

from paceline.backends.base import Backend
from paceline.backends.table import backend_at
from paceline.common.console import tell
from paceline.common.records import to_json
from paceline.errors import InvalidValue, PacelineError, store_errors
from paceline.job.spec import Job
from paceline.job.status import RunStatus
from paceline.store.events import make_events_from_metrics
from paceline.store.runs import CONTROLLER_LOG, FormerHomes, Pointer, RunFolder, Store, copy_folder


def move_run(
    entry: RunFolder, old: Backend[Any], new: Backend[Any], job: Job, status: RunStatus
) -> None:
    """Copy the run's files, and make `entry`, its folder on this machine, lead to them."""
    source, target = old.handle(entry).files, new.handle(entry).files
    if new.store and new.pointer:
        others = _homes_other_than(entry, new)
        is_own_copy = others != former_homes(entry) and target.pointer.read()
        if target.exists() and not is_own_copy:
            raise InvalidValue(f"{target.folder} holds another run. Choose another --store.")
        # Until the copy is whole, it is a former home: nobody reads it, and a second try may go on.
        entry.former_homes.write(FormerHomes([*others, new.pointer]))
        target.pointer.write(Pointer(str(source.folder)))
        _copy(source, target)
        target.job.write(job.to_json())
        target.folder.delete(target.pointer.name)
        entry.former_homes.write(FormerHomes([*others, *filter(None, [old.pointer])]))
        entry.pointer.write(new.pointer)
    else:
        if old.store:
            _copy(source, entry)
            make_events_from_metrics(entry)
        homes = [*_homes_other_than(entry, old), *filter(None, [old.pointer])]
        entry.former_homes.write(FormerHomes(homes))
        entry.job.write(job.to_json())
        entry.status.write(to_json(dataclasses.replace(status, cluster=None, pods=[])))
        entry.folder.delete(entry.pointer.name)
    if old.store:
        here = f"{socket.gethostname()}:{entry.folder}"
        source.pointer.write(Pointer(new.pointer.store if new.pointer else here))


def former_homes(entry: RunFolder) -> list[Pointer]:
    return (entry.former_homes.read() or FormerHomes()).homes


def delete_copies(name: str, homes: list[Pointer], local: Store) -> None:
    """Delete what a removed run left in its former homes. One out of reach is only named."""
    for home in (each for each in homes if each.store):
        try:
            with store_errors():
                backend_at(home, local).delete_copy(name)
        except PacelineError as error:
            tell(f"the old copy of {name} stays in {home.store}: {error}")


def _copy(source: RunFolder, target: RunFolder) -> None:
    """Copy everything but the files that describe a place rather than the run."""
    tell(f"moving {source.name} to {target.folder}.")
    own = (source.pointer, source.former_homes, source.status)
    copy_folder(source.folder, target.folder, (".", CONTROLLER_LOG, *(each.name for each in own)))


def _homes_other_than(entry: RunFolder, backend: Backend[Any]) -> list[Pointer]:
    homes = former_homes(entry)
    return [each for each in homes if backend_at(each, backend.local).store_id != backend.store_id]
