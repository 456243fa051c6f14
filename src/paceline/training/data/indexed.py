"""Training and validation batches from a dataset that can be indexed."""

import itertools
import zlib
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data

from paceline.common.seeds import derive, seed_host
from paceline.errors import InvalidValue
from paceline.training import random_state
from paceline.training.console import notice_once
from paceline.training.data.fingerprints import describe_dataset, digest, is_each_ranks_own
from paceline.training.data.loader import Recipe, is_stateless, set_epoch
from paceline.training.data.order import (
    BatchDealing,
    Dealing,
    OwnDealing,
    Position,
    RowDealing,
    Share,
    Step,
)
from paceline.training.data.workers import KeyedLoader, SeededKeys
from paceline.training.distributed import DistributedContext

# A sampler that gives more than this many times its length, and items, is taken to have no end.
_MOST_LENGTHS, _FEWEST_ITEMS_OF_NO_END = 4, 1000


@dataclass(frozen=True)
class EpochOrder:
    keys: Sequence[Any] | torch.Tensor
    dealing: Dealing
    first_place: int = 0
    """Keeps the seeds of ranks with rows of their own apart."""

    def keys_at(self, places: range) -> list[Any]:
        keys = self.keys[places.start : places.stop]
        return keys.tolist() if isinstance(keys, torch.Tensor) else list(keys)


