"""A forked child of the launcher, with a process group of its own."""

import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable

from paceline.common.process import signal_me_when_parent_dies

_HANDLED = (signal.SIGTERM, signal.SIGINT)


class Child:
    def __init__(self, body: Callable[[], object], output: int) -> None:
        """Run `body` in a new process that prints to `output`, which is closed here."""
        parent = os.getpid()
        sys.stdout.flush()
        sys.stderr.flush()
        # Until the child has dropped the launcher's handlers, it must not take a signal.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
        self.pid = os.fork()
        if self.pid == 0:
            try:
                _detach(parent, output)
                signal.pthread_sigmask(signal.SIG_SETMASK, before)
                body()
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        with contextlib.suppress(OSError):
            os.setpgid(self.pid, self.pid)  # the child does too; whichever comes first
        os.close(output)
        self.exit_code: int | None = None
        self.exited_at: float | None = None

    def poll(self) -> int | None:
        if self.exit_code is None:
            self._reap(os.WNOHANG)
        return self.exit_code

    def signal_group(self, number: int) -> bool:
        """Whether anyone was there to take it."""
        try:
            os.killpg(self.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    def kill(self) -> None:
        self.signal_group(signal.SIGKILL)
        if self.exit_code is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)  # it may have left its group

    def wait(self) -> None:
        if self.exit_code is None:
            self._reap(0)

    def _reap(self, flags: int) -> None:
        pid, status = os.waitpid(self.pid, flags)
        if pid:
            self.exit_code, self.exited_at = os.waitstatus_to_exitcode(status), time.time()


def _detach(parent: int, output: int) -> None:
    os.setpgid(0, 0)
    signal_me_when_parent_dies(signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
