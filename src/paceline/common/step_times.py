"""Where a rank's time goes, in a memory-mapped file that its launcher reads.

It is not part of the heartbeat, which the ranks that a script starts itself all share.
"""

import ctypes
from pathlib import Path

from paceline.common.heartbeat import mapped

_PREFIX = "step-times-"
_LAPS = 64


class StepTimes(ctypes.Structure):
    """Totals since the attempt's start. A lap is a few whole steps."""

    _fields_ = (
        ("steps", ctypes.c_int64),
        ("rows", ctypes.c_int64),
        ("seconds", ctypes.c_double),
        ("data_seconds", ctypes.c_double),
        ("ranks_seconds", ctypes.c_double),
        ("save_seconds", ctypes.c_double),
        ("laps", ctypes.c_int64),
        ("slack", ctypes.c_double * _LAPS),  # the share of each of the last laps that it had spare
    )

    @classmethod
    def of(cls, rank: int, folder: Path) -> "StepTimes":
        return mapped(cls, folder / f"{_PREFIX}{rank}")

    @staticmethod
    def ranks_in(folder: Path) -> list[int]:
        return sorted(int(path.name.removeprefix(_PREFIX)) for path in folder.glob(f"{_PREFIX}*"))

    def add_lap(self, slack: float) -> None:
        self.slack[self.laps % _LAPS] = slack
        self.laps += 1

    @property
    def latest_slack(self) -> list[float]:
        return list(self.slack[: min(self.laps, _LAPS)])
