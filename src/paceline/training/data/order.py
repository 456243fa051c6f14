"""What the training loop sees of its data, whatever the kind of loader."""

import bisect
import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    rows: int = 0
    """The rows trained in this epoch, over all ranks."""
    steps: int = 0
    """The steps taken in this epoch."""

    def after(self, rows: int, closes_epoch: bool) -> "Position":
        if closes_epoch:
            return Position(self.epoch + 1)
        return Position(self.epoch, self.rows + rows, self.steps + 1)


@dataclass(frozen=True)
class Step:
    batch: Any
    rows: int
    """This rank's rows. It is 0 if the batch only keeps the rank in step with the others."""
    step_rows: int
    before: Position
    after: Position

    @property
    def opens_epoch(self) -> bool:
        return self.before.steps == 0

    @property
    def closes_epoch(self) -> bool:
        return self.after.epoch > self.before.epoch


class Feed(Protocol):
    def steps(self, start: Position, states: list[Any]) -> Generator[Step, None, None]:
        """Yield every step from `start` on. `states` are each saved rank's `state()`."""

    def state(self) -> Any:
        """Return what this rank needs, beside the position, to go on after the last step."""

    def fingerprint(self, epoch: int) -> dict[str, int]:
        """Return what is known in advance of the epoch's "rows", "content" and "order"."""

    def steps_until(self, position: Position, epoch: int) -> int | None:
        """Return the steps from `position` to the start of `epoch`, if they can be known."""

    def position_after(self, steps: int) -> Position:
        """Return the position after `steps`, for a checkpoint that counts only steps."""


@dataclass(frozen=True)
class Share:
    """One rank's part of one step, as places in the epoch's order of rows."""

    places: range
    step: range
    """The places of the whole step, over all ranks."""
    is_filler: bool = False
    """The rank has no rows of its own, and replays another's at weight zero."""

    @property
    def rows(self) -> int:
        return 0 if self.is_filler else len(self.places)


class Dealing(Protocol):
    def steps_from(self, start: int) -> int:
        """Return the steps that are left once `start` rows of the epoch are trained."""

    def shares_from(self, start: int, rank: int) -> Iterator[Share]: ...


@dataclass(frozen=True)
class RowDealing:
    """Each step takes the next `step_rows` rows, and splits them as evenly as possible."""

    rows: int
    step_rows: int
    ranks: int
    drop_last: bool = False
    fewest_rows: int = 1
    """A short last step goes to fewer ranks rather than give one less than this."""

    def steps_from(self, start: int) -> int:
        return len(self._starts(start))

    def shares_from(self, start: int, rank: int) -> Iterator[Share]:
        for first in self._starts(start):
            step = range(first, min(first + self.step_rows, self.rows))
            fewest = self.fewest_rows if len(step) < self.step_rows else 1
            busy = max(1, min(self.ranks, len(step) // fewest))
            size, extra = divmod(len(step), busy)
            index = rank % busy
            begin = index * size + min(index, extra)
            yield Share(step[begin : begin + size + (index < extra)], step, rank >= busy)

    def _starts(self, start: int) -> range:
        stop = self.rows - self.step_rows + 1 if self.drop_last else self.rows
        return range(start, stop, self.step_rows)


class OwnDealing:
    """Each rank takes its own batches in turn. Places are in that rank's own order of rows."""

    def __init__(self, batch_sizes: Sequence[Sequence[int]]) -> None:
        self._own_edges = [[0, *itertools.accumulate(sizes)] for sizes in batch_sizes]
        steps = map(sum, itertools.zip_longest(*batch_sizes, fillvalue=0))
        self._edges = [0, *itertools.accumulate(steps)]

    def steps_from(self, start: int) -> int:
        return len(self._steps(start))

    def shares_from(self, start: int, rank: int) -> Iterator[Share]:
        own = self._own_edges[rank]
        for step in self._steps(start):
            last = min(step, len(own) - 2)
            whole = range(self._edges[step], self._edges[step + 1])
            yield Share(range(own[last], own[last + 1]), whole, is_filler=last < step)

    def _steps(self, start: int) -> range:
        return range(bisect.bisect_left(self._edges, start), len(self._edges) - 1)


class BatchDealing:
    """Batches stay whole, and are dealt round-robin."""

    def __init__(self, batch_sizes: Sequence[int], ranks: int) -> None:
        self._edges = [0, *itertools.accumulate(batch_sizes)]
        self._ranks = ranks

    def steps_from(self, start: int) -> int:
        return len(self._first_batches(start))

    def shares_from(self, start: int, rank: int) -> Iterator[Share]:
        for first in self._first_batches(start):
            edges = self._edges[first : first + self._ranks + 1]
            busy = len(edges) - 1
            own = range(edges[rank % busy], edges[rank % busy + 1])
            yield Share(own, range(edges[0], edges[-1]), rank >= busy)

    def _first_batches(self, start: int) -> range:
        return range(bisect.bisect_left(self._edges, start), len(self._edges) - 1, self._ranks)
