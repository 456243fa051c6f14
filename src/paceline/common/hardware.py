"""This machine's cores, memory, network and GPUs, read without touching a GPU driver."""

import contextlib
import fcntl
import ipaddress
import os
import socket
from collections.abc import Iterator
from pathlib import Path

_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_SIOCGIFADDR = 0x8915

# The files of a limit and of its use, and the key of the cache that the kernel would give up.
_CGROUP_VERSIONS = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def has_gpus_here() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    return not is_hidden and any(Path(device).exists() for device in _DEVICES)


def is_gpu_driver_open() -> bool:
    """Return True if this process has opened the driver. If so, its forks cannot use a GPU."""
    return any(os.path.realpath(file) in _DEVICES for file in Path("/proc/self/fd").iterdir())


def oom_kills() -> int:
    """Count the OOM kills in this process's cgroup. Return 0 where that cannot be known."""
    for folder in _cgroups(Path("/")):
        for name in ("memory.events", "memory.oom_control"):
            with contextlib.suppress(OSError, LookupError, ValueError):
                return _table(folder / name)["oom_kill"]
    return 0


def available_bytes(root: Path = Path("/")) -> int:
    """Return the memory that this process can still take, on the machine and in its cgroups."""
    amounts = []
    with contextlib.suppress(OSError, LookupError, ValueError):
        amounts.append(_table(root / "proc/meminfo")["MemAvailable:"] * 1024)
    for folder in _cgroups(root):
        for limit, used, cache in _CGROUP_VERSIONS:
            with contextlib.suppress(OSError, LookupError, ValueError):  # a limit may be "max"
                free = int((folder / limit).read_text()) - int((folder / used).read_text())
                amounts.append(free + _table(folder / "memory.stat")[cache])
    return min(amounts, default=0)


def memory_limit(root: Path = Path("/")) -> int:
    """Return the most memory that this process's cgroups and the machine allow, or 0 if unknown."""
    limits = []
    with contextlib.suppress(OSError, LookupError, ValueError):
        limits.append(_table(root / "proc/meminfo")["MemTotal:"] * 1024)
    for folder in _cgroups(root):
        for limit, _, _ in _CGROUP_VERSIONS:
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((folder / limit).read_text()))
    return min(limits, default=0)


def cpu_limit(root: Path = Path("/")) -> float:
    """Return the cores that this process may use, within its cgroups' quotas."""
    limits = [float(usable_cores())]
    for folder in _cgroups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no quota is "max", or -1
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                limits.append(int(quota) / int(period))
    return min(limit for limit in limits if limit > 0)


def _cgroups(root: Path, controller: str = "memory") -> Iterator[Path]:
    """Yield the cgroups, innermost first. A container may see its own as the top one."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            top = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(os.path.relpath(group, "/"))
            yield from (top / folder for folder in (own, *own.parents))


def _table(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, path.read_text().splitlines())}


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def gpu_devices() -> list[str]:
    present = [str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return present if chosen is None or not present else list(filter(None, chosen.split(",")))


def interface_with(address: str) -> str | None:
    """Return the name of the Linux network interface that has this address, or None."""
    with contextlib.suppress(OSError, ValueError):
        wanted = ipaddress.ip_address(address)
        if wanted.version == 6:
            rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
            return next((row[-1] for row in rows if row[0] == wanted.packed.hex()), None)
        with socket.socket() as probe:
            for _, name in socket.if_nameindex():
                with contextlib.suppress(OSError):  # it has no address
                    reply = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                    if reply[20:24] == wanted.packed:
                        return name
    return None
