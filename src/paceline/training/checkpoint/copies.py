"""Copy a state's tensors into a slot, with as short a stall of training as can be.

On the CPU that is a plain copy. On CUDA the host never waits. What a forward pass may change is
copied ahead of it, on the training stream. Weights and optimizer state stand still until the next
optimizer step, so they are copied on a side stream, and only that step waits for them.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from paceline.training.checkpoint.slots import Layout, Memory, Place, Slot
from paceline.training.console import notice

_THREADS = 4
_BYTES_FOR_A_THREAD, _BYTES_WORTH_THREADS = 2**20, 32 * 2**20
_BYTES_WORTH_A_SIDE_STREAM = 64 * 2**20
_MOST_GROUPS = 16
_WITH_A_NORM = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_RELAXED_CAPTURE = 2

Pairs = list[tuple[torch.Tensor, torch.Tensor]]
"""Each target, and its source."""

_ahead_of_next_step: list["Copy"] = []


class Copy:
    """One copy of a state. Making it starts the copy, and any thread may call `finish`."""

    def __init__(
        self,
        layout: Layout,
        memory: Memory,
        device: torch.device,
        still: Container[int],
        is_probe: bool = False,
    ) -> None:
        """`still` has the addresses of the tensors that only an optimizer should change."""
        self._device = device
        self._spans: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        self._groups: list[Pairs] = []
        self._is_enqueued = threading.Event()
        pairs = [(memory.view(place), source) for place, source in layout.sources]
        is_async = memory.is_pinned
        _copy_now([pair for pair in pairs if not is_async or pair[1].device != device])
        if is_async:
            self._enqueue([pair for pair in pairs if pair[1].device == device], still, is_probe)
        if self._groups and not is_probe:
            _hook_optimizers()
            _ahead_of_next_step[:] = [self]

    @property
    def is_async(self) -> bool:
        return bool(self._spans)

    @property
    def uses_side_stream(self) -> bool:
        return bool(self._groups)

    @property
    def gpu_seconds(self) -> float:
        """How long it has held up the training stream."""
        milliseconds = (start.elapsed_time(end) for start, end in self._spans if end.query())
        return float(sum(milliseconds)) / 1000

    def wait_for_training_stream(self) -> None:
        """Wait until all but the `still` tensors have arrived."""
        if self._spans:
            self._spans[0][1].synchronize()

    def finish(self) -> bool:
        """Wait for all tensors. Return False if a `still` one changed while it was copied."""
        if not self._groups:
            self.wait_for_training_stream()
            return True
        try:
            with torch.cuda.stream(stream := _side_stream(self._device)):
                stream.wait_event(self._spans[0][1])
                norms = []
                for group in self._groups:
                    for target, source in group:
                        target.copy_(source, non_blocking=True)
                    norms.append(_norms(group))
                is_same = (torch.cat(norms) == self._norms).all().to("cpu", non_blocking=True)
                self._arrived.record(stream)
        finally:
            self.release_training()
        self._arrived.synchronize()
        for group in self._groups:
            group.clear()
        return bool(is_same)

    def release_training(self) -> None:
        self._is_enqueued.set()

    def _enqueue(self, pairs: Pairs, still: Container[int], is_probe: bool) -> None:
        later = [p for p in pairs if p[1].data_ptr() in still and p[1].dtype in _WITH_A_NORM]
        if not is_probe and sum(p[1].nbytes for p in later) < _BYTES_WORTH_A_SIDE_STREAM:
            later = []
        with self._on_training_stream():
            for target, source in _without(pairs, later):
                target.copy_(source, non_blocking=True)
            if later:
                # Scripts do change weights outside the optimizer, often through `.data`, which
                # leaves no trace on the host. The norms before and after the copy tell.
                self._groups = _in_groups(later)
                self._norms = torch.cat([_norms(group) for group in self._groups])
                self._arrived = torch.cuda.Event(blocking=True)

    def _hold_back_training(self) -> None:
        self._is_enqueued.wait()
        with self._on_training_stream() as stream:
            stream.wait_event(self._arrived)

    @contextlib.contextmanager
    def _on_training_stream(self) -> Iterator[torch.cuda.Stream]:
        stream = torch.cuda.current_stream(self._device)
        start, end = (torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(2))
        start.record(stream)
        yield stream
        end.record(stream)
        self._spans.append((start, end))


@functools.cache
def can_copy_ahead(device: torch.device) -> bool:
    """Try an asynchronous copy: the driver may refuse to pin memory, as in some sandboxes."""
    if device.type != "cuda":
        return False
    try:
        layout, slot = Layout(), Slot()
        probes = [torch.arange(64, dtype=dtype, device=device) for dtype in _WITH_A_NORM]
        ahead = torch.arange(64, device=device)
        places = [layout.place(tensor) for tensor in (*probes, ahead)]
        memory = slot.grow(layout.size, pin=True)
        copy = Copy(layout, memory, device, {probe.data_ptr() for probe in probes}, is_probe=True)
        if copy.finish() and copy.uses_side_stream:
            values = [memory.view(place).tolist() for place in places if isinstance(place, Place)]
            if values == [list(range(64))] * len(places):
                return True
        why = "the check did not pass"
    except (RuntimeError, TypeError) as error:
        why = str(error).partition("\n")[0]
    notice(f"copies from the GPU cannot run beside training here ({why}), so saves stall it.")
    return False


def enter_background_thread(device: torch.device) -> None:
    """Select the rank's GPU, and keep this thread's calls from breaking a CUDA graph's capture."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        with contextlib.suppress(OSError):  # not NVIDIA's
            mode = ctypes.c_int(_RELAXED_CAPTURE)
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def _copy_now(pairs: Pairs) -> None:
    # Another thread would not follow this one's CUDA stream.
    on_cpu = [pair for pair in pairs if pair[1].is_cpu and pair[1].nbytes >= _BYTES_FOR_A_THREAD]
    if sum(source.nbytes for _, source in on_cpu) >= _BYTES_WORTH_THREADS:
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(lambda pair: pair[0].copy_(pair[1]), on_cpu))
        pairs = _without(pairs, on_cpu)
    for target, source in pairs:
        target.copy_(source)


def _without(pairs: Pairs, others: Pairs) -> Pairs:
    left_out = set(map(id, others))
    return [pair for pair in pairs if id(pair) not in left_out]


def _in_groups(pairs: Pairs) -> list[Pairs]:
    """Split into groups that are each checked at once, to catch a change that is later undone."""
    most = sum(source.nbytes for _, source in pairs) / _MOST_GROUPS
    groups: list[Pairs] = []
    for dtype in _WITH_A_NORM:
        size = most
        for pair in (pair for pair in pairs if pair[1].dtype is dtype):
            if size >= most:
                groups.append([])
                size = 0
            groups[-1].append(pair)
            size += pair[1].nbytes
    return groups


def _norms(pairs: Pairs) -> torch.Tensor:
    """Return each source's norm as bits, so that a NaN equals itself."""
    norms = torch._foreach_norm([source for _, source in pairs], 1, dtype=torch.float64)
    return torch.stack(norms).view(torch.int64)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_optimizer_step))


def _before_optimizer_step(*_: object) -> None:
    if _ahead_of_next_step and not torch.cuda.is_current_stream_capturing():
        _ahead_of_next_step.pop()._hold_back_training()
