"""The recipe for loading data that a trial hands to the Trainer."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import IterableDataset

from paceline.errors import InvalidType, InvalidValue
from paceline.training.data import samplers

_COPIED_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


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


def set_epoch(source: Any, epoch: int) -> None:
    """Tell a sampler or dataset, and a sampler inside it, which pass comes."""
    for candidate in (source, getattr(source, "sampler", None)):
        if callable(method := getattr(candidate, "set_epoch", None)):
            method(epoch)


def adopted(loader: Any, ranks: int) -> tuple[Any, int | None]:
    """With the rows of a step. What iterates in a way of its own comes back as it is."""
    loader = loader.get_data_loader() if isinstance(loader, DataLoader) else loader
    if not hasattr(loader, "__iter__"):
        raise InvalidType(f"this takes a DataLoader or an iterable, not a {type(loader).__name__}.")
    if not _iterates_as_torchs(loader):
        return loader, None
    options = {name: getattr(loader, name) for name in _COPIED_OPTIONS}
    size, sampler = loader.batch_size, loader.sampler
    if size is None and loader.batch_sampler is not None:
        return DataLoader(loader.dataset, batch_sampler=loader.batch_sampler, **options), None
    options["drop_last"] = loader.drop_last
    if isinstance(loader.dataset, data.IterableDataset):
        return DataLoader(loader.dataset, size, **options), None
    if size is None:
        return DataLoader(loader.dataset, None, sampler=sampler, **options), None
    rows = size * ranks if isinstance(sampler, data.DistributedSampler) else max(size, ranks)
    if _is_plain_shuffle(sampler):
        options["shuffle"] = True
    elif type(sampler) is not data.SequentialSampler:
        options["sampler"] = sampler
    recipe = DataLoader(loader.dataset, rows // ranks, **options)
    recipe._batch_size_if_sharded = size
    return recipe, rows


def draw_as_torch_would(loader: Any) -> None:
    """Starting a pass takes seeds from the global generator, which dropout then does not get."""
    if _iterates_as_torchs(loader) and loader.generator is None:
        for _ in range(1 + isinstance(loader.sampler, data.RandomSampler)):
            torch.empty((), dtype=torch.int64, device="cpu").random_()


def _iterates_as_torchs(loader: Any) -> bool:
    methods = ("__iter__", "_get_iterator")
    return all(getattr(type(loader), m, None) is getattr(data.DataLoader, m) for m in methods)


def _is_plain_shuffle(sampler: Any) -> bool:
    is_random = type(sampler) is data.RandomSampler and not sampler.replacement
    return is_random and len(sampler) == len(sampler.data_source)
