"""The recipe for loading data, and how a script's torch loader becomes one."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import IterableDataset

from paceline.errors import InvalidType, InvalidValue

_COPIED_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)
_STATELESS_SAMPLERS = (
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)


class Recipe:
    """The arguments of a torch DataLoader, from which each rank builds its own loaders."""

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
        self.is_iterable = is_unbatched or isinstance(dataset, IterableDataset)
        self.batch_size_if_sharded = batch_size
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
        self.has_own_sampler = sampler is not None
        self.has_own_batches = batch_sampler is not None
        try:
            self.unsharded = self.build(
                batch_size=1 if self.has_own_batches and batch_size is None else batch_size,
                shuffle=shuffle,
                sampler=sampler,
                batch_sampler=batch_sampler,
                drop_last=drop_last,
            )
        except ValueError as error:
            raise InvalidValue(f"DataLoader: {error}") from None
        self.batch_size = self.unsharded.batch_size
        self.drop_last = self.unsharded.drop_last
        self.sampler: Any = self.unsharded.sampler
        self.batch_sampler: Any = self.unsharded.batch_sampler

    def build(self, **options: Any) -> "torch.utils.data.DataLoader[Any]":
        shared = {name: getattr(self, name) for name in ("dataset", *_COPIED_OPTIONS)}
        if not self.num_workers:
            shared["prefetch_factor"] = None
        return torch.utils.data.DataLoader(**{**shared, **options})


def set_epoch(source: Any, epoch: int) -> None:
    """Tell a sampler or dataset, and a sampler inside it, which pass comes."""
    for candidate in (source, getattr(source, "sampler", None)):
        if callable(method := getattr(candidate, "set_epoch", None)):
            method(epoch)


def as_recipe(loader: Any, ranks: int) -> tuple[Any, int | None]:
    """Return the loader's recipe and its rows in a step. A custom iterable comes back as it is."""
    if not hasattr(loader, "__iter__"):
        raise InvalidType(f"this takes a DataLoader or an iterable, not a {type(loader).__name__}.")
    if not iterates_as_torchs(loader):
        return loader, None
    options = {name: getattr(loader, name) for name in _COPIED_OPTIONS}
    size, sampler = loader.batch_size, loader.sampler
    if size is None and loader.batch_sampler is not None:
        return Recipe(loader.dataset, batch_sampler=loader.batch_sampler, **options), None
    options["drop_last"] = loader.drop_last
    if isinstance(loader.dataset, data.IterableDataset):
        return Recipe(loader.dataset, size, **options), None
    if size is None:
        return Recipe(loader.dataset, None, sampler=sampler, **options), None
    rows = size * ranks if isinstance(sampler, data.DistributedSampler) else max(size, ranks)
    if _is_plain_shuffle(sampler):
        options["shuffle"] = True
    elif type(sampler) is not data.SequentialSampler:
        options["sampler"] = sampler
    recipe = Recipe(loader.dataset, rows // ranks, **options)
    recipe.batch_size_if_sharded = size
    return recipe, rows


def replayed_by(loader: Any) -> list[Any]:
    """Return the sampler or the stream that a resume takes from its start to its place."""
    if not (isinstance(loader, Recipe) or iterates_as_torchs(loader)):
        return [loader]
    if isinstance(loader.dataset, data.IterableDataset):
        return [loader.dataset]
    samplers = (loader.sampler, loader.batch_sampler)
    return [each for each in samplers if each is not None and not is_stateless(each)]


def is_stateless(sampler: Any) -> bool:
    inner = sampler.sampler if type(sampler) is data.BatchSampler else sampler
    return type(inner) in _STATELESS_SAMPLERS and getattr(inner, "generator", None) is None


def draw_as_torch_would(loader: Any) -> None:
    """Draw the seeds that torch takes from the global generator as it starts a pass."""
    if iterates_as_torchs(loader) and loader.generator is None:
        for _ in range(1 + isinstance(loader.sampler, data.RandomSampler)):
            torch.empty((), dtype=torch.int64, device="cpu").random_()


def iterates_as_torchs(loader: Any) -> bool:
    methods = ("__iter__", "_get_iterator")
    return all(getattr(type(loader), m, None) is getattr(data.DataLoader, m) for m in methods)


def _is_plain_shuffle(sampler: Any) -> bool:
    is_random = type(sampler) is data.RandomSampler and not sampler.replacement
    return is_random and len(sampler) == len(sampler.data_source)
