"""Hooks into the training loop."""

import inspect
from collections.abc import Mapping
from typing import Any

from paceline.common.heartbeat import Phase, own_heartbeat
from paceline.common.python_code import is_overridden
from paceline.errors import InvalidType
from paceline.training.console import notice
from paceline.training.stateful import Adapter, Saved


class PyTorchCallback:
    """Override any of these. They run on every rank unless they say otherwise."""

    def on_trial_startup(self, first_batch_idx: int, checkpoint_uuid: str | None) -> None:
        """Called before the loaders are built and the checkpoint is loaded."""

    def on_trial_shutdown(self) -> None:
        """Called when `fit` ends, also by an exception."""

    def on_training_start(self) -> None:
        """Called after the checkpoint is loaded, before the first batch."""

    def on_training_epoch_start(self, epoch_idx: int) -> None:
        """Called before an epoch's first batch, but not on a resume inside the epoch."""

    def on_training_epoch_end(self, epoch_idx: int) -> None:
        """Called after an epoch's last batch."""

    def on_training_workload_end(
        self, avg_metrics: dict[str, Any], batch_metrics: list[dict[str, Any]]
    ) -> None:
        """Called after each report of training metrics."""

    def on_validation_start(self) -> None:
        """Called before each validation."""

    def on_validation_epoch_start(self) -> None:
        """Called before the first `evaluate_batch` of a validation."""

    def on_validation_epoch_end(self, outputs: list[Any]) -> None:
        """Called with what `evaluate_batch` returned on this rank."""

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        """Called with the reduced metrics. The chief's edits to them are reported."""

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None:
        """May edit the checkpoint before it is applied."""

    def on_checkpoint_save_start(self, checkpoint: dict[str, Any]) -> None:
        """Chief only. May add keys to the checkpoint."""

    def on_checkpoint_end(self, checkpoint_dir: str) -> None:
        """Chief only. An older name of `on_checkpoint_write_end`."""

    def on_checkpoint_write_end(self, checkpoint_dir: str) -> None:
        """Chief only. Files added to the folder are kept. Makes saves synchronous."""

    def on_checkpoint_upload_end(self, uuid: str) -> None:
        """Called once the checkpoint is published. Makes saves synchronous."""

    def state_dict(self) -> dict[str, Any]:
        """Chief only. Return the state to save under the callback's name."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""


class Callbacks(Adapter):
    """A trial's callbacks, by name, called in order."""

    def __init__(self, named: Mapping[str, PyTorchCallback]) -> None:
        if not isinstance(named, Mapping):
            raise InvalidType(
                f"build_callbacks returned a {type(named).__name__}. Return a dict of names to "
                "callbacks, as in {'log': MyCallback()}."
            )
        super().__init__()
        self.named, self.runs_user_code = dict(named), bool(named)
        self.mismatch_hint = ", or edit the checkpoint in a callback's on_checkpoint_load_start"
        self.edits_checkpoints = self.use_any("on_checkpoint_save_start")
        self.needs_files = self.use_any(
            "on_checkpoint_end", "on_checkpoint_write_end", "on_checkpoint_upload_end"
        )

    def shared_state(self) -> dict[str, Any]:
        return {"callbacks": {name: each.state_dict() for name, each in self.named.items()}}

    def load_shared(self, saved: Saved) -> None:
        states = saved.shared.get("callbacks", {})
        for name, callback in self.named.items():
            if name in states:
                callback.load_state_dict(states[name])
            elif callback.state_dict():
                notice(f"the checkpoint has no state for the callback '{name}', which starts anew.")

    def before_load(self, checkpoint: dict[str, Any]) -> None:
        self.call("on_checkpoint_load_start", checkpoint)

    def before_training(self) -> None:
        self.call("on_training_start")

    def after_report(self, means: dict[str, Any], steps: list[dict[str, Any]]) -> None:
        self.call("on_training_workload_end", avg_metrics=means, batch_metrics=steps)

    def before_save(self, checkpoint: dict[str, Any]) -> None:
        self.call("on_checkpoint_save_start", checkpoint)

    def after_write(self, folder: str) -> None:
        self.call("on_checkpoint_end", folder)
        self.call("on_checkpoint_write_end", folder)

    def after_save(self, checkpoint_id: str) -> None:
        self.call("on_checkpoint_upload_end", uuid=checkpoint_id)

    def call(self, hook: str, *args: Any, **kwargs: Any) -> None:
        for method in self._methods(hook):
            own_heartbeat().beat(Phase.CALLBACKS)
            method(*args, **kwargs)

    def start_epoch(self, epoch: int) -> None:
        for method in self._methods("on_training_epoch_start"):
            own_heartbeat().beat(Phase.CALLBACKS)
            method(*([epoch] if inspect.signature(method).parameters else []))

    def shut_down(self) -> None:
        for method in reversed(self._methods("on_trial_shutdown")):
            own_heartbeat().beat(Phase.CALLBACKS)
            method()

    def use_any(self, *hooks: str) -> bool:
        return any(self._methods(hook) for hook in hooks)

    def _methods(self, hook: str) -> list[Any]:
        methods = (getattr(callback, hook, None) for callback in self.named.values())
        return [method for method in methods if method and is_overridden(method, PyTorchCallback)]
