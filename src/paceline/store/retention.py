"""Which checkpoints of a run to keep."""

from collections.abc import Sequence

from paceline.store.checkpoints import Manifest

# The second is what a resume falls back on when the newest turns out to be damaged.
_FEWEST_LATEST = 2


def best_first(checkpoints: Sequence[Manifest]) -> list[Manifest]:
    """The checkpoints that have a score. The earlier one wins a tie."""
    scored = [checkpoint for checkpoint in checkpoints if checkpoint.score is not None]
    return sorted(scored, key=lambda checkpoint: (checkpoint.score, checkpoint.number))


def expendable(checkpoints: Sequence[Manifest], keep_latest: int, keep_best: int) -> list[Manifest]:
    """Of `checkpoints`, oldest first, those that are neither latest nor best in their `fit`."""
    kept: set[str] = set()
    for fit in {checkpoint.fit for checkpoint in checkpoints}:
        own = [checkpoint for checkpoint in checkpoints if checkpoint.fit == fit]
        latest = own[-max(keep_latest, _FEWEST_LATEST) :]
        kept.update(checkpoint.id for checkpoint in (*latest, *best_first(own)[:keep_best]))
    return [checkpoint for checkpoint in checkpoints if checkpoint.id not in kept]
