"""Average gradients between CPU ranks, always adding them in rank order.

DDP rearranges its buckets after its first step, so with a ring a resumed run would add the ranks in
another order than an unbroken one. Both ways here give the same bits.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import GradBucket  # type: ignore[attr-defined]

from paceline.training.cpu_pipes import Pipes, out_of_step
from paceline.training.distributed import DistributedContext
from paceline.training.process_group import collective_timeout
from paceline.training.stopwatch import stopwatch

_SLICE_BYTES = 2**20  # stays in the cache while it is written, added and read back
_SLICES_IN_TURN = 2  # so that a rank may write the next while another still reads the last

Hook = Callable[[Any, Any], torch.futures.Future[torch.Tensor]]


def hook_for(distributed: DistributedContext) -> Hook | None:
    """A collective: return a communication hook for DDP, or None if DDP's own is as good."""
    shared_bytes = _SLICES_IN_TURN * distributed.size * _SLICE_BYTES
    if pipes := distributed.connect_pipes(collective_timeout(), shared_bytes):
        return _as_hook(_SharedMemory(pipes).average)
    return _as_hook(_average_by_gloo) if distributed.size > 2 else None


def _as_hook(average: Callable[[torch.Tensor], None]) -> Hook:
    def hook(_: Any, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        gradients = bucket.buffer()
        with stopwatch.gradients:
            if gradients.is_sparse:
                dist.all_reduce(gradients.div_(dist.get_world_size()))
            else:
                average(gradients)
        done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        done.set_result(gradients)
        return done

    return hook


def _average_by_gloo(gradients: torch.Tensor) -> None:
    ranks = dist.get_world_size()
    padded = torch.nn.functional.pad(gradients.div_(ranks), (0, -len(gradients) % ranks))
    parts = torch.empty_like(padded)
    dist.all_to_all_single(parts, padded)
    total, *others = parts.view(ranks, -1)
    for part in others:
        total += part
    dist.all_gather(list(padded.view(ranks, -1)), total)
    gradients.copy_(padded[: len(gradients)])


class _SharedMemory:
    """An all-reduce in which each rank writes a slice, adds one part of all, and reads the sum."""

    def __init__(self, pipes: Pipes) -> None:
        self._pipes, self._turn = pipes, 0
        memory = torch.frombuffer(pipes.memory, dtype=torch.uint8)
        self._memory = memory.view(_SLICES_IN_TURN, pipes.size, _SLICE_BYTES)
        self._views = functools.cache(self._make_views)

    def average(self, gradients: torch.Tensor) -> None:
        pipes, label = self._pipes, struct.pack("q", gradients.nbytes)
        for piece in gradients.detach().split(_SLICE_BYTES // gradients.element_size()):
            self._turn = (self._turn + 1) % _SLICES_IN_TURN
            slices, (part, *others) = self._views(self._turn, piece.dtype, len(piece))
            torch.div(piece, pipes.size, out=slices[pipes.rank])
            for peer, theirs in enumerate(pipes.exchange(label)):
                if theirs != label:
                    raise out_of_step(pipes.rank, peer)
            if pipes.size == 2:  # adding all of it takes no longer than reading a total
                torch.add(*slices, out=piece)
                continue
            for other in others:
                part += other
            pipes.exchange(label)
            piece.copy_(slices[0])

    def _make_views(
        self, turn: int, dtype: torch.dtype, length: int
    ) -> tuple[tuple[torch.Tensor, ...], tuple[torch.Tensor, ...]]:
        """Return every rank's slice, and the part of each that this rank adds up."""
        slices, rank = self._memory[turn].view(dtype)[:, :length], self._pipes.rank
        return slices.unbind(), slices.tensor_split(len(slices), dim=1)[rank].unbind()
