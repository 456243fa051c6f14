"""Move a run at rest to another store. Its old home keeps a copy, and is marked as moved."""

import dataclasses
import socket

from paceline.artifacts.resolve import pin_datasets
from paceline.backends import lock
from paceline.backends.host.backend import CONTROLLER_LOG
from paceline.backends.kubernetes import jobs, pvc
from paceline.backends.kubernetes.backend import ClusterBackend
from paceline.backends.kubernetes.pvc import Home
from paceline.common.console import tell
from paceline.common.records import to_json
from paceline.errors import InvalidValue, PacelineError, store_errors
from paceline.job.spec import Job, Submission
from paceline.job.status import RunStatus
from paceline.store.events import make_events_from_metrics
from paceline.store.runs import FormerHomes, Pointer, RunFolder, Store, copy_folder


def copy_run(source: RunFolder, target: RunFolder) -> None:
    """Without what belongs to a place rather than to the run."""
    own = (source.pointer, source.former_homes, source.status)
    copy_folder(source.folder, target.folder, (".", CONTROLLER_LOG, *(each.name for each in own)))


def move_to_cluster(entry: RunFolder, source: RunFolder, old: Home | None, new: Home) -> None:
    """`entry` is the run's folder on this machine, which will point to the new home."""
    target = new.store.run(entry.name)
    is_former = any(Home(each).has_store_of(new) for each in _former_homes(entry))
    if target.exists() and not (is_former and target.pointer.read()):
        raise InvalidValue(f"{target.folder} holds another run. Choose another --store.")
    tell(f"moving {entry.name} to {target.folder}.")
    # Until the copy is whole, it is a former home: nobody reads it, and a second try may go on.
    _set_former_homes(entry, [*_others(entry, new), new.pointer])
    target.pointer.write(Pointer(str(source.folder)))
    copy_run(source, target)
    target.folder.delete(target.pointer.name)
    _set_former_homes(entry, [*_others(entry, new), *([old.pointer] if old else [])])
    entry.pointer.write(new.pointer)
    if old:
        source.pointer.write(Pointer(new.pointer.store))


def move_here(backend: ClusterBackend, entry: RunFolder, status: RunStatus) -> None:
    with lock.at_rest(entry, status, lock.TO_RESUME):
        home, source = backend.home, backend.files
        job = Job.from_json(source.read_job())
        assert job.cluster is not None
        jobs.delete_objects(home.cluster, job.cluster.id)
        if home.pointer.store:
            tell(f"moving {entry.name} to {entry.folder}.")
            pin_datasets(Submission(job), Store.holding(entry), home.store)
            copy_run(source, entry)
            make_events_from_metrics(entry)
        _set_former_homes(entry, [*_others(entry, home), home.pointer])
        plan = dataclasses.replace(job.plan, shipped=None)
        entry.job.write(dataclasses.replace(job, plan=plan, cluster=None).to_json())
        entry.status.write(to_json(dataclasses.replace(status, cluster=None, pods=[])))
        entry.folder.delete(entry.pointer.name)
        if home.pointer.store:
            source.pointer.write(Pointer(f"{socket.gethostname()}:{entry.folder}"))


def remove_former_homes(entry: RunFolder) -> None:
    for home in (Home(pointer) for pointer in _former_homes(entry) if pointer.store):
        try:
            with store_errors():
                copy = home.store.run(entry.name)
                is_gone = pvc.delete_if_single(home, entry.name)
                if not is_gone and copy.pointer.read():
                    copy.remove()
        except PacelineError as error:
            tell(f"the old copy of {entry.name} stays in {home.pointer.store}: {error}")


def _former_homes(entry: RunFolder) -> list[Pointer]:
    return (entry.former_homes.read() or FormerHomes()).homes


def _others(entry: RunFolder, home: Home) -> list[Pointer]:
    return [each for each in _former_homes(entry) if not Home(each).has_store_of(home)]


def _set_former_homes(entry: RunFolder, homes: list[Pointer]) -> None:
    entry.former_homes.write(FormerHomes(homes))
