"""Snapshots: frequent copies of the training state, in memory that outlives the rank.

Each rank has two slots of its launcher's. The ranks overwrite the older only once all of them have
sealed the newer, so a kill at any moment leaves a snapshot that the whole group has. A checkpoint
is written from such a copy too. Where there are no snapshots, it gets one slot of the rank's own.
"""

import collections
import contextlib
import functools
import mmap
import os
import statistics
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from paceline.common.console import byte_size, tell
from paceline.common.hardware import available_bytes
from paceline.common.heartbeat import own_heartbeat
from paceline.common.shared_files import borrow_snapshot_memory, open_address
from paceline.common.tensor_files import local_part
from paceline.errors import InvalidType
from paceline.store.checkpoints import CheckpointManifest
from paceline.training.checkpoint.copies import Copy, can_copy_ahead, enter_background_thread
from paceline.training.checkpoint.portable import freeze, leaves, mapped
from paceline.training.checkpoint.slots import Layout, Memory, Place, Slot
from paceline.training.console import notice
from paceline.training.replica import Replica

T = TypeVar("T")

_SHORTEST_INTERVAL = 0.2
_COSTS_REMEMBERED = 5
_SPARE_SHARE, _SPARE_BYTES = 1 / 32, 2**20  # for small tensors that come and go


@dataclass(frozen=True)
class SnapshotInfo:
    """What a resume needs to know of a snapshot before it loads it."""

    manifest: CheckpointManifest
    after: str | None
    """The newest checkpoint's id. If the store has another, the snapshot is out of date."""
    is_saved: bool
    """That checkpoint is of this step."""
    seconds_since_save: float


@dataclass(frozen=True)
class Snapshot:
    """The index of a slot."""

    serial: tuple[int, int]
    """The attempt, and the count within its fit. It is the same on all ranks."""
    info: SnapshotInfo
    state: dict[str, Any]
    """The frozen state, with a `Place` for each tensor."""
    size: int
    checksum: list[int]


@dataclass(frozen=True)
class Frozen:
    """A state whose tensors lie in a slot."""

    state: dict[str, Any]
    memory: Memory

    def views(self, part: Any) -> Any:
        """Fill `part` with views of its tensors, which last until the slot is overwritten."""
        view = self.memory.view
        return mapped(part, lambda leaf, _: view(leaf) if isinstance(leaf, Place) else leaf)

    def copies(self, part: Any, device: torch.device) -> Any:
        """Fill `part` with copies of its tensors. Those that came from a GPU go to `device`."""

        @functools.cache
        def copy(place: Place) -> torch.Tensor:
            return self.memory.view(place).to(device if place.on_gpu else "cpu", copy=True)

        return mapped(part, lambda leaf, _: copy(leaf) if isinstance(leaf, Place) else leaf)


@dataclass(frozen=True)
class OpenedSnapshot:
    info: SnapshotInfo
    own: Frozen
    chiefs: Frozen


@dataclass(frozen=True)
class Staged:
    frozen: Frozen
    copy: Copy
    is_valid: "Future[bool]"
    """Resolves to True if the copy is not torn, and its weights are finite."""


