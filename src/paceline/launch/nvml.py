"""The use and memory of NVIDIA GPUs. This opens the driver, so a launcher leaves it to a child."""

import ctypes
import os

from paceline.store.usage import GpuUsage

_LIBRARY = "libnvidia-ml.so.1"
_SUCCESS = 0


class _Utilization(ctypes.Structure):
    _fields_ = (("gpu", ctypes.c_uint), ("memory", ctypes.c_uint))


class _Memory(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_ulonglong) for name in ("total", "free", "used"))


class Gpus:
    """Those that CUDA_VISIBLE_DEVICES leaves to this node. Without NVML there are none."""

    def __init__(self, library: str = _LIBRARY) -> None:
        self._handles: dict[str, ctypes.c_void_p] = {}
        chosen, count = os.environ.get("CUDA_VISIBLE_DEVICES"), ctypes.c_uint()
        if chosen == "":
            return
        try:
            self._nvml = ctypes.CDLL(library)
        except OSError:
            return
        if not (self._call("nvmlInit_v2") and self._call("nvmlDeviceGetCount_v2", count)):
            return
        for device in map(str.strip, chosen.split(",")) if chosen else map(str, range(count.value)):
            kind, key = ("Index_v2", int(device)) if device.isdigit() else ("UUID", device.encode())
            if self._call(f"nvmlDeviceGetHandleBy{kind}", handle := ctypes.c_void_p(), key):
                self._handles[device] = handle

    def read(self) -> list[GpuUsage]:
        return [self._read(device, handle) for device, handle in self._handles.items()]

    def _read(self, device: str, handle: ctypes.c_void_p) -> GpuUsage:
        rates, memory = _Utilization(), _Memory()
        has_rates = self._call("nvmlDeviceGetUtilizationRates", rates, handle)  # MIG has none
        has_memory = self._call("nvmlDeviceGetMemoryInfo", memory, handle)
        used, total = (memory.used, memory.total) if has_memory else (None, None)
        return GpuUsage(device, rates.gpu / 100 if has_rates else None, used, total)

    def _call(
        self,
        name: str,
        result: ctypes.Structure | ctypes.c_uint | ctypes.c_void_p | None = None,
        *given: object,
    ) -> bool:
        """NVML takes a pointer to the result last. Return True if it has filled that in."""
        function = getattr(self._nvml, name, None)
        arguments = given if result is None else (*given, ctypes.byref(result))
        return function is not None and function(*arguments) == _SUCCESS
