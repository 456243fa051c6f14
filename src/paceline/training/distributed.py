"""Where this process stands among the ranks, and collectives on Python values."""

import atexit
import datetime
import functools
import os
import struct
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from paceline.errors import InvalidValue, PacelineError
from paceline.training.cpu_pipes import Pipes
from paceline.training.stopwatch import stopwatch

if TYPE_CHECKING:
    import mmap

    from torch import Tensor
    from torch.distributed import ProcessGroup

T = TypeVar("T")

# Ranks wait here while the chief validates or saves alone. The launcher watches for hangs.
_TIMEOUT = datetime.timedelta(hours=24)
_SECONDS_FOR_THREADS_TO_LET_GO = 0.02
_THREAD_GROUP = range(0)
_MOST_BYTES_AT_ONCE = 2**30


class DistributedContext:
    def __init__(
        self,
        *,
        rank: int,
        size: int,
        local_rank: int,
        local_size: int,
        cross_rank: int,
        cross_size: int,
        chief_ip: str | None = None,
    ) -> None:
        if not (0 <= rank < size and 0 <= local_rank < local_size and 0 <= cross_rank < cross_size):
            raise InvalidValue(
                f"rank {rank} of {size}, local rank {local_rank} of {local_size} and node "
                f"{cross_rank} of {cross_size} do not fit: each counts from 0 up to its size."
            )
        self.rank, self.size = rank, size
        self.local_rank, self.local_size = local_rank, local_size
        self.cross_rank, self.cross_size = cross_rank, cross_size
        self._groups: dict[range, ProcessGroup] = {}
        self._last_exchange: list[Any] = []

    @classmethod
    def from_torch_distributed(cls, chief_ip: str | None = None) -> "DistributedContext":
        """Read the environment variables of torchrun or `paceline run`. The default is one rank."""
        rank, size = _int_from_environment("RANK", 0), _int_from_environment("WORLD_SIZE", 1)
        local_size = _int_from_environment(
            "LOCAL_WORLD_SIZE", size if "LOCAL_RANK" in os.environ else 1
        )
        local_rank = _int_from_environment("LOCAL_RANK", 0)
        return cls(
            rank=rank,
            size=size,
            local_rank=local_rank,
            local_size=local_size,
            cross_rank=_int_from_environment("GROUP_RANK", rank // local_size),
            cross_size=_int_from_environment("GROUP_WORLD_SIZE", -(-size // local_size)),
        )

    def get_rank(self) -> int:
        return self.rank

    def get_local_rank(self) -> int:
        return self.local_rank

    def get_size(self) -> int:
        return self.size

    def get_num_agents(self) -> int:
        return self.cross_size

    def gather(self, stuff: T) -> list[T] | None:
        """Return every rank's value, in rank order, on the chief, and None elsewhere."""
        return self._gather(stuff, range(self.size))

    def gather_local(self, stuff: T) -> list[T] | None:
        return self._gather(stuff, self.node_ranks)

    def allgather(self, stuff: T) -> list[T]:
        return self._allgather(stuff, range(self.size))

    def allgather_local(self, stuff: T) -> list[T]:
        return self._allgather(stuff, self.node_ranks)

    def broadcast(self, stuff: T) -> T:
        """Return the chief's value, on every rank."""
        return self._broadcast(stuff, range(self.size))

    def broadcast_local(self, stuff: T = None) -> T:  # type: ignore[assignment]
        return self._broadcast(stuff, self.node_ranks)

    def allgather_numbers(self, numbers: list[float]) -> list[list[float]]:
        """Gather on all ranks without pickling: cheap enough for each step."""
        if self.size == 1:
            return [numbers]
        with stopwatch.votes:
            return self._exchange_numbers(numbers)

    def _exchange_numbers(self, numbers: list[float]) -> list[list[float]]:
        if self._pipes:
            layout = f"{len(numbers)}d"
            messages = self._pipes.exchange(struct.pack(layout, *numbers))
            return [list(struct.unpack(layout, message)) for message in messages]
        import torch

        own = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        table, group = own.new_empty(self.size, len(own)), self._group(range(self.size))
        rows = None if self.rank else list(table)
        # gloo's all_gather is a ring, which takes one hop after another for each rank.
        torch.distributed.gather(own, rows, dst=0, group=group)
        torch.distributed.broadcast(table, src=0, group=group)
        self._last_exchange = [own, rows, table]
        return table.tolist()

    def broadcast_bytes(self, buffer: "mmap.mmap") -> None:
        """The chief's bytes overwrite those of every other rank."""
        import torch

        for piece in torch.frombuffer(buffer, dtype=torch.uint8).split(_MOST_BYTES_AT_ONCE):
            torch.distributed.broadcast(piece, src=0, group=self._group(range(self.size)))

    @functools.cached_property
    def _pipes(self) -> Pipes | None:
        return self.connect_pipes(_TIMEOUT)

    def connect_pipes(self, timeout: datetime.timedelta, shared_bytes: int = 0) -> Pipes | None:
        """A collective. Return None for several nodes, which use the network even on one host."""
        if self.cross_size > 1:
            return None
        return Pipes.connect(self.allgather, self.rank, timeout, shared_bytes)

    def group_for(self, tensor: "Tensor") -> "ProcessGroup | None":
        """Return our gloo group for a CPU tensor: the script's default group may lack the CPU."""
        return self._group(range(self.size)) if tensor.is_cpu else None

    def group_for_thread(self) -> "ProcessGroup":
        """A collective: make a group for a thread, since a group's calls must come in one order."""
        import torch.distributed as dist

        self._group(range(self.size))
        if _THREAD_GROUP not in self._groups:
            self._groups[_THREAD_GROUP] = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        return self._groups[_THREAD_GROUP]

    @property
    def node_ranks(self) -> range:
        first = self.rank - self.local_rank
        return range(first, first + self.local_size)

    def _gather(self, stuff: T, ranks: range) -> list[T] | None:
        if len(ranks) == 1:
            return [stuff]
        import torch.distributed as dist

        values: list[Any] | None = [None] * len(ranks) if self.rank == ranks[0] else None
        dist.gather_object(stuff, values, dst=ranks[0], group=self._group(ranks))
        return values

    def _allgather(self, stuff: T, ranks: range) -> list[T]:
        if len(ranks) == 1:
            return [stuff]
        import torch.distributed as dist

        values: list[Any] = [None] * len(ranks)
        dist.all_gather_object(values, stuff, group=self._group(ranks))
        return values

    def _broadcast(self, stuff: T, ranks: range) -> T:
        if len(ranks) == 1:
            return stuff
        import torch.distributed as dist

        values = [stuff]
        dist.broadcast_object_list(values, src=ranks[0], group=self._group(ranks))
        return stuff if self.rank == ranks[0] else values[0]

    def _group(self, ranks: range) -> "ProcessGroup":
        """Return a gloo group of our own, so these collectives never queue behind gradients."""
        import torch.distributed as dist

        if not self._groups:
            from paceline.training import process_group

            process_group.join(self.rank, self.size, self.local_rank)
            # torch wants every rank to make every group, in the same order.
            everyone = range(self.size)
            self._groups[everyone] = dist.new_group(backend="gloo", timeout=_TIMEOUT)
            nodes = set(self.allgather(self.node_ranks)) - {everyone}
            for node in sorted((node for node in nodes if len(node) > 1), key=min):
                self._groups[node] = dist.new_group(list(node), _TIMEOUT, "gloo")
            atexit.register(self._release_groups)
        return self._groups[ranks]

    def _release_groups(self) -> None:
        """Destroy the groups. That waits for their threads, in older torch with the GIL held.

        A thread needs the GIL if it is the last to let go of a tensor. So the tensors of the last
        exchange are still ours, and for any others the threads get a turn first.
        """
        time.sleep(_SECONDS_FOR_THREADS_TO_LET_GO)
        self._groups.clear()


def _int_from_environment(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise InvalidValue(
            f"the environment variable {name} is '{text}'. Set it to a whole number, or unset it."
        )
    return int(text) if text else default


def by_chief(distributed: DistributedContext, decide: Callable[[], T]) -> T:
    """A collective. Every rank gets the chief's answer, or raises its error."""
    answer: Any = None
    if distributed.rank == 0:
        try:
            answer = decide()
        except PacelineError as error:
            answer = error
    answer = distributed.broadcast(answer)
    if isinstance(answer, PacelineError):
        raise answer
    return answer  # type: ignore[no-any-return]


def single_rank() -> DistributedContext:
    return DistributedContext(
        rank=0, size=1, local_rank=0, local_size=1, cross_rank=0, cross_size=1
    )


def borrow_batch(distributed: DistributedContext, batch: T, all_rows: Sequence[float]) -> T:
    """A collective: return the `batch` of the first rank that has rows."""
    lender = next(rank for rank, rows in enumerate(all_rows) if rows)
    offered: Any = batch if distributed.rank == lender else None
    lent: T = distributed.allgather(offered)[lender]
    return lent
