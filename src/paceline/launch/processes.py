"""What Linux tells of a rank's processes, also of those that have left its group."""

import contextlib
import os
import signal
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

_PROC = Path("/proc")


@dataclass
class Usage:
    cpu_seconds: float = 0.0
    is_stopped: bool = False


def usage_of(leaders: Collection[int]) -> dict[int, Usage] | None:
    """Of each leader's group and descendants. None where there is no /proc."""
    if not (_PROC / "self/stat").exists():
        return None
    stats = {pid: stat.rpartition(b")")[2].split() for pid, stat in _read_all("stat") if stat}
    usages = {leader: Usage() for leader in leaders}
    for pid, fields in stats.items():
        while pid in stats and int(stats[pid][2]) not in usages:
            pid = int(stats[pid][1])
        if pid in stats:
            usage = usages[int(stats[pid][2])]
            usage.cpu_seconds += sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
            usage.is_stopped |= fields[0] == b"T"
    return usages


def kill_all_with(variable: str, prefix: str) -> None:
    """Those that were started with this environment variable, as a nested torchrun's ranks are."""
    mark = os.fsencode(f"\0{variable}={prefix}")
    for pid, environment in _read_all("environ"):
        if mark in b"\0" + environment:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def _read_all(name: str) -> Iterator[tuple[int, bytes]]:
    for folder in _PROC.glob("[0-9]*"):
        with contextlib.suppress(OSError):
            yield int(folder.name), (folder / name).read_bytes()
