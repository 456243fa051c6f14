"""Training and validation batches from a dataset that can be indexed."""

import itertools
from collections.abc import Generator, Iterator
from typing import Any

from paceline.common.seeds import derive
from paceline.errors import InvalidValue
from paceline.training.data.epochs import EpochOrder, EpochOrders
from paceline.training.data.feed import Position, Step
from paceline.training.data.fingerprints import describe_dataset, digest
from paceline.training.data.loader import DataLoader
from paceline.training.data.order import Share
from paceline.training.data.workers import KeyedLoader, SeededKeys


class IndexedFeed:
    def __init__(self, recipe: DataLoader, orders: EpochOrders, rank: int, seed: int) -> None:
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

    def __init__(self, recipe: DataLoader, orders: EpochOrders, rank: int, seed: int) -> None:
        self._loader = KeyedLoader(recipe)
        self._order, self._rank = orders.of(0), rank
        self._seed = derive(seed, "validation")

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        """A batch and its rows for each step. Where this rank has none, that is (None, 0)."""
        shares, ahead = itertools.tee(self._order.dealing.shares_from(0, self._rank))
        own = (share for share in ahead if not share.is_filler)
        batches = self._loader.load(_keys(self._order, own, self._seed), self._seed)
        for share in shares:
            yield (None if share.is_filler else next(batches)), share.rows


def _keys(order: EpochOrder, shares: Iterator[Share], seed: int) -> Iterator[SeededKeys]:
    for share in shares:
        yield SeededKeys(order.keys_at(share.places), seed, order.first_place + share.places.start)
