"""What a pod has measured of its ranks' pace and its resources.

It travels in the pod's presence and in its report, so it costs no request of its own.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class RankTimes:
    """One rank's totals over a stretch of whole steps, with all that came between them."""

    rank: int
    steps: int
    seconds: float
    rows: int = 0
    data_seconds: float | None = None
    """None where a wait cannot be seen, as in a plain script."""
    ranks_seconds: float | None = None
    save_seconds: float | None = None
    slack: list[float] | None = None
    """The quartiles of the share of time that it had spare, over its last laps."""


@dataclass(frozen=True)
class GpuUsage:
    device: str
    """Its index or UUID."""
    utilization: float | None
    """The share of time in which a kernel ran."""
    memory_bytes: int | None
    memory_limit: int | None


@dataclass(frozen=True)
class Resources:
    cpu_cores: float
    cpu_limit: float
    memory_bytes: int
    memory_limit: int
    gpus: list[GpuUsage] = field(default_factory=list)


@dataclass(frozen=True)
class PodUsage:
    """A presence has the latest figures. A report has the attempt's means, and peak memory."""

    ranks: list[RankTimes] = field(default_factory=list)
    resources: Resources | None = None
