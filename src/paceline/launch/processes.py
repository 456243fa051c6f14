"""Fork the launcher's children, each in its own process group, and inspect them through /proc."""

import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from paceline.common.process import signal_me_when_parent_dies

_HANDLED = (signal.SIGTERM, signal.SIGINT)

_PROC = Path("/proc")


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
        """Signal the process group. Return False if it is empty."""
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


@dataclass
class Usage:
    cpu_seconds: float = 0.0
    is_stopped: bool = False
    pids: list[int] = field(default_factory=list)


def process_usage(leaders: Collection[int]) -> dict[int, Usage] | None:
    """Return the usage of each leader's group and descendants, or None without /proc."""
    if not (_PROC / "self/stat").exists():
        return None
    stats = {pid: stat.rpartition(b")")[2].split() for pid, stat in _read_all("stat") if stat}
    usages = {leader: Usage() for leader in leaders}
    for own, fields in stats.items():
        pid = own
        while pid in stats and int(stats[pid][2]) not in usages:
            pid = int(stats[pid][1])
        if pid in stats:
            usage = usages[int(stats[pid][2])]
            usage.cpu_seconds += sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
            usage.is_stopped |= fields[0] == b"T"
            usage.pids.append(own)
    return usages


def memory_bytes(pid: int) -> int:
    """Return a process's PSS, which counts the pages that forks share once in all."""
    for name, key in (("smaps_rollup", b"\nPss:"), ("status", b"\nVmRSS:")):  # gVisor has no PSS
        with contextlib.suppress(OSError, IndexError):
            return int((_PROC / str(pid) / name).read_bytes().partition(key)[2].split()[0]) * 1024
    return 0


def kill_all_with(variable: str, prefix: str) -> None:
    """Kill each process whose `variable` starts with `prefix`, such as a nested torchrun's."""
    mark = os.fsencode(f"\0{variable}={prefix}")
    for pid, environment in _read_all("environ"):
        if mark in b"\0" + environment:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def _read_all(name: str) -> Iterator[tuple[int, bytes]]:
    for folder in _PROC.glob("[0-9]*"):
        with contextlib.suppress(OSError):
            yield int(folder.name), (folder / name).read_bytes()
