"""Training batches from a source that each rank reads by itself, and that may end early."""

import copy
import functools
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from torch.utils import data

from paceline.common.seeds import derive, seed_host
from paceline.errors import InvalidValue
from paceline.training import random_state
from paceline.training.console import notice
from paceline.training.data import workers
from paceline.training.data.fingerprints import digest
from paceline.training.data.loader import Recipe, set_epoch
from paceline.training.data.order import Position, Step
from paceline.training.distributed import DistributedContext, borrow_batch

_EXHAUSTED: Any = object()
_STATE_KEY = "__paceline_stream__"

Weigh = Callable[[Any], tuple[Any, int]]
"""Turns what a source yields into the batch and its rows."""


class Counted(NamedTuple):
    """A batch, and the rows that were collated into it."""

    batch: Any
    rows: int


class Source:
    """Any iterable, left to behave as it does."""

    is_positioned_by_script = False

    def __init__(self, loader: Any, stateful: Any) -> None:
        self.loader = loader
        methods = ("state_dict", "load_state_dict")
        self._stateful: Any = stateful if all(hasattr(stateful, name) for name in methods) else None
        self._first_state: Any = None
        self.is_one_shot = isinstance(loader, Iterator) and not isinstance(loader, data.DataLoader)
        self.can_start_again = not self.is_one_shot and self._stateful is None
        """A pass that is begun and dropped does not move the start of the next."""
        try:
            self.length: int | None = len(loader)
        except TypeError:
            self.length = None

    def open(self, epoch: int, done: int) -> Iterator[Any]:
        """Start a pass, from the loaded state if there is one. `done` steps are trained."""
        return workers.start(self.loader)

    def state(self) -> Any:
        return copy.deepcopy(self._stateful.state_dict()) if self._stateful is not None else None

    def load(self, state: Any) -> bool:
        """Return True if the source has taken the state."""
        if state is None or self._stateful is None:
            return False
        self._first_state = self.state()
        self._stateful.load_state_dict(state)
        return True

    def unload(self) -> None:
        self._stateful.load_state_dict(self._first_state)


class RecipeSource(Source):
    """A paceline loader over an iterable dataset, or one without batches of its own making."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        # Workers iterate copies of the dataset, so the state of the original says nothing.
        super().__init__(counting(recipe), recipe.dataset if recipe.num_workers == 0 else None)

    def open(self, epoch: int, done: int) -> Iterator[Any]:
        set_epoch(self._recipe.dataset, epoch)
        set_epoch(self._recipe.sampler, epoch)
        return super().open(epoch, done)


class PlainSource(Source):
    """A torch loader that the script has sharded and positioned itself."""

    is_positioned_by_script = True

    def __init__(self, loader: Any) -> None:
        super().__init__(loader, None)
        self._rest: Iterator[Any] = iter(())

    def open(self, epoch: int, done: int) -> Iterator[Any]:
        if self.length is None:
            return self._pass(epoch)
        return itertools.islice(self._repeating(epoch), max(self.length - done, 0))

    def _repeating(self, epoch: int) -> Iterator[Any]:
        """A loader that repeats by itself goes on where it was. Any other starts again."""
        for batch in self._rest:
            yield batch
        self._rest = self._pass(epoch)
        for batch in self._rest:
            yield batch

    def _pass(self, epoch: int) -> Iterator[Any]:
        set_epoch(self.loader, epoch)
        return workers.start(self.loader)


def counting(recipe: Recipe) -> "data.DataLoader[Any]":
    """Build a loader of `Counted` batches, unless the dataset's items may be batches already."""
    options: dict[str, Any] = {"batch_size": recipe.batch_size, "drop_last": recipe.drop_last}
    if not isinstance(recipe.dataset, data.IterableDataset):
        options["sampler"] = recipe.sampler
    if (recipe.batch_size or 0) > 1:
        options["collate_fn"] = functools.partial(_count, recipe.collate_fn or data.default_collate)
    # Persistent workers would carry random state from epoch to epoch.
    return recipe.build(generator=None, persistent_workers=False, **options)


def _count(collate: Callable[[Any], Any], rows: list[Any]) -> Counted:
    return Counted(collate(rows), len(rows))


