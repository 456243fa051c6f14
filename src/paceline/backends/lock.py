"""The lock on a run's folder. One command at a time starts or changes a run.

A local run is alive while its controller holds the lock, which the kernel frees on any exit.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from paceline.backends import strays
from paceline.errors import InvalidCall, InvalidValue, UsageError
from paceline.job.names import names_for, with_suffixes
from paceline.job.status import RunStatus
from paceline.store.runs import RunFolder, Store

_CONTROLLER_LOCK = ".controller.lock"
_EDIT_LOCK = ".job.lock"

TO_RESUME = "`paceline logs -f` follows it, and `paceline stop` stops it"
TO_REMOVE = "Stop it first, or pass --force"

_LOCK_TIMEOUT = 2.0


def acquire(run: RunFolder, timeout: float = 0.0) -> int | None:
    """Return a descriptor that holds the lock. `is_held` takes it briefly, hence `timeout`."""
    descriptor = os.open(Path(run.folder.path, _CONTROLLER_LOCK), os.O_RDWR | os.O_CREAT, 0o666)
    deadline = time.monotonic() + timeout
    while not _try_lock(descriptor, fcntl.LOCK_EX):
        if time.monotonic() >= deadline:
            os.close(descriptor)
            return None
        time.sleep(0.01)
    return descriptor


def is_held(run: RunFolder) -> bool:
    try:
        with Path(run.folder.path, _CONTROLLER_LOCK).open("rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def note_holder(descriptor: int, pid: int) -> None:
    os.pwrite(descriptor, b"%10d" % pid, 0)


def signal_holder(run: RunFolder, number: int) -> bool:
    """Signal the controller. Return False if it is not running on this machine."""
    import psutil

    with contextlib.suppress(psutil.Error, OSError, ValueError):
        controller = psutil.Process(int(run.folder.read(_CONTROLLER_LOCK) or b""))
        if Path(controller.cwd()).samefile(run.folder.path):
            controller.send_signal(number)
            return True
    return False


@contextlib.contextmanager
def editing_job(run: RunFolder) -> Iterator[None]:
    with Path(run.folder.path, _EDIT_LOCK).open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def run_named(store: Store, name: str) -> RunFolder | None:
    """Return the run that has exactly this name, or was given it."""
    for run in map(store.run, names_for(name)):
        with contextlib.suppress(UsageError):
            if run.exists() and (run.name == name or run.read_job().get("given_name") == name):
                return run
    return None


@contextlib.contextmanager
def new_run(
    store: Store, name: str, given: str | None, is_free: Callable[[str], bool] = lambda _: True
) -> Iterator[tuple[RunFolder, int]]:
    """Create a run's folder and yield it with its lock. If the block fails, nothing is left.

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
        if (held := acquire(run)) is None:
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
    check_at_rest(status, remedy)
    if (held := acquire(run, _LOCK_TIMEOUT)) is None:
        raise InvalidCall(f"{run.name} is still active. {remedy}.")
    with os.fdopen(held):
        # A controller that got SIGKILL could not clean up.
        strays.kill_marked(strays.run_mark(run))
        for scratch in Path(tempfile.gettempdir()).glob(f"{strays.scratch_prefix(run)}*"):
            shutil.rmtree(scratch, ignore_errors=True)
        yield held
