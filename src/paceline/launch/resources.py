"""Sample the CPU, memory and GPUs that a node's ranks use.

It runs in a child of the launcher, since /proc may block and NVML opens the GPU's driver.
"""

import dataclasses
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from paceline.common import hardware
from paceline.launch.nvml import Gpus
from paceline.launch.processes import memory_bytes, process_usage
from paceline.store.usage import GpuUsage, Resources

_SHORTEST_SECONDS, _LONGEST_SECONDS = 1.0, 10.0
_SHARE_OF_A_CORE, _ADVANCE_SECONDS = 0.002, 0.2
"""Reading a large process's memory is slow, so samples keep to a budget."""


class Sampled(NamedTuple):
    latest: Resources
    overall: Resources
    """The means of use, and the peaks of memory."""


class ResourceSampler:
    def __init__(self) -> None:
        """Make it as the ranks start."""
        self._launcher = os.getpid()
        self._began = self._sampled_at = self._due_at = time.monotonic()
        self._cpu_seconds: dict[int, float] = {}
        self._spent = 0.0
        self._gpus: Gpus | None = None
        self._sampled: Sampled | None = None

    def __call__(self, rank_pids: Sequence[int]) -> Sampled | None:
        now = time.monotonic()
        if now < self._due_at or not rank_pids:
            return self._sampled
        self._gpus = self._gpus or Gpus()  # only now, in the child
        before, age = time.process_time(), now - self._began
        if latest := self._sample(rank_pids, now - self._sampled_at, self._gpus):
            overall = self._sampled.overall if self._sampled else latest
            self._sampled = Sampled(latest, merged(overall, latest, (now - self._sampled_at) / age))
            self._sampled_at = now
        self._spent += time.process_time() - before
        pause = min(max(age / 4, _SHORTEST_SECONDS), _LONGEST_SECONDS)
        affordable_at = self._began + (self._spent - _ADVANCE_SECONDS) / _SHARE_OF_A_CORE
        self._due_at = max(now + pause, affordable_at)
        return self._sampled

    def _sample(self, rank_pids: Sequence[int], seconds: float, gpus: Gpus) -> Resources | None:
        usages = process_usage(rank_pids)
        if not usages or not all(usage.pids for usage in usages.values()):  # one has just ended
            return None
        before = self._cpu_seconds
        self._cpu_seconds = {pid: usage.cpu_seconds for pid, usage in usages.items()}
        used = sum(max(now - before.get(pid, 0.0), 0.0) for pid, now in self._cpu_seconds.items())
        pids = [self._launcher, *(pid for usage in usages.values() for pid in usage.pids)]
        memory = sum(map(memory_bytes, pids))
        return Resources(
            used / seconds, hardware.cpu_limit(), memory, hardware.memory_limit(), gpus.read()
        )


def merged(overall: Resources, latest: Resources, weight: float) -> Resources:
    """Add a sample, which stands for the share `weight` of all the time so far."""

    def mean(old: float, new: float) -> float:
        return old + weight * (new - old)

    def of_gpu(old: GpuUsage, new: GpuUsage) -> GpuUsage:
        use = new.utilization if old.utilization is None else old.utilization
        if use is not None and new.utilization is not None:
            use = mean(use, new.utilization)
        peak = max(old, new, key=lambda each: each.memory_bytes or 0)
        return dataclasses.replace(peak, utilization=use)

    return dataclasses.replace(
        latest,
        cpu_cores=mean(overall.cpu_cores, latest.cpu_cores),
        memory_bytes=max(overall.memory_bytes, latest.memory_bytes),
        gpus=list(map(of_gpu, overall.gpus, latest.gpus)),
    )
