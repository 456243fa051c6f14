"""Find runs by their names, wherever they are."""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paceline.backends.base import Backend, Handle
from paceline.backends.lock import run_named
from paceline.backends.status import stored_status
from paceline.backends.table import BACKENDS
from paceline.client.locations import PathLike, backend_of, is_remote, local_store
from paceline.client.run import Run
from paceline.errors import (
    InvalidCall,
    InvalidValue,
    PacelineError,
    Unreachable,
    UsageError,
    store_errors,
)
from paceline.job.names import dns_safe
from paceline.job.status import RunStatus
from paceline.store.runs import RunFolder, Store

_Opened = tuple[Backend[Any], Handle]


def get_run(name: str | int, *, store: PathLike | None = None) -> Run:
    """Find a run by its name or its number. `NAME.3` is a trial of a search.

    A prefix that fits only one finds a run too, but that can then only be read.
    """
    if not is_remote(store):
        return _located(local_store(store), str(name), _open_entry)
    with store_errors():
        backend = _backend_at_url(str(store))
        found = backend.shared_store(to_write=False)
        return _located(found, str(name), lambda files: _open_stored(backend, files))


def get_run_to_move(name: str, store: str | None) -> tuple[Run, str | None]:
    """Return a run to resume, and the store that it should move to.

    A URL says where a run of this machine should go, or else where to find the run.
    """
    if not is_remote(store):
        return get_run(name, store=store), None
    try:
        return get_run(name), store
    except UsageError:
        return get_run(name, store=store), None


def list_runs(
    store: PathLike | None = None, on_error: Callable[[PacelineError], None] = lambda _: None
) -> list[RunStatus]:
    """Return the runs' statuses, oldest first. A run that cannot be read goes to `on_error`."""
    statuses: list[RunStatus] = []
    if is_remote(store):
        with store_errors():
            backend = _backend_at_url(str(store))
            runs = backend.shared_store(to_write=False).runs()
            for files in (run for run in runs if not run.pointer.read()):
                try:
                    statuses.append(Run(*_open_stored(backend, files)).status())
                except PacelineError as error:
                    on_error(error)
    else:
        unreachable: set[str | None] = set()
        for entry in local_store(store).runs():
            try:
                statuses.append(_status_for_a_list(entry, unreachable, on_error))
            except UsageError as error:
                on_error(error)
    return sorted(statuses, key=lambda status: status.created)


def active_in(store: Store, workdir: str) -> str | None:
    """Return the name of an active run that works in this very folder, and not in a pod's copy."""
    for entry in store.runs():
        with contextlib.suppress(PacelineError):
            if (
                stored_status(entry).state.is_active
                and Path(entry.plan().workdir).resolve() == Path(workdir).resolve()
                and _has_its_files_here(entry)
                and Run(*_open_entry(entry)).status().state.is_active
            ):
                return entry.name
    return None


def forget(name: str, *, store: PathLike | None = None) -> str:
    """Drop this machine's pointer to a run on a cluster, which is not touched. Returns its name."""
    entry, is_exact = _find(local_store(store), name)
    if not is_exact:
        raise InvalidValue(f"no run is named '{name}'. Did you mean '{entry.name}'?")
    if _has_its_files_here(entry):
        raise InvalidCall(
            f"{entry.name} is a local run, or has its files here. Leave out --forget to delete it."
        )
    entry.remove()
    return entry.name


def store_at_url(url: str) -> Store:
    return _backend_at_url(url).shared_store(to_write=False)


def _has_its_files_here(entry: RunFolder) -> bool:
    return (pointer := entry.pointer.read()) is None or not BACKENDS[pointer.backend].store_schemes


def _located(store: Store, name: str, open_run: Callable[[RunFolder], _Opened]) -> Run:
    place, is_exact, named = "", True, run_named(store, name)
    if re.fullmatch(r"[0-9]{1,12}", name) and (numbered := _by_number(store, int(name))):
        files, place = numbered
        if named and (named.name, "") != (files.name, place):
            raise InvalidValue(
                f"{name} is the number of {files.name}, and the name given to {named.name}. Give "
                "one of those two names."
            )
    elif trial := re.fullmatch(r"(.+?)\.([0-9]+(?:\.[0-9]+)?)", name):
        search = run_named(store, trial[1])
        if named and not (search and search.trial(f"{search.name}.{trial[2]}").exists()):
            files = named
        else:
            (files, is_exact), place = _find(store, trial[1]), trial[2]
    else:
        files, is_exact = _find(store, name)
    run = Run(*open_run(files), guessed_from=None if is_exact else name)
    if not place:
        return run
    with store_errors():  # a rejected trial is drawn again, and the last draw is the one meant
        wanted = f"{files.name}.{place}."
        draws = [each.name for each in run.files.trials() if f"{each.name}.".startswith(wanted)]
    if not draws:
        raise UsageError(f"{files.name} has started no trial {place}. `describe` lists its trials.")
    return run.trial(draws[-1] if name.isdigit() else f"{files.name}.{place}")


def _by_number(store: Store, number: int) -> tuple[RunFolder, str] | None:
    """Return the run, and the trial's index in it if the number is a trial's."""
    fitting = []
    for run in store.runs():
        with contextlib.suppress(UsageError):
            plan = run.plan()
            if 0 <= (place := number - plan.number) <= (plan.search.trials if plan.search else 0):
                fitting.append((place, run))
    if len(fitting) > 1:  # a search that was extended has outgrown the numbers kept for it
        names = " and ".join(f"{run.name}.{n}" if n else run.name for n, run in fitting)
        raise InvalidValue(f"{names} have the number {number}. Give the name.")
    place, found = fitting[0] if fitting else (0, None)
    return (found, str(place or "")) if found else None


def _find(store: Store, name: str) -> tuple[RunFolder, bool]:
    """Return the run, and True if that is exactly its name."""
    if named := run_named(store, name):
        return named, True
    alike = store.run(dns_safe(name))
    is_alike = name.isascii() and any(map(str.isalnum, name)) and alike.exists()
    return alike if is_alike else store.find(name), False


def _status_for_a_list(
    entry: RunFolder, unreachable: set[str | None], on_error: Callable[[PacelineError], None]
) -> RunStatus:
    """A cluster is asked only about runs that were last seen active, until it fails to answer."""
    last = stored_status(entry)
    if not last.state.is_active or last.cluster in unreachable:
        return last
    try:
        return Run(*_open_entry(entry)).status()
    except PacelineError as error:
        if last.cluster is None:
            raise
        if isinstance(error, Unreachable):
            unreachable.add(last.cluster)
        on_error(PacelineError(f"{entry.name} is shown as last seen: {error}"))
        return last


def _backend_at_url(url: str) -> Backend[Any]:
    from paceline.client.configure import backend_for  # needs pydantic

    return backend_for({"store": url})


def _open_entry(entry: RunFolder) -> _Opened:
    backend = backend_of(entry)
    return backend, backend.handle(entry)


def _open_stored(backend: Backend[Any], files: RunFolder) -> _Opened:
    """Open a run that was found in a backend's store. This machine may have an entry for it."""
    placement = files.read_job().get("cluster")
    if (moved := files.pointer.read()) or not placement:
        raise UsageError(f"{files.name} has moved to {moved.store if moved else 'another store'}.")
    entry = backend.local.run(files.name)
    known = entry.read_job().get("cluster") if entry.pointer.read() else None
    if known and known["id"] == placement["id"]:
        return _open_entry(entry)
    own = backend.for_stored_run(placement["settings"])
    return own, Handle(own.shared_store(to_write=False).run(files.name), None)
