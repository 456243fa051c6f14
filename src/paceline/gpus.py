"""What can be known of this machine's GPUs without touching their driver."""

import os
from pathlib import Path

_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def are_usable() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    return not is_hidden and any(Path(device).exists() for device in _DEVICES)


def is_driver_open() -> bool:
    """Whether this process has touched the driver. If so, its forks cannot use a GPU."""
    return any(os.path.realpath(file) in _DEVICES for file in Path("/proc/self/fd").iterdir())
