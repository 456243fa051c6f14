"""A lock for code that runs in the user's process, which may have threads and may fork."""

import contextlib
import fcntl
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other threads and processes out of the block."""
    with _thread_lock(path, os.getpid()), path.open("w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)  # not flock, which a forked loader worker would share
        yield


@functools.cache
def _thread_lock(path: Path, pid: int) -> "threading.RLock":
    """Reentrant, since a finalizer or a signal handler may run inside the block."""
    return threading.RLock()
