"""Host memory for one copy of a rank's state: where each tensor lies, and whether all is whole.

A slot's file has a header, then the tensors, then a pickled index. The header is written last, so a
slot whose writer was killed reads as empty.
"""

import contextlib
import mmap
import os
import pickle
import struct
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from paceline.training.checkpoint.portable import on_cpu
from paceline.training.console import notice_once

_ALIGNMENT = 256
_TENSORS_START = mmap.ALLOCATIONGRANULARITY
_HEADER = struct.Struct("QQI")  # the offset, length and CRC of the index
_TRIED_AT = _HEADER.size
_CHECKSUM_PIECE = 64 * 2**20
_CHECKSUM_THREADS = 4
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Place(NamedTuple):
    """Stands for a tensor in a frozen state."""

    offset: int
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    on_gpu: bool


class Layout:
    """Gives each tensor of a state its place. Nothing is copied yet."""

    def __init__(self) -> None:
        self.size = 0
        self.sources: list[tuple[Place, torch.Tensor]] = []
        self._places: dict[tuple[Any, ...], Place] = {}

    def place(self, tensor: torch.Tensor) -> Place | torch.Tensor:
        is_dense = type(tensor) in _PLAIN_TENSORS and tensor.layout is torch.strided
        if not is_dense or tensor.is_quantized or not tensor.numel():
            return on_cpu(tensor)
        dtype, shape, stride = tensor.dtype, tensor.shape, tensor.stride()
        key = (tensor.data_ptr(), dtype, shape, stride)
        if (place := self._places.get(key)) is None:  # tied weights are stored once
            if not tensor.is_contiguous():  # keep its order of dimensions, but not its gaps
                stride = torch.empty_like(tensor, device="meta").stride()
            place = self._places[key] = Place(self.size, dtype, shape, stride, tensor.is_cuda)
            self.sources.append((place, tensor.detach()))
            self.size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        return place


class Memory:
    """The tensors of a slot, as this process sees them."""

    def __init__(self, buffer: mmap.mmap) -> None:
        self.buffer, self.is_pinned = buffer, False
        self._views: dict[int, tuple[Place, torch.Tensor]] = {}

    def view(self, place: Place) -> torch.Tensor:
        """Return the tensor, with a storage of its own, so that `torch.save` writes no more."""
        known = self._views.get(place.offset)
        if known is None or known[0] != place:
            count, offset = place.shape.numel(), place.offset
            flat = torch.frombuffer(self.buffer, dtype=place.dtype, count=count, offset=offset)
            known = self._views[offset] = place, flat.as_strided(place.shape, place.stride)
        return known[1]

    def checksum(self, size: int) -> list[int]:
        """Sum the memory as 64-bit integers. A CRC would take several times as long."""
        integers = np.frombuffer(self.buffer, dtype=np.uint64, count=size // 8)
        if size <= _CHECKSUM_PIECE:
            return [int(integers.sum())]
        with ThreadPoolExecutor(_CHECKSUM_THREADS) as pool:
            pieces = np.array_split(integers, size // _CHECKSUM_PIECE + 1)
            return [int(total) for total in pool.map(np.sum, pieces)]

    def pin(self) -> None:
        """Pin the memory for the current GPU. If the driver refuses, copies block."""
        address = torch.frombuffer(self.buffer, dtype=torch.uint8).data_ptr()
        if int(torch.cuda.cudart().cudaHostRegister(address, len(self.buffer), 0)) == 0:
            self.is_pinned = True
            weakref.finalize(self, _unpin, address, self.buffer, os.getpid()).atexit = False
        else:
            notice_once(
                "the GPU's driver refuses to pin the memory for saves, so they stall training."
            )


def _unpin(address: int, still_mapped: mmap.mmap, owner: int) -> None:
    if os.getpid() == owner:
        torch.cuda.cudart().cudaHostUnregister(address)


class Slot:
    """Memory for one copy: a file of the launcher's, or else memory that ends with this process."""

    def __init__(self, file: int | None = None) -> None:
        self._file = file
        self.memory: Memory | None = None

    @property
    def capacity(self) -> int:
        return len(self.memory.buffer) if self.memory else 0

    @property
    def allocated_bytes(self) -> int:
        """The slot's size, including what the ranks of earlier attempts left in it."""
        return self.capacity if self._file is None else os.fstat(self._file).st_size

    def grow(self, capacity: int, pin: bool) -> Memory:
        """Map `capacity` bytes, which is slow, since it touches every page.

        A file keeps its data.
        """
        self.memory = None
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        if self._file is None:
            memory = Memory(mmap.mmap(-1, capacity, flags))
        else:
            os.posix_fallocate(self._file, 0, _TENSORS_START + capacity)
            memory = Memory(mmap.mmap(self._file, capacity, flags, offset=_TENSORS_START))
        if pin:
            memory.pin()
        self.memory = memory
        return memory

    def release(self) -> None:
        self.memory = None
        if self._file is not None:
            os.ftruncate(self._file, 0)

    def unseal(self) -> None:
        if self._file is not None:
            os.pwrite(self._file, bytes(_TRIED_AT + 1), 0)

    def seal(self, index: object) -> None:
        assert self._file is not None
        data, offset = pickle.dumps(index), _TENSORS_START + self.capacity
        os.pwrite(self._file, data, offset)
        os.pwrite(self._file, _HEADER.pack(offset, len(data), zlib.crc32(data)), 0)

    def read_index(self) -> Any:
        """Return None if the slot is empty, damaged, or marked as tried."""
        assert self._file is not None
        header = os.pread(self._file, _TRIED_AT + 1, 0)
        if len(header) > _TRIED_AT and not header[_TRIED_AT]:
            offset, length, crc = _HEADER.unpack_from(header)
            if length and offset + length <= self.allocated_bytes:
                data = os.pread(self._file, length, offset)
                with contextlib.suppress(RuntimeError, pickle.UnpicklingError):
                    return pickle.loads(data) if zlib.crc32(data) == crc else None
        return None

    def mark_as_tried(self, is_tried: bool) -> None:
        assert self._file is not None
        os.pwrite(self._file, bytes([is_tried]), _TRIED_AT)

    def read_tensors(self, size: int) -> Memory:
        """Map the tensors privately: what is written to them stays in this process."""
        assert self._file is not None
        return Memory(mmap.mmap(self._file, size, mmap.MAP_PRIVATE, offset=_TENSORS_START))
