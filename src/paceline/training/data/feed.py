"""What the training loop sees of its data, whatever the kind of loader."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    rows: int = 0
    """Trained in this epoch, over all ranks."""
    steps: int = 0
    """Taken in this epoch."""

    def after(self, rows: int, closes_epoch: bool) -> "Position":
        if closes_epoch:
            return Position(self.epoch + 1)
        return Position(self.epoch, self.rows + rows, self.steps + 1)


@dataclass(frozen=True)
class Step:
    batch: Any
    rows: int
    """This rank's. 0 if the batch is only there to keep the rank in step with the others."""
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
        """Every step from `start` on. `states` are what `state` gave on each rank of the save."""

    def state(self) -> Any:
        """What this rank needs, beside the position, to go on after the step last given."""

    def fingerprint(self, epoch: int) -> dict[str, int]:
        """Of its "rows", their "content" and their "order", what can be known beforehand."""

    def steps_until(self, position: Position, epoch: int) -> int | None:
        """The steps from `position` to the start of `epoch`, if they can be known."""

    def position_after(self, steps: int) -> Position:
        """For a checkpoint that counts only steps."""
