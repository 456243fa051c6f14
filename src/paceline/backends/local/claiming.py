"""Take a run's folder on this machine, so that no other command starts or changes it meanwhile."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from paceline.backends.local import lock
from paceline.backends.status import RunStatus
from paceline.errors import InvalidCall, InvalidValue, UsageError
from paceline.job.names import names_for, with_suffixes
from paceline.store.runs import RunFolder, Store

TO_RESUME = "`paceline logs -f` follows it, and `paceline stop` stops it"
TO_REMOVE = "Stop it first, or pass --force"

_LOCK_PATIENCE = 2.0


def run_named(store: Store, name: str) -> RunFolder | None:
    """The run that has exactly this name, or was given it."""
    for run in map(store.run, names_for(name)):
        with contextlib.suppress(UsageError):
            if run.exists() and (run.name == name or run.read_job().get("given_name") == name):
                return run
    return None


@contextlib.contextmanager
def new_run(
    store: Store, name: str, given: str | None, is_free: Callable[[str], bool] = lambda _: True
) -> Iterator[tuple[RunFolder, int]]:
    """A run's folder and its lock. If the block fails, nothing of the run is left.

    A name that the user has `given` is refused if it is in use. Otherwise `name` gets a suffix.
    """
    candidates = with_suffixes(name) if given is None else iter(names_for(given))
    if given is not None and (taken := run_named(store, given)):
        name, candidates = taken.name, iter(())
    for candidate in candidates:
        run = store.run(candidate)
        if run.exists() or not is_free(candidate):
            continue
        store.make_folder_of(run)
        if (held := lock.acquire(run)) is None:
            continue
        with os.fdopen(held):
            if run.exists():
                continue
            try:
                for leftover in run.folder.names():  # of a run that was cut off half made
                    path = Path(run.folder.path, leftover)
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
                yield run, held
            except BaseException:
                run.folder.remove()
                raise
            return
    if not store.run(name).exists():
        raise InvalidValue(f"the name {name} is in use elsewhere. Choose another --name.")
    raise InvalidValue(
        f"a run named {name} exists. Choose another --name, go on with it by `paceline resume "
        f"{name}`, or remove it with `paceline rm {name}`."
    )


def check_at_rest(status: RunStatus, remedy: str) -> None:
    if status.state.is_active:
        raise InvalidCall(f"{status.name} is still active. {remedy}.")


@contextlib.contextmanager
def at_rest(run: RunFolder, status: RunStatus, remedy: str) -> Iterator[int]:
    from paceline.backends.local import strays

    check_at_rest(status, remedy)
    if (held := lock.acquire(run, _LOCK_PATIENCE)) is None:
        raise InvalidCall(f"{run.name} is still active. {remedy}.")
    with os.fdopen(held):
        # A controller that got SIGKILL could not clean up.
        strays.kill_marked(strays.run_mark(run))
        for scratch in Path(tempfile.gettempdir()).glob(f"{strays.scratch_prefix(run)}*"):
            shutil.rmtree(scratch, ignore_errors=True)
        yield held
