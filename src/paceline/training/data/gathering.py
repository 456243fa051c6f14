"""Fetch a batch of a TensorDataset with one call for each tensor, instead of row by row."""

from typing import Any

import numpy as np
import torch
from torch.utils import data

from paceline.training.data.loader import DataLoader


def options_for(recipe: DataLoader) -> dict[str, Any]:
    """Arguments of a torch loader that gives the same batches sooner, if there is such a one."""
    is_plain = recipe.collate_fn in (None, data.default_collate) and not recipe.worker_init_fn
    if is_plain and type(_unwrap(recipe.dataset, [])[0]) is data.TensorDataset:
        return {"dataset": _Gathered(recipe.dataset), "collate_fn": _as_it_is}
    return {}


class _Gathered(data.Dataset[Any]):
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitems__(self, keys: list[Any]) -> Any:
        source, rows = _unwrap(self._dataset, keys)
        index = np.asarray(rows) if set(map(type, rows)) <= {int, np.int64} else None
        if index is None or index.min() < 0 or not all(map(_is_plain, source.tensors)):
            return data.default_collate([self._dataset[key] for key in keys])
        return [tensor.index_select(0, torch.from_numpy(index)) for tensor in source.tensors]


def _unwrap(dataset: Any, keys: list[Any]) -> tuple[Any, list[Any]]:
    """Not a subclass, which may have a `__getitem__` of its own."""
    while type(dataset) is data.Subset:
        dataset, keys = dataset.dataset, [dataset.indices[key] for key in keys]
    return dataset, keys


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return is_dense and tensor.is_cpu and not tensor.is_nested and tensor.is_contiguous()


def _as_it_is(batch: Any) -> Any:
    return batch
