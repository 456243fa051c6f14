"""Read a script's own torch loader as a recipe, so that its rows can be dealt out exactly."""

from typing import Any

import torch
from torch.utils import data

from paceline.errors import InvalidType
from paceline.training.data.loader import DataLoader

_KEPT = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


def adopted(loader: Any, ranks: int) -> tuple[Any, int | None]:
    """With the rows of a step. What iterates in a way of its own comes back as it is."""
    loader = loader.get_data_loader() if isinstance(loader, DataLoader) else loader
    if not hasattr(loader, "__iter__"):
        raise InvalidType(f"this takes a DataLoader or an iterable, not a {type(loader).__name__}.")
    if not _iterates_as_torchs(loader):
        return loader, None
    options = {name: getattr(loader, name) for name in _KEPT}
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
