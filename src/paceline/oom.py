"""Evidence that the kernel killed a process for lack of memory."""

import contextlib
from pathlib import Path


def oom_kills() -> int:
    """How often that has happened in this process's cgroup. 0 where it cannot be known."""
    for path in _counter_files():
        with contextlib.suppress(OSError, ValueError):
            for line in path.read_text().splitlines():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
    return 0


def _counter_files() -> list[Path]:
    try:
        entries = [
            line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()
        ]
    except OSError:
        return []
    files = []
    for _, controllers, group in entries:
        # Inside a container, the process's own cgroup may be mounted as the root.
        for folder in (group.lstrip("/"), ""):
            if "memory" in controllers.split(","):
                files.append(Path("/sys/fs/cgroup/memory", folder, "memory.oom_control"))
            elif not controllers:
                files.append(Path("/sys/fs/cgroup", folder, "memory.events"))
    return files
