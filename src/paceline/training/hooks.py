"""Where an adapter takes part in what a `Session` does."""

from collections.abc import Mapping
from typing import Any, Protocol


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class Hooks:
    """These do nothing. They run on every rank, unless they say otherwise."""

    def __init__(self, named: Mapping[str, Stateful] | None = None) -> None:
        self.named = dict(named or {})
        """The chief saves their state with each checkpoint, and every rank loads it."""
        self.edits_checkpoints = False
        """`before_save` counts on a checkpoint, so no snapshots are taken."""
        self.needs_files = False
        """`after_write` or `after_save` does something, so training waits for each save."""

    def before_load(self, checkpoint: dict[str, Any]) -> None:
        """May edit the checkpoint."""

    def before_training(self) -> None:
        """After the checkpoint is loaded, if there is one."""

    def after_report(self, means: dict[str, Any], steps: list[dict[str, Any]]) -> None:
        """With the training metrics since the last report."""

    def before_save(self, checkpoint: dict[str, Any]) -> None:
        """Chief only. May edit the checkpoint."""

    def after_write(self, folder: str) -> None:
        """Chief only. May add files."""

    def after_save(self, checkpoint_id: str) -> None:
        """Once the checkpoint is whole."""
