"""Training batches from a source that each rank reads by itself, and that may run dry early."""

import copy
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any, Protocol

from paceline.core import random_state
from paceline.core.distributed import DistributedContext
from paceline.errors import InvalidValue
from paceline.pytorch.data import workers
from paceline.pytorch.data.epochs import set_epoch
from paceline.pytorch.data.feed import Position, Step
from paceline.pytorch.data.loader import DataLoader
from paceline.seeds import derive, seed_host

_DRY: Any = object()


class Source(Protocol):
    length: int | None

    def open(self, epoch: int, done: int, state: Any) -> tuple[Iterator[Any], int]:
        """This rank's batches of an epoch in which `done` are trained, and how many to skip."""

    def state(self) -> Any: ...


class IterableSource:
    """A paceline loader over an iterable dataset."""

    def __init__(self, recipe: DataLoader) -> None:
        self._dataset = recipe.dataset
        self._loader = recipe._build(
            batch_size=recipe.batch_size,
            drop_last=recipe.drop_last,
            generator=None,
            persistent_workers=False,  # they would carry random state from epoch to epoch
        )
        self.length: int | None = len(recipe) if hasattr(recipe.dataset, "__len__") else None
        # Workers iterate copies of the dataset, so the state of the original says nothing.
        self.has_state = recipe.num_workers == 0 and all(
            hasattr(recipe.dataset, method) for method in ("state_dict", "load_state_dict")
        )

    def open(self, epoch: int, done: int, state: Any) -> tuple[Iterator[Any], int]:
        set_epoch(self._dataset, epoch)
        if state is None or not self.has_state:
            return workers.start(self._loader), done
        self._dataset.load_state_dict(state)
        return workers.start(self._loader), 0

    def state(self) -> Any:
        return copy.deepcopy(self._dataset.state_dict()) if self.has_state else None


class PlainSource:
    """A torch loader that the trial has sharded and positioned itself."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._rest: Iterator[Any] = iter(())
        try:
            self.length: int | None = len(loader)
        except TypeError:
            self.length = None

    def open(self, epoch: int, done: int, state: Any) -> tuple[Iterator[Any], int]:
        if self.length is None:
            return self._pass(epoch), 0
        return itertools.islice(self._repeating(epoch), max(self.length - done, 0)), 0

    def state(self) -> None:
        return None

    def _repeating(self, epoch: int) -> Iterator[Any]:
        """A loader that repeats by itself goes on where it was. Any other starts again."""
        for batch in self._rest:
            yield batch
        self._rest = self._pass(epoch)
        for batch in self._rest:
            yield batch

    def _pass(self, epoch: int) -> Iterator[Any]:
        set_epoch(self._loader, epoch)
        return workers.start(self._loader)


class StreamFeed:
    """Reads one batch ahead, so the ranks know which step is an epoch's last."""

    def __init__(
        self,
        source: Source,
        distributed: DistributedContext,
        seed: int,
        count_rows: Callable[[Any], int],
    ) -> None:
        self._source, self._distributed, self._count_rows = source, distributed, count_rows
        self._seed = derive(seed, "stream", distributed.rank)
        lengths = distributed.allgather(source.length)
        self._length = None if None in lengths else max(filter(None, lengths), default=None)
        self._state: Any = None
        self._filler: Any = _DRY

    def steps(self, start: Position, states: list[Any]) -> Generator[Step, None, None]:
        ranks = self._distributed.size
        state = states[self._distributed.rank] if len(states) == ranks else None
        position = start
        if states and len(states) != ranks:
            position = Position(start.epoch, start.rows, start.steps * len(states) // ranks)
        self._state = state
        while True:
            position = yield from self._epoch(position, state)
            state = None

    def state(self) -> Any:
        return self._state

    def steps_until(self, position: Position, epoch: int) -> int | None:
        if self._length is None:
            return None
        return max((epoch - position.epoch) * self._length - position.steps, 0)

    def position_after(self, steps: int) -> Position:
        epoch, steps = divmod(steps, self._length) if self._length else (0, steps)
        return Position(epoch, 0, steps)

    def _epoch(self, position: Position, state: Any) -> Generator[Step, None, Position]:
        epoch = position.epoch
        with random_state.forked():
            seed_host(derive(self._seed, epoch))
            batches, skip = self._source.open(epoch, position.steps, state)
        for index in range(skip):
            self._fetch(batches, epoch, index)
        ahead = self._fetch(batches, epoch, position.steps)
        while position.epoch == epoch:
            batch, self._state = ahead, self._source.state()
            ahead = _DRY if batch is _DRY else self._fetch(batches, epoch, position.steps + 1)
            rows = 0 if batch is _DRY else self._count_rows(batch)
            all_rows, more = zip(
                *self._distributed._exchange([rows, ahead is not _DRY]), strict=True
            )
            if not any(all_rows):
                if position.steps == 0:
                    raise InvalidValue(
                        f"the training loader gave no batch in epoch {epoch + 1}. A dataset must "
                        "start afresh each time that it is iterated."
                    )
                return Position(epoch + 1)
            if not any(more):
                self._state = None  # the next epoch starts a fresh pass
            batch = self._own_or_filler(batch, all_rows)
            after = position.after(int(sum(all_rows)), closes_epoch=not any(more))
            yield Step(batch, rows, int(sum(all_rows)), position, after)
            position = after
        return position

    def _own_or_filler(self, batch: Any, all_rows: tuple[float, ...]) -> Any:
        if all(all_rows):
            self._filler = _DRY
        elif self._filler is _DRY:  # a rank has just run dry, and borrows a batch to replay
            lender = next(rank for rank, rows in enumerate(all_rows) if rows)
            offered = batch if self._distributed.rank == lender else None
            self._filler = self._distributed.allgather(offered)[lender]
        return copy.deepcopy(self._filler) if batch is _DRY else batch

    def _fetch(self, batches: Iterator[Any], epoch: int, index: int) -> Any:
        """Seeded by its place, so that reading ahead or skipping changes no other draw."""
        with random_state.forked():
            seed_host(derive(self._seed, epoch, index))
            return next(batches, _DRY)
