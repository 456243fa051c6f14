"""Nameless files that processes on one host share: pipes, and the memory that holds snapshots.

A process opens the descriptors of another through /proc. So a killed job leaves nothing behind, and
the size of /dev/shm does not matter.
"""

import contextlib
import ctypes
import fcntl
import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path

SNAPSHOTS_VARIABLE = "PACELINE_SNAPSHOT_MEMORY"
_MFD_CLOEXEC = 1
_SLOTS = 2  # one stays whole while the other is overwritten

Address = tuple[str, int]


def memory_file(name: str) -> int:
    """Call libc, since conda's Python is built without `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def address_of(descriptor: int) -> Address:
    return f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino


def open_address(address: Address, flags: int) -> int:
    path, inode = address
    if Path(path).stat().st_ino != inode:  # this /proc numbers processes in another way
        raise FileNotFoundError(path)
    return os.open(path, flags)


class SnapshotMemory:
    """The launcher's end: for each of its ranks, files in memory that outlive the rank."""

    def __init__(self) -> None:
        self._files: dict[int, list[int]] = {}

    def variable_for(self, rank: int, size: int, attempt: int) -> str:
        """Return the value of the rank's `SNAPSHOTS_VARIABLE`, which is empty without memfd."""
        if rank not in self._files:
            names = ["paceline-lock", *["paceline-snapshot"] * _SLOTS]
            try:
                self._files[rank] = [memory_file(name) for name in names]
            except AttributeError:  # not Linux
                return ""
        return json.dumps([rank, size, attempt, [address_of(file) for file in self._files[rank]]])

    @property
    def is_used(self) -> bool:
        return any(os.fstat(file).st_size for files in self._files.values() for file in files)

    def release(self) -> None:
        while self._files:
            for file in self._files.popitem()[1]:
                os.ftruncate(file, 0)  # a stray child may still hold it open
                os.close(file)


@dataclass(frozen=True)
class BorrowedMemory:
    """A rank's end of the `SnapshotMemory`."""

    attempt: int
    files: list[int]
    addresses: list[Address]


@functools.cache
def borrow_snapshot_memory(rank: int, size: int) -> BorrowedMemory | None:
    """Open the memory that a launcher has lent to this rank, unless another process has it."""
    if not (text := os.environ.get(SNAPSHOTS_VARIABLE)):
        return None
    *borrower, attempt, (lock, *slots) = json.loads(text)
    if borrower == [rank, size]:
        with contextlib.suppress(OSError):
            fcntl.lockf(open_address(lock, os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
            return BorrowedMemory(attempt, [open_address(slot, os.O_RDWR) for slot in slots], slots)
    return None


# A forked child does not hold its parent's lock.
os.register_at_fork(after_in_child=borrow_snapshot_memory.cache_clear)
