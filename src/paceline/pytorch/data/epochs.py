"""The order of rows in each epoch of a dataset that can be indexed."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from paceline.core import random_state
from paceline.core.distributed import DistributedContext
from paceline.errors import InvalidValue
from paceline.pytorch.data.loader import DataLoader
from paceline.pytorch.data.order import BatchDealing, Dealing, RowDealing
from paceline.seeds import derive, seed_host

_STATELESS_SAMPLERS = (
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)


@dataclass(frozen=True)
class EpochOrder:
    keys: Sequence[Any] | torch.Tensor
    dealing: Dealing

    def keys_at(self, places: range) -> list[Any]:
        keys = self.keys[places.start : places.stop]
        return keys.tolist() if isinstance(keys, torch.Tensor) else list(keys)


class EpochOrders:
    """`of` is a collective where the trial brings its own sampler."""

    def __init__(
        self,
        recipe: DataLoader,
        distributed: DistributedContext,
        seed: int,
        global_batch_size: int | None,
        fewest_rows: int = 1,
    ) -> None:
        self._recipe, self._distributed, self._seed = recipe, distributed, seed
        self._fewest_rows = fewest_rows
        self._is_global = bool(
            global_batch_size and recipe.batch_size == global_batch_size // distributed.size
        )
        per_rank = recipe.batch_size or 0
        self._step_rows = (
            (global_batch_size or 0) if self._is_global else per_rank * distributed.size
        )
        self._shuffle = recipe.shuffle
        self._passes: _Passes | None = None
        if recipe._has_own_batches:
            self._passes = _Passes(recipe.batch_sampler, seed)
        elif type(recipe.sampler) is data.DistributedSampler:  # sharding again would lose rows
            self._shuffle = recipe.sampler.shuffle
        elif recipe._has_own_sampler:
            self._passes = _Passes(recipe.sampler, seed)

    def of(self, epoch: int) -> EpochOrder:
        recipe, ranks = self._recipe, self._distributed.size
        keys = self._draw(epoch)
        if recipe._has_own_batches:
            batches = [batch for batch in map(list, keys) if batch]
            dealing = BatchDealing([len(batch) for batch in batches], ranks)
            return EpochOrder(list(itertools.chain.from_iterable(batches)), dealing)
        if recipe.drop_last and recipe.batch_size and not self._is_global:
            sizes = [recipe.batch_size] * (len(keys) // recipe.batch_size)
            return EpochOrder(keys, BatchDealing(sizes, ranks))
        return EpochOrder(
            keys, RowDealing(len(keys), self._step_rows, ranks, recipe.drop_last, self._fewest_rows)
        )

    def _draw(self, epoch: int) -> Sequence[Any] | torch.Tensor:
        if self._passes:
            # A sampler may hold an unseeded generator, so only the chief's counts.
            is_chief = self._distributed.rank == 0
            return self._distributed.broadcast(self._passes.epoch(epoch) if is_chief else [])
        rows = len(self._recipe.dataset)
        if not self._shuffle:
            return range(rows)
        generator = torch.Generator().manual_seed(derive(self._seed, "order", epoch))
        return torch.randperm(rows, generator=generator, device="cpu")


class _Passes:
    """A sampler's passes, chained and cut into epochs of the length that it claims."""

    def __init__(self, sampler: Any, seed: int) -> None:
        self._sampler, self._seed = sampler, seed
        self._items = self._chain(0)
        self._next_epoch = 0

    def epoch(self, epoch: int) -> list[Any]:
        if _is_stateless(self._sampler):
            self._items, self._next_epoch = self._chain(epoch), epoch
        items: list[Any] = []
        with random_state.forked():
            while self._next_epoch <= epoch:  # on a resume, this replays the sampler's history
                seed_host(derive(self._seed, "epoch", self._next_epoch))
                items = list(itertools.islice(self._items, len(self._sampler)))
                self._next_epoch += 1
        return items

    def _chain(self, first_pass: int) -> Iterator[Any]:
        for number in itertools.count(first_pass):
            seed_host(derive(self._seed, "pass", number))
            set_epoch(self._sampler, number)
            count = 0
            for item in self._sampler:
                count += 1
                yield list(item) if isinstance(item, list) else item  # some samplers reuse a list
            if count == 0:
                raise InvalidValue(
                    f"{type(self._sampler).__name__} gave nothing in pass {number + 1}. A sampler "
                    "must start afresh each time that it is iterated."
                )


def set_epoch(source: Any, epoch: int) -> None:
    """Tell a sampler or dataset, and a sampler inside it, which pass comes."""
    for candidate in (source, getattr(source, "sampler", None)):
        if callable(method := getattr(candidate, "set_epoch", None)):
            method(epoch)


def _is_stateless(sampler: Any) -> bool:
    inner = sampler.sampler if type(sampler) is data.BatchSampler else sampler
    return type(inner) in _STATELESS_SAMPLERS and getattr(inner, "generator", None) is None
