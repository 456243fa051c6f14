"""Find a pod's processes by a variable that they inherit, wherever they have moved."""

import contextlib
import hashlib
import os
import time

import psutil

from paceline.store.runs import RunFolder

MARK_VARIABLE = "PACELINE_POD_MARK"

_ROUNDS = 10  # a process may fork while it is being killed


def run_mark(run: RunFolder) -> str:
    """What the marks of all the run's pods start with."""
    return hashlib.sha256(os.fsencode(os.path.realpath(run.folder.path))).hexdigest()[:24]


def scratch_prefix(run: RunFolder) -> str:
    return f"paceline-{run_mark(run)[:12]}-"


def kill_marked(mark: str) -> None:
    for _ in range(_ROUNDS):
        marked = [process for process in psutil.process_iter() if _has_mark(process, mark)]
        if not marked:
            return
        for process in marked:
            with contextlib.suppress(psutil.Error):
                process.kill()
        _wait_until_dead(marked)


def _has_mark(process: psutil.Process, mark: str) -> bool:
    try:
        is_marked = process.environ().get(MARK_VARIABLE, "").startswith(mark)
    except (psutil.Error, OSError):
        return False
    return is_marked and process.pid != os.getpid()


def _wait_until_dead(processes: list[psutil.Process]) -> None:
    """Not psutil.wait_procs, which would reap our children and wait on others' zombies."""
    deadline = time.monotonic() + 1
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.002)
