"""Evidence of a GPU's faults, which Python's exceptions tell late or not at all."""

import re
import time
from collections.abc import Sequence

from paceline.common.redaction import mask
from paceline.store.log_pump import LineSink

_ASSERTION = re.compile(
    r"([^/\s]{1,99}:\d+): .{0,2000}block: \[[\d,]+\], thread: \[[\d,]+\] (Assertion .{1,300})"
)
_NCCL_TIMEOUT = re.compile(r"OpType=(\w+).*Timeout\(ms\)=(\d+)")


class GpuOutput:
    """Passes a rank's output on, and keeps the first thing that its GPU or NCCL complained of."""

    def __init__(self, log: LineSink) -> None:
        self._log = log
        self.assertion: str | None = None
        self.timed_out: str | None = None
        """The collective, such as ALLREDUCE."""
        self.waited_seconds = self.written_at = 0.0

    def write(self, texts: Sequence[str]) -> None:
        self.written_at = time.monotonic()
        for text in texts:
            if not self.assertion and "] Assertion " in text and (found := _ASSERTION.search(text)):
                self.assertion = mask(f"{found[2].rstrip('.')} ({found[1]})")
            is_timeout = not self.timed_out and "Watchdog caught collective operation" in text
            if is_timeout and (found := _NCCL_TIMEOUT.search(text)):
                self.timed_out, self.waited_seconds = found[1], int(found[2]) / 1000
        self._log.write(texts)

    def show(self, texts: Sequence[str]) -> None:
        self.written_at = time.monotonic()
        self._log.show(texts)

    def flush(self, *, at_once: bool) -> None:
        self._log.flush(at_once=at_once)
