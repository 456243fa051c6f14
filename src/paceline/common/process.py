"""Processes: how one ended, Ctrl-C, and dying with the parent."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping

LIFELINE_VARIABLE = "PACELINE_LIFELINE"
FIRST_SIGNAL_STATUS = 128
OUT_OF_MEMORY = "out of memory: the kernel's OOM killer struck"
_PR_SET_PDEATHSIG = 1


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Inside, Ctrl-C raises KeyboardInterrupt, whoever has taken it over."""
    is_main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGINT, signal.default_int_handler) if is_main else None
    try:
        yield
    finally:
        if before is not None:
            signal.signal(signal.SIGINT, before)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def as_status(exit_code: int) -> int:
    """Return the status as a shell or a kubelet gives it: 128 plus the number of a signal."""
    return FIRST_SIGNAL_STATUS - exit_code if exit_code < 0 else exit_code


def describe_exit(exit_code: int, out_of_memory: bool = False) -> str:
    """`exit_code` is negative for a signal."""
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    reason = f" ({OUT_OF_MEMORY})" if out_of_memory else ""
    return f"was killed by {signal_name(-exit_code)}{reason}"


def signal_me_when_parent_dies(number: int) -> None:
    """Ask the kernel for a signal when the parent dies. This does nothing outside Linux."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


def when_parent_dies(action: Callable[[], object]) -> None:
    """Call `action` from a thread once the pipe that the parent has passed, if any, is closed."""
    if (read_end := os.environ.pop(LIFELINE_VARIABLE, None)) is None:
        return
    os.set_inheritable(int(read_end), False)

    def watch() -> None:
        os.read(int(read_end), 1)
        action()

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def python_path(environment: Mapping[str, str]) -> list[str]:
    """Return the entries of PYTHONPATH, without empty ones."""
    return list(filter(None, environment.get("PYTHONPATH", "").split(os.pathsep)))