class Snapshots:
    """The snapshots of one training. Every rank calls the collectives at the same steps."""

    def __init__(self, replica: Replica) -> None:
        self._replica, self._device = replica, replica.device
        distributed = self._distributed = replica.distributed
        self._borrowed = borrow_snapshot_memory(distributed.rank, distributed.size)
        if _borrowers:  # a loop inside another
            self._borrowed = None
        if self._borrowed:
            _borrowers.add(self)
        self._slots = list(map(_slot_in, self._borrowed.files)) if self._borrowed else [Slot()]
        self._turn = self._count = 0
        self._is_sealed = False
        self._being_tried: Slot | None = None
        self._work: Future[Any] = _done(None)
        self._last_copy: Copy | None = None
        self._costs = collections.deque([0.0], _COSTS_REMEMBERED)
        self._taken_at = time.monotonic()
        self._side_stream_is_safe: bool | None = None
        self._buffers_with_nan: set[str] = set()
        self.divergence: str | None = None
        """What the last copy has shown to be wrong with the weights."""

    def is_due(self, share_of_time: float) -> bool:
        if self._borrowed is None or not self._work.done():
            return False
        waited = time.monotonic() - self._taken_at
        if waited < _SHORTEST_INTERVAL:
            return False
        if self._last_copy:
            self._costs[-1] += self._last_copy.gpu_seconds
            self._last_copy = None
        return waited >= statistics.median_low(self._costs) / share_of_time

    def find(self, choose: Callable[[list[SnapshotInfo]], list[bool]]) -> OpenedSnapshot | None:
        """A collective: open the newest whole snapshot that all ranks have and `choose` accepts."""
        own: dict[tuple[int, tuple[int, int]], tuple[int, Snapshot]] = {}
        for number, slot in enumerate(self._slots if self._borrowed else ()):
            if snapshot := slot.read_index():
                own[snapshot.info.manifest.fit, snapshot.serial] = number, snapshot
        common = sorted(set(own).intersection(*self._distributed.allgather(set(own))), reverse=True)
        chosen = choose([own[key][1].info for key in common]) if common else []
        for key, is_chosen in zip(common, chosen, strict=True):
            number, snapshot = own[key]
            if is_chosen and (found := self._open(number, snapshot)):
                own_heartbeat().from_snapshot = True
                self._turn, self._being_tried = 1 - number, self._slots[number]
                return found
        return None

    def note_start(self) -> None:
        """Note the buffers that start with a NaN, which then is no sign of divergence."""
        self._buffers_with_nan = {name for name, buffer in self._buffers() if buffer.isnan().any()}

    def note_step(self) -> None:
        """Mark the snapshot that training began from as good, now that a step has run."""
        if self._being_tried:
            self._being_tried.mark_as_tried(False)
            self._being_tried = None

    def take(
        self,
        state: Callable[[], dict[str, Any]],
        info: SnapshotInfo,
        *,
        is_checkpoint: bool = False,
        may_overlap: bool = True,
    ) -> Staged | None:
        """A collective: copy the state. A mere snapshot is skipped while its memory is not ready.

        `may_overlap` says that a training step comes next, and may run beside the copy.
        """
        self._work.result()
        began, layout = time.monotonic(), Layout()
        try:
            frozen = freeze(state(), layout.place)
        except InvalidType:  # such as an odd metric, which may be gone by the next checkpoint
            if is_checkpoint:
                raise
            frozen = None
        seconds = time.monotonic() - began
        staged = None
        if self._choose_slot(layout.size, wait=is_checkpoint) and frozen is not None:
            began, is_safe = time.monotonic(), self._side_stream_is_safe
            # A checkpoint does not try out the side stream, since a torn copy would put it off.
            may_overlap &= is_safe is True or (is_safe is None and not is_checkpoint)
            staged = self._fill_slot(frozen, layout, info, may_overlap, is_checkpoint)
            seconds += time.monotonic() - began
        if staged or frozen is None:
            self._costs.append(seconds)
            self._taken_at, self._last_copy = time.monotonic(), staged.copy if staged else None
        return staged

    def turn_off(self) -> None:
        """Give the launcher's memory back."""
        for slot in self._slots:
            slot.release()
        self._borrowed, self._being_tried, self._slots = None, None, [Slot()]

    def close(self) -> None:
        """Leave the slots to the next training. What is sealed stays."""
        self._work.exception()  # only waits: the loop has met a GPU's error itself
        _borrowers.discard(self)

    @property
    def _slot(self) -> Slot:
        return self._slots[self._turn % len(self._slots)]

    def _buffers(self) -> list[tuple[str, torch.Tensor]]:
        named = (each for model in self._replica.models for each in model.named_buffers())
        return [(name, b) for name, b in named if _is_dense(b) and b.is_floating_point()]

    def _choose_slot(self, size: int, wait: bool) -> bool:
        """A collective: pick the slot to overwrite, and return True if it has room."""
        sealed, sizes = zip(
            *self._distributed.allgather_numbers([self._is_sealed, size]), strict=True
        )
        self._turn = 1 - self._turn if all(sealed) else self._turn
        self._is_sealed, self._count = False, self._count + 1
        on_node = sum(sizes[rank] for rank in self._distributed.node_ranks)
        while size > self._slot.capacity:
            self._work = self._in_background(lambda: self._make_room(size, size / on_node))
            if not wait:
                return False
            self._work.result()
        return True

    def _make_room(self, size: int, share_of_node: float) -> None:
        """Grow the slots, or turn snapshots off if they would take more memory than they leave."""
        capacity, pin = int(size * (1 + _SPARE_SHARE)) + _SPARE_BYTES, can_copy_ahead(self._device)
        capacity += -capacity % mmap.PAGESIZE
        if not self._borrowed:
            self._slot.grow(capacity, pin)
            return
        wanted = capacity * len(self._slots)
        held = sum(slot.allocated_bytes for slot in self._slots)
        free = available_bytes() * share_of_node
        with contextlib.suppress(OSError):
            if wanted <= held or wanted <= free - (wanted - held):
                for slot in self._slots:
                    slot.grow(capacity, pin)
                return
        self.turn_off()
        tell(
            f"snapshots would take {byte_size(wanted)} of the {byte_size(free + held)} of memory "
            "that is free. There will be none, so a restart goes back to the last checkpoint."
        )

    def _fill_slot(
        self,
        state: dict[str, Any],
        layout: Layout,
        info: SnapshotInfo,
        may_overlap: bool,
        is_checkpoint: bool,
    ) -> Staged:
        slot, memory, size = self._slot, self._slot.memory, layout.size
        assert memory is not None
        parameters = self._replica.gradients.parameters()
        trained = _addresses(parameter for parameter in parameters if parameter.requires_grad)
        buffers = _addresses(b for name, b in self._buffers() if name not in self._buffers_with_nan)
        watched = {
            place: address in trained
            for place, source in layout.sources
            if (address := source.data_ptr()) in trained or address in buffers
        }
        still = set()
        if may_overlap and memory.is_pinned:
            states = (s for optimizer in self._replica.optimizers for s in optimizer.state.values())
            values = (value for each in states if isinstance(each, dict) for value in each.values())
            still = _addresses((*parameters, *values))
        slot.unseal()
        copy = Copy(layout, memory, self._device, still)

        def finish() -> bool:
            is_whole = copy.finish()
            if copy.uses_side_stream:
                self._side_stream_is_safe = is_whole
            bad = (p for p, is_trained in watched.items() if _is_bad(memory.view(p), is_trained))
            if is_whole and (place := next(bad, None)):
                name = _name_of(place, state)
                self.divergence = f"'{name}' is not finite at step {info.manifest.step}"
                return False
            if is_whole and self._borrowed:
                serial = (self._borrowed.attempt, self._count)
                with contextlib.suppress(OSError):
                    slot.seal(Snapshot(serial, info, state, size, memory.checksum(size)))
                    self._is_sealed = True
            return is_whole

        # On the CPU, a snapshot is sealed here, so that the pace counts what that costs.
        is_later = copy.is_async or is_checkpoint
        self._work = self._in_background(finish) if is_later else _done(finish())
        self._work.add_done_callback(lambda _: copy.release_training())  # also if the thread fails
        return Staged(Frozen(state, memory), copy, self._work)

    def _open(self, number: int, snapshot: Snapshot) -> OpenedSnapshot | None:
        """A collective: verify and open a slot. After a crash before a step, it is skipped."""
        distributed, slot = self._distributed, self._slots[number]
        slot.mark_as_tried(True)
        own = Frozen(snapshot.state, slot.read_tensors(snapshot.size))
        if not all(distributed.allgather(own.memory.checksum(snapshot.size) == snapshot.checksum)):
            notice(f"skipping the damaged snapshot of step {snapshot.info.manifest.step}.")
            return None
        assert self._borrowed is not None
        chiefs, address = distributed.broadcast((snapshot, self._borrowed.addresses[number]))
        if distributed.rank == 0:
            memory = own.memory
        elif distributed.cross_size == 1:
            with os.fdopen(open_address(address, os.O_RDONLY)) as file:
                memory = Slot(file.fileno()).read_tensors(chiefs.size)
        else:
            memory = Memory(mmap.mmap(-1, chiefs.size))
        if distributed.cross_size > 1:
            distributed.broadcast_bytes(memory.buffer)
        return OpenedSnapshot(chiefs.info, own, Frozen(chiefs.state, memory))

    def _in_background(self, work: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()

        def run() -> None:
            try:
                enter_background_thread(self._device)
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="snapshot").start()
        return future


_borrowers: "weakref.WeakSet[Snapshots]" = weakref.WeakSet()


@functools.cache
def _slot_in(file: int) -> Slot:
    """Return one slot for the file in this process, so that it is pinned only once."""
    return Slot(file)


def _addresses(values: Iterable[Any]) -> set[int]:
    return {local_part(value).data_ptr() for value in values if _is_dense(value)}


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def _is_bad(tensor: torch.Tensor, is_trained: bool) -> bool:
    """Detect divergence. Masks hold infinities, so only NaN and a trained +inf count."""
    if tensor.element_size() > 1 and tensor.sum().isfinite():  # quick, but it may overflow
        return False
    may_overflow = is_trained and tensor.is_floating_point() and tensor.element_size() > 1
    return bool(tensor.isnan().any() or (may_overflow and tensor.isposinf().any()))


def _name_of(place: Place, state: dict[str, Any]) -> str:
    paths = [
        path for path, leaf in leaves(state).items() if isinstance(leaf, Place) and leaf == place
    ]
    return paths[0].partition("models_state_dict/")[2].partition("/")[2] or paths[0].lstrip("/")


def _done(result: T) -> "Future[T]":
    future: Future[T] = Future()
    future.set_result(result)
    return future
