"""Read a script's own torch loader as a recipe, so that its rows can be dealt out exactly."""

from typing import Any

from torch.utils import data

from paceline.errors import InvalidType
from paceline.pytorch.data.loader import DataLoader

_KEPT = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


def adopted(loader: Any, ranks: int) -> tuple[DataLoader, int | None]:
    """With the rows of a step. A loader that was sharded already counts `batch_size` a rank."""
    loader = loader.get_data_loader() if isinstance(loader, DataLoader) else loader
    if not isinstance(loader, data.DataLoader):
        raise InvalidType(f"this takes a torch DataLoader, not a {type(loader).__name__}.")
    options = {name: getattr(loader, name) for name in _KEPT}
    size, sampler = loader.batch_size, loader.sampler
    if size is None and loader.batch_sampler is not None:
        return DataLoader(loader.dataset, batch_sampler=loader.batch_sampler, **options), None
    options["drop_last"] = loader.drop_last
    if size is None or isinstance(loader.dataset, data.IterableDataset):
        return DataLoader(loader.dataset, size, **options), None
    rows = size * ranks if isinstance(sampler, data.DistributedSampler) else max(size, ranks)
    if _is_plain_shuffle(sampler):
        options["shuffle"] = True
    elif type(sampler) is not data.SequentialSampler:
        options["sampler"] = sampler
    return DataLoader(loader.dataset, rows // ranks, **options), rows


def _is_plain_shuffle(sampler: Any) -> bool:
    is_random = type(sampler) is data.RandomSampler and not sampler.replacement
    return is_random and len(sampler) == len(sampler.data_source)
