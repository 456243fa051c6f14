"""A run is alive while its controller holds a lock, which the kernel frees whatever kills it."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from paceline.store.runs import RunFolder

_CONTROLLER_LOCK = ".controller.lock"
_EDIT_LOCK = ".job.lock"


def acquire(run: RunFolder, patience: float = 0.0) -> int | None:
    """The descriptor that holds the lock. `is_held` takes it for an instant, hence `patience`."""
    descriptor = os.open(Path(run.folder.path, _CONTROLLER_LOCK), os.O_RDWR | os.O_CREAT, 0o666)
    deadline = time.monotonic() + patience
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
    """Whether the controller is on this machine, and has got the signal."""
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
