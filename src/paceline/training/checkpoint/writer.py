"""The chief's writer of checkpoints: one at a time, in the background, then retention."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable
from typing import Any

from paceline.common.heartbeat import own_heartbeat
from paceline.errors import CheckpointError
from paceline.store.checkpoints import CheckpointManifest, Checkpoints, expendable, manifest_of
from paceline.training.current_run import CurrentRun

TIMER, SCRIPT = "timer", "script"
_TIMER_SAVES_KEPT_OUTSIDE_A_RUN = 2


class UnfitCopy(Exception):
    """The copy of the state is torn or has diverged, so nothing is written."""


class CheckpointWriter:
    def __init__(self, run: CurrentRun | None, checkpoints: Checkpoints) -> None:
        self._run, self.checkpoints = run, checkpoints
        self.error: CheckpointError | None = None
        self.has_skipped = False
        self._thread: threading.Thread | None = None
        self._written: list[CheckpointManifest] = []
        self._number = 0
        if run:
            self.checkpoints.remove_unfinished()
            self._number = max((m.number for m in self.checkpoints.published()), default=0)

    def write_in_background(
        self, manifest: CheckpointManifest, store: Callable[[CheckpointManifest], None]
    ) -> None:
        """`store` runs in another thread, so it may only use copies of the training state."""
        self.wait()
        own_heartbeat().writing, self.has_skipped = True, False
        self._thread = threading.Thread(
            target=self.write, args=(manifest, store), name="checkpoint-writer"
        )
        self._thread.start()

    def write(
        self, manifest: CheckpointManifest, store: Callable[[CheckpointManifest], None]
    ) -> None:
        """`store` writes and publishes. A failure is kept in `error`, for the loop to share."""
        own_heartbeat().writing = True
        self._number += 1
        manifest = dataclasses.replace(manifest, number=self._number)
        try:
            store(manifest)
            self._written.append(manifest)
            self._prune()
        except UnfitCopy:
            self.has_skipped = True
        except Exception as error:
            with contextlib.suppress(OSError):
                if manifest not in self._written:
                    self.checkpoints.remove(manifest.id)
            if not isinstance(error, OSError) and threading.current_thread() is not self._thread:
                raise  # from a callback of the user's, who needs its traceback
            self.error = CheckpointError(
                f"the checkpoint of step {manifest.step} could not be written to "
                f"{self.checkpoints.folder}: {error}. Older checkpoints are whole. Make room or "
                "mend the storage, then resume."
            )
        finally:
            own_heartbeat().writing = False

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
            self._thread = None

    def add_validation(
        self, checkpoint_id: str, metrics: dict[str, Any], score: float | None
    ) -> None:
        """For a validation that comes after the checkpoint of its step."""
        self.wait()
        document = manifest_of(self.checkpoints.folder / checkpoint_id)
        if manifest := document.read():
            metrics = {**(manifest.validation or {}), **metrics}
            score = manifest.score if score is None else score
            document.write(dataclasses.replace(manifest, validation=metrics, score=score))

    def _prune(self) -> None:
        if self._run:
            plan = self._run.plan
            is_asked = plan.limits_own_checkpoints or plan.experiment is not None
            ours = [m for m in self.checkpoints.published() if is_asked or m.reason != SCRIPT]
            surplus = expendable(ours, plan.keep_latest, plan.keep_best)
        else:  # what the script asked for is never removed
            timer_saves = [manifest for manifest in self._written if manifest.reason == TIMER]
            surplus = expendable(timer_saves, _TIMER_SAVES_KEPT_OUTSIDE_A_RUN, keep_best=0)
        for manifest in surplus:
            self.checkpoints.remove(manifest.id)
        self._written = [manifest for manifest in self._written if manifest not in surplus]
