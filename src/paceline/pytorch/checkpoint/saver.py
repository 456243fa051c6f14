"""Save the state of a `fit`. Every rank calls these methods at the same steps."""

import time
from pathlib import Path
from typing import NoReturn

import torch

from paceline.core import random_state
from paceline.core.checkpoint_writer import CheckpointWriter
from paceline.core.cluster_info import get_cluster_info
from paceline.core.current_run import current_run
from paceline.core.parts import Part, PartWriter, files_of, write_part
from paceline.errors import CheckpointError
from paceline.pulse import Phase, own_pulse
from paceline.pytorch.checkpoint import sharded
from paceline.pytorch.checkpoint.files import write_files
from paceline.pytorch.checkpoint.resume import StartingPoint, machine
from paceline.pytorch.checkpoint.state import TrainingState
from paceline.pytorch.metrics import Metrics
from paceline.pytorch.reporting import Reporter
from paceline.records import to_json
from paceline.store.checkpoints import Manifest, new_checkpoint_id
from paceline.store.runs import Store
from paceline.util import jsonable

_HOOKS_THAT_NEED_FILES = (
    "on_checkpoint_end",
    "on_checkpoint_write_end",
    "on_checkpoint_upload_end",
)


class Saver:
    def __init__(
        self,
        description: dict[str, bytes],
        state: TrainingState,
        start: StartingPoint,
        fit: int,
        reporter: Reporter | None,
    ) -> None:
        self._state, self._origin, self._fit, self._reporter = state, start.origin, fit, reporter
        self._distributed = state.context.distributed
        run, self._description = current_run(), description
        self._checkpoints = run.files.checkpoints if run else Store().loose_checkpoints
        self._writer = CheckpointWriter(run, self._checkpoints) if reporter else None
        self._group = self._part_writer = None
        if state.context._gradients.sharded:
            self._group = self._distributed._group_for_a_thread()
            self._part_writer = PartWriter(self._checkpoints, self._distributed.rank, self._gather)
        self._is_synchronous = any(
            self._distributed.allgather(state.callbacks.use_any(*_HOOKS_THAT_NEED_FILES))
        )
        self._saved_step = state.progress.step if start.is_own else None
        self._saved_id = start.checkpoint_id if start.is_own and current_run() else None
        self._saved_at = time.monotonic()
        self._validation: tuple[int, Metrics, float | None] | None = None

    @property
    def seconds_since_save(self) -> float:
        return time.monotonic() - self._saved_at

    @property
    def is_up_to_date(self) -> bool:
        return self._saved_step == self._state.progress.step

    @property
    def has_failed(self) -> bool:
        return bool(self._writer and self._writer.error)

    def raise_failure(self) -> NoReturn:
        raise CheckpointError(self._distributed.broadcast(self._writer and str(self._writer.error)))

    def note_validation(self, metrics: Metrics, score: float | None) -> None:
        step = self._state.progress.step
        self._validation = (step, jsonable(metrics), score)
        if self._writer and self._saved_id and self._saved_step == step:
            self._writer.add_validation(self._saved_id, jsonable(metrics), score)

    def save(self, reason: str) -> None:
        """At most once for each step. Training stalls for one copy of the state."""
        state = self._state
        if self.is_up_to_date:
            return
        self.wait()  # so that at most one copy is in memory
        own_pulse().beat(Phase.SAVING)
        ranks = state.take_of_ranks()
        with random_state.forked(state.context.device):  # a hook may draw numbers
            self._saved_id = self._write(ranks, reason)
            if self._is_synchronous:
                self._saved_id, failed = self._distributed.broadcast(
                    (self._saved_id, self.has_failed)
                )
                if failed:
                    self.raise_failure()
                state.callbacks.call("on_checkpoint_upload_end", uuid=self._saved_id)
        self._saved_step, self._saved_at = state.progress.step, time.monotonic()

    def wait(self) -> None:
        if self._part_writer:
            own_pulse().beat(Phase.SAVING)
            self._part_writer.wait()
        if self._writer:
            own_pulse().beat(Phase.SAVING)
            self._writer.wait()

    def finish(self) -> None:
        own_pulse().beat(Phase.SAVING)
        self.wait()
        if self._writer and self._reporter and self._saved_id and not self.has_failed:
            folder = self._writer.checkpoints.folder / self._saved_id
            self._reporter.display.say(f"checkpoint of step {self._saved_step}: {folder}")

    def _write(self, ranks: dict[str, object], reason: str) -> str | None:
        checkpoint_id = new_checkpoint_id()
        if self._part_writer:
            checkpoint_id = self._distributed.broadcast(checkpoint_id)
        if self._writer is None or self._reporter is None:
            if self._part_writer:
                own = self._state.take_shared()[1]
                self._part_writer.write_in_background(
                    checkpoint_id, lambda folder: sharded.write(own, folder, self._group)
                )
            return None
        state, progress, recorder = self._state, self._state.progress, self._reporter.recorder
        shared, parts = state.take_shared()
        progress.record = recorder.mark()
        step, validation, score = self._validation or (None, None, None)
        manifest = Manifest(
            checkpoint_id,
            progress.step,
            fit=self._fit,
            reason=reason,
            validation=validation if step == progress.step else None,
            score=score if step == progress.step else None,
            origin=self._origin,
            train_seconds=own_pulse().train_seconds,
            machine=machine(self._distributed),
            state=to_json(progress),
        )
        info = get_cluster_info()
        counters = {
            "trial_id": info.trial.trial_id if info else 0,
            "batches_trained": progress.step,
            "epochs_trained": progress.position.epoch,
            "last_ckpt": progress.step,
            "last_val": progress.validated_at or 0,
            "step_id": 0,
        }

        def fill(folder: Path) -> None:
            if self._group:
                sharded.write(parts, folder, self._group)
            recorder.sync()  # a resume keeps these reports, so they must outlive a power cut
            write_files(folder, shared, ranks, counters, self._description)
            if self._is_synchronous:
                state.callbacks.call("on_checkpoint_end", str(folder))
                state.callbacks.call("on_checkpoint_write_end", str(folder))

        def store(numbered: Manifest) -> None:
            if self._group:
                part = write_part(self._checkpoints, numbered.id, 0, fill)
                self._checkpoints.publish(numbered, files_of(self._gather(part)))
            else:
                with self._checkpoints.writing(numbered) as folder:
                    fill(folder)

        write = self._writer.write if self._is_synchronous else self._writer.write_in_background
        write(manifest, store)
        return manifest.id

    def _gather(self, own: Part) -> list[Part]:
        parts = [own] * self._distributed.size
        torch.distributed.all_gather_object(parts, own, group=self._group)
        return parts