class _Pass:
    """This rank's batches of one epoch. While all ranks read the same, they take turns."""

    def __init__(
        self,
        source: Source,
        distributed: DistributedContext,
        seed: int,
        position: Position,
        place: dict[str, Any],
    ) -> None:
        self._distributed, self._seed, self._epoch = distributed, seed, position.epoch
        self.index: int = place.get("index", 0)
        self.seeds_by_rank = source.is_positioned_by_script or place.get("seeds_by_rank", False)
        is_alone = self.seeds_by_rank or distributed.size == 1
        self.is_shared: bool = place.get("is_shared", True) and not is_alone
        self.waiting: deque[Any] = deque()
        self._is_over = False
        with random_state.forked():
            seed_host(derive(self._seed_of(self.seeds_by_rank), self._epoch))
            self._batches = source.open(self._epoch, position.steps)

    def next(self) -> Any:
        """Return this rank's next batch. While the stream is shared, this is a collective."""
        if self._is_over:
            return _EXHAUSTED
        if self.is_shared:
            for count in (1, self._distributed.size - 1):  # ranks that differ show it at once
                fetched = [self._fetch() for _ in range(count)]
                self.waiting += fetched
                own = digest([-1 if each is _EXHAUSTED else digest(each) for each in fetched])
                if len({theirs for (theirs,) in self._distributed.allgather_numbers([own])}) > 1:
                    self.is_shared = False
                    return self.waiting.popleft()
            turns, self.waiting = self.waiting, deque()
            self._is_over = turns[-1] is _EXHAUSTED
            return turns[self._distributed.rank]
        return self.waiting.popleft() if self.waiting else self._fetch()

    def _fetch(self) -> Any:
        """Read a batch, seeded by its index, so that reading ahead or skipping changes no draw."""
        with random_state.forked():
            seed_host(derive(self._seed_of(not self.is_shared), self._epoch, self.index))
            self.index += 1
            return next(self._batches, _EXHAUSTED)

    def _seed_of(self, is_own: bool) -> int:
        return derive(self._seed, "stream", self._distributed.rank if is_own else 0)


