"""Keep glibc from handing a step's memory back to the kernel, only to fault it in again."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT_BLOCK = 64 * 2**20  # larger ones would leave holes that raise the peak
_MOST_KEPT_BYTES = 512 * 2**20


def keep_freed_memory() -> None:
    """Unless the user has tuned the allocator. With another allocator, it does nothing."""
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    is_tuned |= "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if is_tuned or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    if not mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK):
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK // 2)  # the most that an older glibc takes
    mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT_BYTES)
