"""Loader workers that draw the same random numbers after a resume, and outlive a stop signal."""

import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from paceline.common.seeds import derive, seed_host
from paceline.training.data.generators import Generators
from paceline.training.data.loader import Recipe
from paceline.training.vote import STOP_SIGNALS


class SeededKeys(list[Any]):
    """The keys of a batch. Arriving in a worker, they seed its generators for that batch.

    So random transforms depend on the batch's place alone, not on what the worker did before.
    """

    def __init__(self, keys: list[Any], seed: int, place: int) -> None:
        super().__init__(keys)
        self._seed, self._place = seed, place

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (list(self), derive(self._seed, self._place))


def _arrive(keys: list[Any], seed: int) -> list[Any]:
    seed_host(seed)
    if data.get_worker_info():
        _generators_of_worker().reseed(seed)
    return keys


@functools.cache
def _generators_of_worker() -> Generators:
    """A worker has copies of the dataset's own generators, whose state no save can reach."""
    worker = data.get_worker_info()
    assert worker is not None
    return Generators(worker.dataset)


class SignalProofInit:
    """A `worker_init_fn` that ignores stop signals: the rank needs its workers until it saves."""

    def __init__(self, users_own: Callable[[int], None] | None) -> None:
        self._users_own = users_own

    def __call__(self, worker_id: int) -> None:
        if hasattr(signal, "sigwaitinfo"):
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            threading.Thread(target=_exit_on_signal_from_rank, daemon=True).start()
        if self._users_own:
            self._users_own(worker_id)


def _exit_on_signal_from_rank() -> None:
    while signal.sigwaitinfo(STOP_SIGNALS).si_pid != os.getppid():
        pass
    os._exit(0)


def start(
    loader: "torch.utils.data.DataLoader[Any]", iterate: Callable[[Any], Iterator[Any]] = iter
) -> Iterator[Any]:
    """Iterate a torch loader, with no moment at which a new worker would die of a stop signal."""
    if not getattr(loader, "num_workers", 0) or not hasattr(signal, "sigwaitinfo"):
        return iterate(loader)
    if not isinstance(loader.worker_init_fn, SignalProofInit):
        loader.worker_init_fn = SignalProofInit(loader.worker_init_fn)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return iterate(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class KeyedLoader:
    """Loads batches by their keys, with the recipe's workers and collation."""

    def __init__(self, recipe: Recipe) -> None:
        self._batches = _Batches()
        # With its own generator, starting a pass draws nothing from the script's.
        self._generator = torch.Generator()
        self._loader = recipe.build(
            batch_sampler=self._batches, generator=self._generator, **whole_batch_options(recipe)
        )

    def load(self, batches: Iterator[SeededKeys], seed: int) -> Iterator[Any]:
        self._batches.source = batches
        self._generator.manual_seed(seed)
        return start(self._loader)


class _Batches:
    source: Iterator[SeededKeys]

    def __iter__(self) -> Iterator[SeededKeys]:
        return self.source


def whole_batch_options(recipe: Recipe) -> dict[str, Any]:
    """Return loader arguments that fetch a `TensorDataset`'s batch at once, if that is safe."""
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
        if index is None or index.min() < 0 or not all(map(_is_plain_tensor, source.tensors)):
            return data.default_collate([self._dataset[key] for key in keys])
        return [tensor.index_select(0, torch.from_numpy(index)) for tensor in source.tensors]


def _unwrap(dataset: Any, keys: list[Any]) -> tuple[Any, list[Any]]:
    """Look through `Subset`s, but not subclasses, which may have their own `__getitem__`."""
    while type(dataset) is data.Subset:
        dataset, keys = dataset.dataset, [dataset.indices[key] for key in keys]
    return dataset, keys


def _is_plain_tensor(tensor: Any) -> bool:
    is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return is_dense and tensor.is_cpu and not tensor.is_nested and tensor.is_contiguous()


def _as_it_is(batch: Any) -> Any:
    return batch
