"""Where a `fit` stands. Every checkpoint's manifest holds a copy."""

from dataclasses import dataclass, field
from typing import Any

from paceline.training.data.feed import Position
from paceline.training.recorder import RecordMark


@dataclass
class Progress:
    seed: int
    """Of the data order."""
    step: int = 0
    position: Position = field(default_factory=Position)
    window_epoch: int = 0
    """The epoch in which the open aggregation window began."""
    validated_at: int | None = None
    validation_due: bool = False
    """A validation was due at this step, and is not done yet."""
    checkpoint_due: bool = False
    best_score: float | None = None
    stopped_in_launch: int | None = None
    """The trial's own stop took effect here. Only a later `resume` trains on."""
    launch: int | None = None
    """That last trained it. In the same one, a start is an automatic restart."""
    data: dict[str, Any] | None = None
    """The fingerprint of the open epoch's data."""
    record: RecordMark = field(default_factory=RecordMark)
