"""Evidence of a GPU's faults, which Python's exceptions tell late or not at all."""

import re
import threading
import time
from collections.abc import Sequence

from paceline.masking import mask
from paceline.pulse import Pulse
from paceline.store.log_pump import LineSink

_ASSERTION = re.compile(
    r"([^/\s]{1,99}:\d+): .{0,2000}block: \[[\d,]+\], thread: \[[\d,]+\] (Assertion .{1,300})"
)
_NCCL_TIMEOUT = re.compile(r"OpType=(\w+).*Timeout\(ms\)=(\d+)")
_POLL_SECONDS = 0.25


class GpuOutput:
    """Passes a rank's output on, and keeps the first thing that its GPU or NCCL complained of."""

    def __init__(self, log: LineSink) -> None:
        self._log = log
        self.assertion: str | None = None
        self.timed_out: str | None = None
        """The collective, such as ALLREDUCE."""
        self.waited_seconds = 0.0

    def write(self, texts: Sequence[str]) -> None:
        for text in texts:
            if not self.assertion and "] Assertion " in text and (found := _ASSERTION.search(text)):
                self.assertion = mask(f"{found[2].rstrip('.')} ({found[1]})")
            is_timeout = not self.timed_out and "Watchdog caught collective operation" in text
            if is_timeout and (found := _NCCL_TIMEOUT.search(text)):
                self.timed_out, self.waited_seconds = found[1], int(found[2]) / 1000
        self._log.write(texts)

    def flush(self, *, at_once: bool) -> None:
        self._log.flush(at_once=at_once)


def answer_about_gpu(pulse: Pulse) -> None:
    """In a rank, once it uses CUDA: tell the launcher, if it asks, whether the GPU has work left.

    A stack cannot tell, since a stuck kernel stops Python at some later call.
    """
    import torch

    def answer() -> None:
        while not pulse.asks_about_gpu:
            time.sleep(_POLL_SECONDS)
        pulse.gpu_is_busy = True  # the query itself may never return
        has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
        used = filter(has_context, range(torch.cuda.device_count()))
        pulse.gpu_is_busy = any(is_busy(device) for device in used)
        pulse.asks_about_gpu = False

    def is_busy(device: int) -> bool:
        try:
            with torch.cuda.device(device):  # or this thread would make a context on GPU 0
                return not torch.cuda.default_stream().query()
        except RuntimeError:  # a kernel has failed, so none runs
            return False

    def start() -> None:
        pulse.uses_gpu = True
        threading.Thread(target=answer, name="gpu-watch", daemon=True).start()

    torch.cuda._lazy_call(start)
