"""Whether this machine has a GPU to use, found without touching its driver."""

import os
from pathlib import Path

_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def are_usable() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    return not is_hidden and any(Path(device).exists() for device in _DEVICES)
