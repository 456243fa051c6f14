"""Cheap digests of batches and datasets, to tell whether two ranks or two starts see the same."""

import contextlib
import weakref
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data

from paceline.common.seeds import seed_host
from paceline.errors import InvalidValue
from paceline.training import random_state
from paceline.training.data import workers
from paceline.training.data.generators import Generators
from paceline.training.data.loader import Recipe
from paceline.training.distributed import DistributedContext

_MOST_VALUES = 4096
_PROBED_ROWS = 6

_probes: dict[int, list[int | None]] = {}


def digest(value: Any, crc: int = 0, *, reads_gpu: bool = False) -> int:
    """Return a CRC of the value. Large ones are sampled, and unknown objects are ignored."""
    if isinstance(value, torch.Tensor):
        is_near = value.is_cpu or (reads_gpu and value.is_cuda)
        is_readable = is_near and value.layout is torch.strided and not value.is_nested
        if not is_readable or value.is_quantized or not value.numel():
            return crc
        places = torch.arange(0, value.numel(), value.numel() // _MOST_VALUES | 1, device="cpu")
        sample = value.detach().reshape(-1)[places] if value.is_contiguous() else _at(value, places)
        return zlib.crc32(sample.cpu().view(torch.uint8).numpy().data, digest(value.numel(), crc))
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return zlib.crc32(value.flat[:: value.size // _MOST_VALUES | 1].tobytes(), crc)
    if isinstance(value, str | bytes | int | float | np.generic):
        return zlib.crc32(str(value).encode(errors="replace"), crc)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | range):
        for item in value[:: len(value) // 256 | 1]:
            crc = digest(item, crc, reads_gpu=reads_gpu)
    return crc


def describe_dataset(dataset: Any) -> dict[str, int]:
    """Digest a dataset without loading a row, which may be random, slow, or need a worker."""
    base, rows = _base_and_rows(dataset)
    held = base.tensors if type(base) is data.TensorDataset else base
    content = digest(held if isinstance(held, tuple | torch.Tensor | np.ndarray) else None)
    size = len(dataset) if hasattr(dataset, "__len__") else 0
    return {"rows": size, "content": digest(rows, content)}


def is_each_ranks_own(recipe: Recipe, distributed: DistributedContext) -> bool:
    """A collective: return True if the script has given each rank a dataset of its own."""
    if distributed.size == 1 or not hasattr(recipe.dataset, "__len__"):
        return False
    base, rows = _base_and_rows(recipe.dataset)
    picked = None if rows is None else zlib.crc32(rows.tobytes())
    sizes, probes, picks = zip(
        *distributed.allgather((len(base), _probe(base, recipe), picked)), strict=True
    )
    steady = (parts for parts in zip(*probes, strict=False) if None not in parts)
    if len(set(sizes)) > 1 or any(len(set(parts)) > 1 for parts in steady):
        return True
    if len(set(picks)) == 1:
        return False
    own = np.arange(len(base)) if rows is None else rows
    chiefs = np.unique(distributed.broadcast(own[:_MOST_VALUES]))
    in_common = max(distributed.allgather(int(np.isin(chiefs, own).sum()))[1:])
    if in_common >= distributed.size:  # fewer may be the padding of even shards
        raise InvalidValue(
            "the ranks hold different subsets of one dataset, and these overlap: each has made "
            "its own random split, so rows for validation would be trained on. Split with one "
            "seed on all ranks, as with generator=torch.Generator().manual_seed(0)."
        )
    return True


def _at(tensor: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Index by flat position, without the copy that flattening a whole dataset would make."""
    return tensor.detach()[torch.unravel_index(places, tensor.shape)]


def _base_and_rows(dataset: Any) -> tuple[Any, "np.ndarray[Any, Any] | None"]:
    rows = None
    while isinstance(dataset, data.Subset) and np.asarray(dataset.indices[:1]).dtype.kind in "iu":
        indices = np.asarray(dataset.indices, dtype=np.int64)
        dataset, rows = dataset.dataset, indices if rows is None else indices[rows]
    return dataset, rows


def _probe(dataset: Any, recipe: Recipe) -> list[int | None]:
    """Digest the parts of a few rows. A part that differs from load to load gives None."""
    if id(dataset) in _probes:
        return _probes[id(dataset)]
    keys = sorted({int(key) for key in np.linspace(0, len(dataset) - 1, _PROBED_ROWS)})
    loader = recipe.build(
        dataset=dataset,
        batch_sampler=[workers.SeededKeys(keys, seed=0, place=place) for place in (0, 1)],
        num_workers=min(recipe.num_workers, 1),  # a file that is opened here must not be forked
        collate_fn=_digests_of_parts,
        generator=torch.Generator(),
        pin_memory=False,
        persistent_workers=False,
    )
    found: list[int | None] = []
    # A dataset whose keys are not numbers is judged by its size and its sampler.
    own = Generators(dataset)  # which the probe must not move on
    states = own.capture()
    with random_state.forked(), contextlib.suppress(Exception):
        seed_host(0)
        first, second = workers.start(loader)
        found = [a if a == b else None for a, b in zip(first, second, strict=True)]
    own.restore(states)
    with contextlib.suppress(TypeError):  # a list
        weakref.finalize(dataset, _probes.pop, id(dataset), None)
        _probes[id(dataset)] = found
    return found


def _digests_of_parts(rows: Sequence[Any]) -> list[int]:
    parts = (list(row.values()) if isinstance(row, Mapping) else row for row in rows)
    return [
        digest(part) for row in parts for part in (row if isinstance(row, list | tuple) else [row])
    ]
