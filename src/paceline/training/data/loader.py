"""The recipe for loading data that a trial hands to the Trainer."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from paceline.errors import InvalidValue
from paceline.training.data import samplers


class DataLoader:
    """Takes the arguments of torch's DataLoader. `batch_size` is per rank.

    There is no need to shard or repeat the data. Iterating the recipe itself gives one
    unsharded pass.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        is_unbatched = batch_size is None and batch_sampler is None
        self._is_iterable = is_unbatched or isinstance(dataset, IterableDataset)
        self._batch_size_if_sharded = batch_size
        self.dataset = dataset
        self.num_workers = num_workers
        self.collate_fn = collate_fn
        self.pin_memory = pin_memory
        self.timeout = timeout
        self.worker_init_fn = worker_init_fn
        self.multiprocessing_context = multiprocessing_context
        self.generator = generator
        self.prefetch_factor = prefetch_factor
        self.persistent_workers = persistent_workers
        self.shuffle = bool(shuffle)
        self._has_own_sampler = sampler is not None
        self._has_own_batches = batch_sampler is not None
        try:
            self._whole = self._build(
                batch_size=1 if self._has_own_batches and batch_size is None else batch_size,
                shuffle=shuffle,
                sampler=sampler,
                batch_sampler=batch_sampler,
                drop_last=drop_last,
            )
        except ValueError as error:
            raise InvalidValue(f"DataLoader: {error}") from None
        self.batch_size = self._whole.batch_size
        self.drop_last = self._whole.drop_last
        self.sampler: Any = self._whole.sampler
        self.batch_sampler: Any = self._whole.batch_sampler

    def __len__(self) -> int:
        return len(self._whole)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._whole)

    def get_data_loader(
        self, repeat: bool = False, skip: int = 0, num_replicas: int = 1, rank: int = 0
    ) -> "torch.utils.data.DataLoader[Any]":
        """A torch loader that deals whole batches round-robin, for use outside the Trainer."""
        if not repeat and not skip and num_replicas == 1:
            return self._whole
        if self._is_iterable:
            raise InvalidValue("an iterable dataset cannot be repeated, skipped or sharded here.")
        batches = samplers.RepeatBatchSampler(self.batch_sampler) if repeat else self.batch_sampler
        batches = samplers.DistributedBatchSampler(batches, num_replicas, rank)
        return self._build(batch_sampler=samplers.SkipBatchSampler(batches, skip))

    def _build(self, **options: Any) -> "torch.utils.data.DataLoader[Any]":
        shared: dict[str, Any] = {
            "dataset": self.dataset,
            "num_workers": self.num_workers,
            "collate_fn": self.collate_fn,
            "pin_memory": self.pin_memory,
            "timeout": self.timeout,
            "worker_init_fn": self.worker_init_fn,
            "multiprocessing_context": self.multiprocessing_context,
            "generator": self.generator,
            "prefetch_factor": self.prefetch_factor if self.num_workers else None,
            "persistent_workers": self.persistent_workers,
        }
        return torch.utils.data.DataLoader(**{**shared, **options})