class StreamFeed:
    """Reads one batch ahead, so the ranks know which step is an epoch's last."""

    def __init__(
        self, source: Source, distributed: DistributedContext, seed: int, weigh: Weigh
    ) -> None:
        self._source, self._distributed, self._seed, self._weigh = source, distributed, seed, weigh
        lengths = distributed.allgather(source.length)
        self._length = None if None in lengths else max(filter(None, lengths), default=None)
        self._pass: _Pass | None = None
        self._ahead = self._filler = _EXHAUSTED
        self._place: dict[str, Any] = {}
        self._first: int | None = None
        self._passes = 0

    def steps(self, start: Position, states: list[Any]) -> Generator[Step, None, None]:
        """Bring the stream to its place at once, and return the steps from there."""
        ranks, position, saved = self._distributed.size, start, dict[str, Any]()
        if len(states) == ranks:
            saved = _place_in(states[self._distributed.rank], start)
            self._filler = saved.get("filler", _EXHAUSTED)
        elif states:
            position = Position(start.epoch, start.rows, start.steps * len(states) // ranks)
        self._open(position, saved)
        return self._epochs(position)

    def _epochs(self, position: Position) -> Generator[Step, None, None]:
        while True:
            position = yield from self._epoch(position)
            self._open(position, {})

    def state(self) -> Any:
        """Include digests of the epoch's first batch and of the next, for a resume to check."""
        checks = {"first": self._first, "next": digest(self._ahead), "passes": self._passes}
        filler = {} if self._filler is _EXHAUSTED else {"filler": self._filler}
        return {_STATE_KEY: {**self._place, **checks, **filler}}

    def fingerprint(self, epoch: int) -> dict[str, int]:
        return {}

    def steps_until(self, position: Position, epoch: int) -> int | None:
        if self._length is None:
            return None
        turns = self._distributed.size if self._pass and self._pass.is_shared else 1
        return max((epoch - position.epoch) * -(-self._length // turns) - position.steps, 0)

    def position_after(self, steps: int) -> Position:
        epoch, steps = divmod(steps, self._length) if self._length else (0, steps)
        return Position(epoch, 0, steps)

    def _open(self, position: Position, saved: dict[str, Any]) -> None:
        """Leave `_ahead` at the batch of `position`."""
        source, passes = self._source, saved.get("passes", 0)
        if source.is_positioned_by_script:
            self._start(position, {"index": position.steps})
            return
        if source.is_one_shot and self._ahead is not _EXHAUSTED:
            return  # the script has left the last epoch early, and its iterator goes on
        if not position.steps:
            is_same_source = passes > 1 or position.epoch == 1
            if passes and is_same_source and source.can_start_again:
                self._find_pass(Position(position.epoch - 1), saved)
            self._start(position, {})
            self._first, self._passes = digest(self._ahead), (passes or self._passes) + 1
            return
        self._first, self._passes = saved.get("first"), passes or 1
        if self._all_agree(has_state := source.load(saved.get("source"))):
            self._start(position, saved)
            if self._is_at(saved.get("next")):
                return
        if has_state:
            source.unload()  # it leaves something out, such as a shuffle buffer
        stream = self._find_pass(position, saved)
        for _ in range(position.steps):
            self._ahead = stream.next()
        if not self._is_at(saved.get("next")):
            notice(
                "the data does not come in the order that it had before, so this resume is not "
                "exact: in this epoch, some rows come twice and some never. Seed the stream's "
                "shuffle."
            )

    def _find_pass(self, position: Position, saved: dict[str, Any]) -> _Pass:
        """Restart the saved pass. A source may shuffle by its count of passes, so replay those."""
        place = {"seeds_by_rank": saved.get("seeds_by_rank", False)}
        stream = self._start(position, place)
        for _ in range(saved.get("passes", 1) - 1 if self._source.can_start_again else 0):
            if self._is_at(saved.get("first")):
                break
            stream = self._start(position, place)
        return stream

    def _start(self, position: Position, place: dict[str, Any]) -> _Pass:
        self._pass = None  # first, to end its workers
        self._pass = _Pass(self._source, self._distributed, self._seed, position, place)
        self._ahead = self._pass.next()
        return self._pass

    def _is_at(self, expected: int | None) -> bool:
        return self._all_agree(expected in (None, digest(self._ahead)))

    def _all_agree(self, own: bool) -> bool:
        return all(answer for (answer,) in self._distributed.allgather_numbers([own]))

    def _epoch(self, position: Position) -> Generator[Step, None, Position]:
        epoch, stream = position.epoch, self._pass
        assert stream is not None
        while position.epoch == epoch:
            self._place = {
                "source": None if stream.waiting else self._source.state(),
                "index": stream.index,
                "is_shared": stream.is_shared,
                "seeds_by_rank": stream.seeds_by_rank,
            }
            given, self._ahead = (
                self._ahead,
                _EXHAUSTED if self._ahead is _EXHAUSTED else stream.next(),
            )
            batch, rows = (_EXHAUSTED, 0) if given is _EXHAUSTED else self._weigh(given)
            all_rows, more = zip(
                *self._distributed.allgather_numbers([rows, self._ahead is not _EXHAUSTED]),
                strict=True,
            )
            if not any(all_rows):
                if position.steps == 0:
                    raise InvalidValue(
                        f"the training loader gave no batch in epoch {epoch + 1}. A dataset must "
                        "start afresh each time that it is iterated."
                    )
                return Position(epoch + 1)
            batch = self._own_or_filler(batch, all_rows)
            after = position.after(int(sum(all_rows)), closes_epoch=not any(more))
            yield Step(batch, rows, int(sum(all_rows)), position, after)
            position = after
        return position

    def _own_or_filler(self, batch: Any, all_rows: tuple[float, ...]) -> Any:
        if all(all_rows):
            self._filler = _EXHAUSTED
        elif self._filler is _EXHAUSTED:  # a rank has just run out, and borrows a batch to replay
            self._filler = borrow_batch(self._distributed, batch, all_rows)
        return copy.deepcopy(self._filler) if batch is _EXHAUSTED else batch


def _place_in(state: Any, position: Position) -> dict[str, Any]:
    """Unpack a saved state. Format 1 stored only the source's, and seeded each rank apart."""
    if isinstance(state, dict) and _STATE_KEY in state:
        return dict(state[_STATE_KEY])
    return {"source": state, "index": position.steps, "seeds_by_rank": True}
