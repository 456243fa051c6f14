"""Words for how a process ended, and Ctrl-C where it must be prompt."""

import contextlib
import signal
import threading
from collections.abc import Iterator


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
    """As a shell or a kubelet gives it: 128 plus the number of a signal."""
    return 128 - exit_code if exit_code < 0 else exit_code


def describe_exit(exit_code: int, out_of_memory: bool = False) -> str:
    """`exit_code` is negative for a signal."""
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    reason = " (out of memory: the kernel's OOM killer struck)" if out_of_memory else ""
    return f"was killed by {signal_name(-exit_code)}{reason}"