class EpochOrders:
    """Makes each epoch's order, as a collective. Rows that all ranks draw are dealt among them."""

    def __init__(
        self,
        recipe: Recipe,
        distributed: DistributedContext,
        seed: int,
        global_batch_size: int | None,
        fewest_rows: int,
        needs_every_rank: bool,
    ) -> None:
        self._recipe, self._distributed, self._seed = recipe, distributed, seed
        self._fewest_rows, self._needs_every_rank = fewest_rows, needs_every_rank
        self._is_global = bool(
            global_batch_size and recipe.batch_size == global_batch_size // distributed.size
        )
        per_rank = recipe.batch_size or 0
        self._step_rows = (
            (global_batch_size or 0) if self._is_global else per_rank * distributed.size
        )
        self._shuffle = recipe.shuffle
        self._is_own_dataset = is_each_ranks_own(recipe, distributed)
        self._passes: _SamplerPasses | None = None
        sampler = recipe.batch_sampler if recipe.has_own_batches else recipe.sampler
        is_torchs = type(sampler) is data.DistributedSampler and not self._is_own_dataset
        if is_torchs and sampler.num_replicas == distributed.size:  # dealt, so any size will do
            self._shuffle = sampler.shuffle
        elif recipe.has_own_batches or recipe.has_own_sampler:
            self._passes = _SamplerPasses(sampler, seed, recipe.dataset)

    def of(self, epoch: int) -> EpochOrder:
        recipe, ranks = self._recipe, self._distributed.size
        keys = self._draw(epoch)
        if recipe.has_own_batches:
            keys = [batch for batch in map(list, keys) if batch]
        if self._is_own_dataset:
            return self._as_each_has_it(keys)
        if self._passes and ranks > 1:
            rows = itertools.chain.from_iterable(keys) if recipe.has_own_batches else keys
            bags, orders = zip(*self._distributed.allgather(_digests(list(rows))), strict=True)
            if len(set(bags)) > 1:
                return self._as_each_has_it(keys)
            if len(set(orders)) > 1 or recipe.has_own_batches:  # as with an unseeded generator
                keys = self._distributed.broadcast(keys)
        if recipe.has_own_batches:
            dealing = BatchDealing([len(batch) for batch in keys], ranks)
            return EpochOrder(list(itertools.chain.from_iterable(keys)), dealing)
        if recipe.drop_last and recipe.batch_size and not self._is_global:
            sizes = [recipe.batch_size] * (len(keys) // recipe.batch_size)
            return EpochOrder(keys, BatchDealing(sizes, ranks))
        return EpochOrder(
            keys, RowDealing(len(keys), self._step_rows, ranks, recipe.drop_last, self._fewest_rows)
        )

    def _as_each_has_it(self, keys: Any) -> EpochOrder:
        recipe, distributed = self._recipe, self._distributed
        notice_once(
            "each rank's loader has rows of its own, and keeps them. So batch_size is per rank, "
            "and the rows of a step depend on the world size."
        )
        if recipe.has_own_batches:
            sizes, keys = [len(batch) for batch in keys], list(itertools.chain.from_iterable(keys))
        else:
            size = recipe.batch_size_if_sharded or 1
            whole, rest = divmod(len(keys), size)
            sizes = [size] * whole + [rest] * (rest > 0 and not recipe.drop_last)
        all_sizes = distributed.allgather(sizes)
        if self._needs_every_rank and any(all_sizes) and not all(all_sizes):
            raise InvalidValue(
                f"the loader of rank {all_sizes.index([])} gives no batch. Give each rank one."
            )
        return EpochOrder(keys, OwnDealing(all_sizes), distributed.rank * 2**40)

    def _draw(self, epoch: int) -> Any:
        if self._passes:
            return self._passes.epoch(epoch)
        rows = len(self._recipe.dataset)
        if not self._shuffle:
            return range(rows)
        generator = torch.Generator().manual_seed(derive(self._seed, "order", epoch))
        return torch.randperm(rows, generator=generator, device="cpu")


class IndexedFeed:
    def __init__(self, recipe: Recipe, orders: EpochOrders, rank: int, seed: int) -> None:
        self._loader, self._dataset = KeyedLoader(recipe), recipe.dataset
        self._orders, self._rank, self._seed = orders, rank, seed
        self._latest: tuple[int, EpochOrder] | None = None

    def steps(self, start: Position, states: list[Any]) -> Generator[Step, None, None]:
        position = start
        while True:
            order, seed = self._order(position.epoch), derive(self._seed, "train", position.epoch)
            left = order.dealing.steps_from(position.rows)
            if left == 0:  # a resume with a larger batch may drop the rest of the epoch
                position = Position(position.epoch + 1)
            shares, ahead = itertools.tee(order.dealing.shares_from(position.rows, self._rank))
            batches = self._loader.load(_keys(order, ahead, seed), seed) if left else iter(())
            for batch, share in zip(batches, shares, strict=False):
                left -= 1
                after = position.after(share.step.stop - position.rows, closes_epoch=left == 0)
                yield Step(batch, share.rows, len(share.step), position, after)
                position = after

    def state(self) -> None:
        return None

    def fingerprint(self, epoch: int) -> dict[str, int]:
        return {**describe_dataset(self._dataset), "order": digest(self._order(epoch).keys)}

    def steps_until(self, position: Position, epoch: int) -> int:
        if epoch <= position.epoch:
            return 0
        dealing = self._order(position.epoch).dealing
        whole_epochs = epoch - position.epoch - 1
        return dealing.steps_from(position.rows) + whole_epochs * dealing.steps_from(0)

    def position_after(self, steps: int) -> Position:
        epoch, steps = divmod(steps, self._order(0).dealing.steps_from(0))
        shares = self._order(epoch).dealing.shares_from(0, self._rank)
        return Position(epoch, next(itertools.islice(shares, steps, None)).step.start, steps)

    def _order(self, epoch: int) -> EpochOrder:
        if self._latest is None or self._latest[0] != epoch:
            self._latest = (epoch, self._orders.of(epoch))
            if self._latest[1].dealing.steps_from(0) == 0:
                raise InvalidValue(
                    "the training loader gives no batch: its dataset is empty, or drop_last=True "
                    "drops the only one. Add rows or lower the batch size."
                )
        return self._latest[1]


class IndexedValidation:
    """Every validation sees the same rows, each once."""

    def __init__(self, recipe: Recipe, orders: EpochOrders, rank: int, seed: int) -> None:
        self._loader = KeyedLoader(recipe)
        self._order, self._rank = orders.of(0), rank
        self._seed = derive(seed, "validation")

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        """Yield a batch and its rows for each step, or (None, 0) where this rank has none."""
        shares, ahead = itertools.tee(self._order.dealing.shares_from(0, self._rank))
        own = (share for share in ahead if not share.is_filler)
        batches = self._loader.load(_keys(self._order, own, self._seed), self._seed)
        for share in shares:
            yield (None if share.is_filler else next(batches)), share.rows


def _keys(order: EpochOrder, shares: Iterator[Share], seed: int) -> Iterator[SeededKeys]:
    for share in shares:
        yield SeededKeys(order.keys_at(share.places), seed, order.first_place + share.places.start)


class _SamplerPasses:
    """An epoch is one pass over the sampler or, if that has no end, `len` items of it."""

    def __init__(self, sampler: Any, seed: int, dataset: Any) -> None:
        self._sampler, self._seed, self._dataset = sampler, seed, dataset
        self._next_epoch = 0
        self._endless: Iterator[list[Any]] | None = None
        self._read_ahead: deque[list[Any]] = deque()

    def epoch(self, epoch: int) -> list[Any]:
        if is_stateless(self._sampler):
            self._next_epoch, self._endless = epoch, None
        items: list[Any] = []
        with random_state.forked():
            while self._next_epoch <= epoch:  # on a resume, this replays the sampler's history
                items = self._next(self._next_epoch)
                self._next_epoch += 1
        return items

    def _next(self, epoch: int) -> list[Any]:
        if self._read_ahead:
            return self._read_ahead.popleft()
        if self._endless and (items := next(self._endless, [])):
            return items
        self._endless, lengths, count = self._lengths(epoch), [], 0
        for length in self._endless:
            lengths.append(length)
            count += len(length)
            if len(lengths) > _MOST_LENGTHS and count > _FEWEST_ITEMS_OF_NO_END:
                self._read_ahead += lengths[1:]
                return lengths[0]
        if not count:
            raise InvalidValue(
                f"{type(self._sampler).__name__} gave nothing in pass {epoch + 1}. A sampler "
                "must start afresh each time that it is iterated."
            )
        return list(itertools.chain.from_iterable(lengths))

    def _lengths(self, epoch: int) -> Iterator[list[Any]]:
        """Yield one pass, in pieces as long as the sampler or else the dataset."""
        seed_host(derive(self._seed, "pass", epoch))
        set_epoch(self._sampler, epoch)
        declared, piece, size = _length_of(self._sampler), [], 0
        most = declared or _length_of(self._dataset) or _FEWEST_ITEMS_OF_NO_END
        for item in self._sampler:
            is_batch = isinstance(item, list)
            piece.append(list(item) if is_batch else item)  # some samplers reuse a list
            size += len(item) if is_batch and not declared else 1
            if size >= most:
                yield piece
                piece, size, epoch = [], 0, epoch + 1
                seed_host(derive(self._seed, "epoch", epoch))
        if piece:
            yield piece


def _length_of(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None


def _digests(keys: list[Any]) -> tuple[int, int]:
    """Return two digests of the keys: one that ignores their order, and one that does not."""
    if all(isinstance(key, int | np.integer) for key in keys):
        array = np.asarray(keys, dtype=np.int64)
        return zlib.crc32(np.sort(array).data), zlib.crc32(array.data)
    names = list(map(repr, keys))
    bag = sorted(Counter(names).items())
    return zlib.crc32(repr(bag).encode()), zlib.crc32(repr(names).encode())
