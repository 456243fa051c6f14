"""Find and kill a node's processes, wherever they have moved, by a variable that they inherit."""

import contextlib
import hashlib
import os
import time

from paceline.store.runs import RunFolder

MARK_VARIABLE = "PACELINE_POD_MARK"

_ROUNDS = 10  # a process may fork while it is being killed


def run_mark(run: RunFolder) -> str:
    """Return the prefix of the marks of all the run's nodes."""
    return hashlib.sha256(os.fsencode(os.path.realpath(run.folder.path))).hexdigest()[:24]


def scratch_prefix(run: RunFolder) -> str:
    return f"paceline-{run_mark(run)[:12]}-"


def kill_marked(mark: str) -> None:
    import psutil  # not at the top, since listing runs does without it

    def is_marked(process: psutil.Process) -> bool:
        try:
            return process.environ().get(MARK_VARIABLE, "").startswith(mark)
        except (psutil.Error, OSError):
            return False

    for _ in range(_ROUNDS):
        marked = [p for p in psutil.process_iter() if is_marked(p) and p.pid != os.getpid()]
        if not marked:
            return
        for process in marked:
            with contextlib.suppress(psutil.Error):
                process.kill()
        # Not psutil.wait_procs, which would reap our children and wait for others' zombies.
        deadline = time.monotonic() + 1
        for process in marked:
            with contextlib.suppress(psutil.Error):
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.002)
