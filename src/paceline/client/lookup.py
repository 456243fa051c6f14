"""Find runs by their names, wherever they are."""

import contextlib
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from paceline.backends.base import Backend
from paceline.backends.host.backend import LocalBackend, stored_status
from paceline.backends.lock import run_named
from paceline.backends.trial import TrialBackend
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

if TYPE_CHECKING:
    from paceline.backends.kubernetes.pvc import Home

PathLike = str | os.PathLike[str]


def get_run(name: str | int, *, store: PathLike | None = None) -> Run:
    """By its name or its number. `NAME.3` is a trial of a search.

    A prefix that fits only one finds a run too, but that can then only be read.
    """
    name = str(name)
    if not is_remote(store):
        return _located(local_store(store), name, _backend_of)

    with store_errors():
        home = _home_at(str(store))
        return _located(home.store, name, lambda files: _backend_in(home, files))


def get_run_to_move(name: str, store: str | None) -> tuple[Run, str | None]:
    """For `resume`, whose URL says where a run of this machine should go, or else where one is."""
    if not is_remote(store):
        return get_run(name, store=store), None
    try:
        return get_run(name), store
    except UsageError:
        return get_run(name, store=store), None


def list_runs(
    store: PathLike | None = None, on_error: Callable[[PacelineError], None] = lambda _: None
) -> list[RunStatus]:
    """Oldest first. One run that cannot be read does not hide the others."""
    statuses: list[RunStatus] = []
    if is_remote(store):
        with store_errors():
            home = _home_at(str(store))
            for files in (run for run in home.store.runs() if not run.pointer.read()):
                try:
                    statuses.append(Run(_backend_in(home, files)).status())
                except PacelineError as error:
                    on_error(error)
    else:
        silent: set[str | None] = set()
        for files in local_store(store).runs():
            try:
                statuses.append(_status_for_a_list(files, silent, on_error))
            except UsageError as error:
                on_error(error)
    return sorted(statuses, key=lambda status: status.created)


def forget(name: str, *, store: PathLike | None = None) -> str:
    """Drop this machine's pointer to a run on a cluster, which is not touched. Returns its name."""
    entry, is_exact = _find(local_store(store), name)
    if not is_exact:
        raise InvalidValue(f"no run is named '{name}'. Did you mean '{entry.name}'?")
    if entry.pointer.read() is None:
        raise InvalidCall(f"{entry.name} is a local run. Leave out --forget to delete it.")
    entry.remove()
    return entry.name


def remote_store(url: str) -> Store:
    return _home_at(url).store


def is_remote(location: object) -> bool:
    return "://" in str(location) and not str(location).startswith("file://")


def local_store(location: PathLike | None) -> Store:
    if is_remote(url := Store.location(location)):
        raise InvalidValue(
            f"the store {url} is no folder on this machine, which a local run needs. For a "
            "cluster, give it by --store together with --on k8s."
        )
    return Store(url)


def _located(store: Store, name: str, backend_of: Callable[[RunFolder], Backend]) -> Run:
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
    backend, guessed_from = backend_of(files), None if is_exact else name
    if not place:
        return Run(backend, guessed_from)
    with store_errors():  # of the draws in one place, the last is the trial
        wanted, exact = f"{files.name}.{place}.", backend.files.trial(f"{files.name}.{place}")
        own = [run for run in backend.files.trials() if f"{run.name}.".startswith(wanted)]
    if not own:
        raise UsageError(f"{files.name} has started no trial {place}. `describe` lists its trials.")
    return Run(TrialBackend(backend, own[-1] if name.isdigit() else exact), guessed_from)


def _by_number(store: Store, number: int) -> tuple[RunFolder, str] | None:
    """The run, and the place of the trial if the number is that of one."""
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
    """The run, and whether that is exactly its name."""
    if named := run_named(store, name):
        return named, True
    alike = store.run(dns_safe(name))
    is_alike = name.isascii() and any(map(str.isalnum, name)) and alike.exists()
    return alike if is_alike else store.find(name), False


def _backend_of(entry: RunFolder) -> Backend:
    if (pointer := entry.pointer.read()) is None:
        return LocalBackend(entry)
    from paceline.backends.kubernetes.backend import ClusterBackend
    from paceline.backends.kubernetes.pvc import Home

    return ClusterBackend(entry.name, Home(pointer), entry)


def _status_for_a_list(
    entry: RunFolder, silent: set[str | None], on_error: Callable[[PacelineError], None]
) -> RunStatus:
    """A cluster is asked only about runs that were last seen active, until it fails to answer."""
    if entry.pointer.read() is None:
        return LocalBackend(entry).status()
    last = stored_status(entry)
    if last.state.is_active and last.cluster not in silent:
        try:
            return Run(_backend_of(entry)).status()
        except PacelineError as error:
            silent |= {last.cluster} if isinstance(error, Unreachable) else set()
            on_error(PacelineError(f"{entry.name} is shown as last seen: {error}"))
    return last


def _home_at(url: str) -> "Home":
    """A claim is looked for where the profile, or else the kubeconfig, points."""
    from paceline.backends.kubernetes.pvc import Home
    from paceline.client.profile import settings_from
    from paceline.store.runs import Pointer

    return Home(Pointer(url, settings_from({"store": url}, None, None).given()))


def _backend_in(home: "Home", files: RunFolder) -> Backend:
    from paceline.backends.kubernetes.backend import ClusterBackend
    from paceline.backends.kubernetes.pvc import Home
    from paceline.store.runs import Pointer

    placement = files.read_job().get("cluster")
    if (moved := files.pointer.read()) or not placement:
        raise UsageError(f"{files.name} has moved to {moved.store if moved else 'another store'}.")
    entry = local_store(None).run(files.name)
    if (
        entry.pointer.read()
        and (entry.read_job().get("cluster") or {}).get("id") == placement["id"]
    ):
        return _backend_of(entry)
    # Whoever sent it may have another name for the context.
    here = home.settings.given() if home.settings.claim else {"context": home.settings.context}
    pointer = Pointer(home.pointer.store, {**placement["settings"], "context": None, **here})
    return ClusterBackend(files.name, Home(pointer), None)
