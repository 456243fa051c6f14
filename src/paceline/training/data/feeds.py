"""Choose how loaders are read, and say which promises a choice cannot keep."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from paceline.training.batches import data_length
from paceline.training.console import notice_once
from paceline.training.data import workers
from paceline.training.data.indexed import EpochOrders, IndexedFeed, IndexedValidation
from paceline.training.data.loader import Recipe
from paceline.training.data.order import Feed
from paceline.training.data.streams import (
    Counted,
    PlainSource,
    RecipeSource,
    Source,
    StreamFeed,
    counting,
)
from paceline.training.replica import Replica


@dataclass(frozen=True)
class Feeds:
    replica: Replica
    seed: int
    global_batch_size: int | None
    takes_any_iterable: bool = False
    """If False, a loader that is no recipe must shard and position itself."""
    count_rows: Callable[[Any], int] | None = None

    def for_training(self, loader: Any) -> Feed:
        distributed = self.replica.distributed
        if not isinstance(loader, Recipe) and not self.takes_any_iterable:
            notice_once(
                "a plain torch loader is used as it is: its order, its sharding and its place "
                "after a resume are the script's to get right."
            )
            return StreamFeed(PlainSource(loader), distributed, self.seed, self._weigh)
        if not isinstance(loader, Recipe) or loader.is_iterable:
            if distributed.size > 1:
                notice_once(
                    "each rank takes whole batches of a stream, so the rows of a step depend on "
                    "the world size, and a resume is exact only at the same size."
                )
            source = RecipeSource(loader) if isinstance(loader, Recipe) else Source(loader, loader)
            return StreamFeed(source, distributed, self.seed, self._weigh)
        if distributed.size > 1 and loader.has_own_batches:
            notice_once(
                "the batch sampler's batches are dealt whole to the ranks, so the rows of a step "
                "depend on the world size."
            )
        return IndexedFeed(loader, self._orders(loader, training=True), distributed.rank, self.seed)

    def for_validation(self, loader: Any) -> Iterable[tuple[Any, int]]:
        if isinstance(loader, Recipe) and not loader.is_iterable:
            rank = self.replica.distributed.rank
            return IndexedValidation(loader, self._orders(loader, training=False), rank, self.seed)
        return _OwnValidation(self, counting(loader) if isinstance(loader, Recipe) else loader)

    def _orders(self, loader: Recipe, *, training: bool) -> EpochOrders:
        modules = (module for model in self.replica.models for module in model.modules())
        has_batch_norm = any(isinstance(m, torch.nn.modules.batchnorm._BatchNorm) for m in modules)
        seed = self.seed
        if loader.generator is not None:
            seed = self.replica.distributed.broadcast(loader.generator.initial_seed())
        return EpochOrders(
            loader,
            self.replica.distributed,
            seed,
            self.global_batch_size,
            fewest_rows=2 if training and has_batch_norm else 1,  # BatchNorm refuses a single row
            needs_every_rank=training,
        )

    def _weigh(self, given: Any) -> tuple[Any, int]:
        batch = given.batch if isinstance(given, Counted) else given
        if isinstance(given, Counted) and not self.count_rows:
            return given
        try:
            return batch, max(int((self.count_rows or data_length)(batch)), 1)
        except (TypeError, ValueError):
            way = "Call set_batch_weight" if self.takes_any_iterable else "Define get_batch_length"
            notice_once(
                f"the rows in a {type(batch).__name__} cannot be counted, so all batches weigh "
                f"the same. {way} if they should not."
            )
            return batch, 1


@dataclass(frozen=True)
class _OwnValidation:
    """Each rank validates on whatever its loader gives."""

    feeds: Feeds
    loader: Any

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        for batch in workers.start(self.loader):
            yield self.feeds._weigh(batch)
