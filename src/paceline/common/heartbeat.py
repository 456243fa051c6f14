"""The heartbeat between a rank and its launcher: a few numbers in a memory-mapped file.

Writing one costs no system call, and the last values outlive a rank that is killed.
"""

import ctypes
import enum
import functools
import mmap
import os
import tempfile
from pathlib import Path
from typing import TypeVar

Struct = TypeVar("Struct", bound=ctypes.Structure)

HEARTBEAT_VARIABLE = "PACELINE_HEARTBEAT"
PEER_HAS_GONE = "another rank has closed its pipe"
"""Marks an error that only follows from another rank's. It is a message and not a class, since
torch rebuilds an exception that passes through a gradient hook as a plain RuntimeError.
"""


class Phase(enum.IntEnum):
    STARTING = 0
    OWN_LOOP = 1
    """A script without our Trainer has stepped an optimizer."""
    PREPARING = 2
    """The Trainer loads a checkpoint, opens an epoch or takes its first step."""
    TRAINING = 3
    VALIDATING = 4
    SAVING = 5
    CALLBACKS = 6
    AFTER_FIT = 7

    @property
    def in_fit(self) -> bool:
        return Phase.PREPARING <= self <= Phase.CALLBACKS


class Heartbeat(ctypes.Structure):
    _fields_ = (
        ("beats", ctypes.c_int64),
        ("phase", ctypes.c_int64),
        ("step", ctypes.c_int64),
        ("begun_step", ctypes.c_int64),  # one more than `step` while that step is under way
        ("total_steps", ctypes.c_int64),
        ("collectives", ctypes.c_int64),
        ("step_seconds", ctypes.c_double),
        ("train_seconds", ctypes.c_double),
        ("writing", ctypes.c_bool),
        ("uploading", ctypes.c_bool),
        ("preempted", ctypes.c_bool),
        ("dumps_stacks", ctypes.c_bool),
        ("from_snapshot", ctypes.c_bool),
        ("gpu_is_busy", ctypes.c_bool),
        ("is_blocked", ctypes.c_bool),
        ("is_in_debugger", ctypes.c_bool),
        ("is_exiting", ctypes.c_bool),
        ("has_read_hparams", ctypes.c_bool),
        ("is_alone", ctypes.c_bool),  # it is known never to have joined a process group
        ("was_asked_to_stop", ctypes.c_bool),  # the one field that the launcher sets
    )

    @classmethod
    def at(cls, path: Path) -> "Heartbeat":
        return mapped(cls, path)

    def beat(self, phase: Phase) -> None:
        self.phase = phase
        self.beats += 1


def mapped(kind: type[Struct], path: Path) -> Struct:
    """Return the structure that all who map this file share. A new one is all zeros."""
    with path.open("a+b") as file:
        file.truncate(ctypes.sizeof(kind))
        if hasattr(os, "posix_fallocate"):  # or a full disk would be a SIGBUS at the first write
            os.posix_fallocate(file.fileno(), 0, ctypes.sizeof(kind))
        return kind.from_buffer(mmap.mmap(file.fileno(), ctypes.sizeof(kind)))


def launchers_folder() -> Path | None:
    """Return the folder of this node's attempt, or None without a launcher."""
    path = os.environ.get(HEARTBEAT_VARIABLE)
    return Path(path).parents[1] if path and Path(path).exists() else None


def attempt_folder() -> Path:
    """Return a folder that the node's ranks share, and that the launcher removes after them."""
    return launchers_folder() or Path(tempfile.gettempdir())


@functools.cache
def own_heartbeat() -> Heartbeat:
    """Return this rank's heartbeat. Without a launcher, nobody reads it."""
    path = os.environ.get(HEARTBEAT_VARIABLE)
    return Heartbeat.at(Path(path)) if path and Path(path).exists() else Heartbeat()
