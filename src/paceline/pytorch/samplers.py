"""Samplers for trials that build plain torch loaders and see to the data order themselves."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from paceline.errors import InvalidValue

__all__ = [
    "DistributedBatchSampler",
    "DistributedSampler",
    "RepeatBatchSampler",
    "RepeatSampler",
    "ReproducibleShuffleBatchSampler",
    "ReproducibleShuffleSampler",
    "SkipBatchSampler",
    "SkipSampler",
]


class _Wrapper(Sampler[Any]):
    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def __len__(self) -> int:
        return len(self._sampler)


class RepeatSampler(_Wrapper):
    """Repeats its sampler without end. Its length is that of one pass."""

    def __iter__(self) -> Iterator[Any]:
        while True:
            count = 0
            for item in self._sampler:
                count += 1
                yield item
            if count == 0:
                raise InvalidValue("a sampler to be repeated gave nothing. Check the dataset.")


class DistributedSampler(_Wrapper):
    """Yields the items `rank`, `rank + num_workers` and so on."""

    def __init__(self, sampler: Any, num_workers: int, rank: int) -> None:
        if not 0 <= rank < num_workers:
            raise InvalidValue(f"rank {rank} is not one of {num_workers}. Count ranks from 0.")
        super().__init__(sampler)
        self._num_workers, self._rank = num_workers, rank

    def __len__(self) -> int:
        return len(range(self._rank, len(self._sampler), self._num_workers))

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._sampler, self._rank, None, self._num_workers)


class SkipSampler(_Wrapper):
    """Leaves out the first `skip` items, and keeps the length."""

    def __init__(self, sampler: Any, skip: int) -> None:
        super().__init__(sampler)
        self._skip = skip

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._sampler, self._skip, None)


class ReproducibleShuffleSampler(_Wrapper):
    """Shuffles anew in each pass, with all orders drawn from `seed`."""

    def __init__(self, sampler: Any, seed: int) -> None:
        super().__init__(sampler)
        self._random = np.random.RandomState(seed)

    def __iter__(self) -> Iterator[Any]:
        items = list(self._sampler)
        self._random.shuffle(items)
        return iter(items)


class RepeatBatchSampler(RepeatSampler):
    def __init__(self, batch_sampler: Any) -> None:
        super().__init__(batch_sampler)


class DistributedBatchSampler(DistributedSampler):
    def __init__(self, batch_sampler: Any, num_workers: int, rank: int) -> None:
        super().__init__(batch_sampler, num_workers, rank)


class SkipBatchSampler(SkipSampler):
    def __init__(self, batch_sampler: Any, skip: int) -> None:
        super().__init__(batch_sampler, skip)


class ReproducibleShuffleBatchSampler(ReproducibleShuffleSampler):
    def __init__(self, batch_sampler: Any, seed: int) -> None:
        super().__init__(batch_sampler, seed)
