"""Tie a process to its parent with a pipe, which closes even when the parent gets SIGKILL."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable

LIFELINE_VARIABLE = "PACELINE_LIFELINE"
_PR_SET_PDEATHSIG = 1


def signal_me_when_parent_dies(number: int) -> None:
    """Without a pipe or a thread, where the system offers it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


def when_cut(read_end: int, action: Callable[[], object]) -> None:
    """Call `action`, from a thread, once every write end of the pipe is closed."""

    def watch() -> None:
        os.read(read_end, 1)
        action()

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def when_parent_dies(action: Callable[[], object]) -> None:
    """Watch the pipe that the parent named in the environment, if it named one."""
    read_end = os.environ.pop(LIFELINE_VARIABLE, None)
    if read_end is not None:
        os.set_inheritable(int(read_end), False)
        when_cut(int(read_end), action)
