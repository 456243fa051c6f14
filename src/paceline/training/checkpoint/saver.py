"""Save the state of a training. Every rank calls these methods at the same steps."""

import time
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from paceline.common.heartbeat import Phase, own_heartbeat
from paceline.common.records import jsonable, to_json
from paceline.errors import CheckpointError, Diverged
from paceline.store.checkpoints import CheckpointManifest, new_checkpoint_id
from paceline.store.runs import Store
from paceline.training import random_state
from paceline.training.checkpoint import replicas, sharded
from paceline.training.checkpoint.files import write_files
from paceline.training.checkpoint.parts import PartWriter, files_of, write_part
from paceline.training.checkpoint.resume import StartingPoint, machine
from paceline.training.checkpoint.snapshots import Label, Snapshots, Taken
from paceline.training.checkpoint.state import TrainingState, paths_on_gpu
from paceline.training.checkpoint.writer import CheckpointWriter, UnfitCopy
from paceline.training.current_run import current_run
from paceline.training.metrics import Metrics
from paceline.training.reporting import Reporter

T = TypeVar("T")


class Saver:
    def __init__(
        self,
        description: dict[str, bytes],
        state: TrainingState,
        snapshots: Snapshots,
        start: StartingPoint,
        fit: int,
        reporter: Reporter | None,
    ) -> None:
        self._state, self._origin, self._fit, self._reporter = state, start.origin, fit, reporter
        self._distributed, self._snapshots = state.replica.distributed, snapshots
        self._machine = machine(state.replica)
        run, self._description = current_run(), description
        self._checkpoints = run.files.checkpoints if run else Store().loose_checkpoints
        self._writer = CheckpointWriter(run, self._checkpoints) if reporter else None
        self._group = self._part_writer = None
        if state.replica.gradients.sharded:
            self._group = self._distributed._group_for_a_thread()
            self._part_writer = PartWriter(self._checkpoints, self._distributed.rank, self._gather)
        self._is_synchronous = any(self._distributed.allgather(state.hooks.needs_files))
        # Such a hook is promised a checkpoint, and may act on that.
        if self._is_synchronous or state.hooks.edits_checkpoints:
            snapshots.turn_off()
        self._newest_id = start.newest_id
        self._saved_step = state.progress.step if start.is_own else None
        self._saved_id = start.checkpoint_id if start.is_own and current_run() else None
        # Or a run that is killed often would never reach its timer.
        unsaved_seconds = start.snapshot.label.seconds_since_save if start.snapshot else 0.0
        self._saved_at = time.monotonic() - unsaved_seconds
        self._validation: tuple[int, Metrics, float | None] | None = None

    @property
    def seconds_since_save(self) -> float:
        return time.monotonic() - self._saved_at

    @property
    def is_up_to_date(self) -> bool:
        return self._saved_step == self._state.progress.step

    @property
    def has_failed(self) -> bool:
        return bool(self._snapshots.divergence or (self._writer and self._writer.error))

    @property
    def must_save_again(self) -> bool:
        return bool(self._writer and self._writer.has_skipped)

    @property
    def is_snapshot_due(self) -> bool:
        """Not while a checkpoint is written, since that reads one of the two slots."""
        return not own_heartbeat().writing and self._snapshots.is_due

    def raise_failure(self) -> NoReturn:
        """A collective."""
        if divergence := next(
            filter(None, self._distributed.allgather(self._snapshots.divergence)), None
        ):
            window = self._state.window
            window.settle()
            since = window.first_not_finite(self._state.progress.step)
            raise Diverged(
                f"{divergence}{since}. The checkpoints from before it are kept. Lower the learning "
                "rate or look at that step's data, then resume."
            )
        raise CheckpointError(self._distributed.broadcast(self._writer and str(self._writer.error)))

    def note_validation(self, metrics: Metrics, score: float | None) -> None:
        step = self._state.progress.step
        if self._validation and self._validation[0] == step:  # of another set of rows
            metrics = {**self._validation[1], **metrics}
            score = self._validation[2] if score is None else score
        self._validation = (step, jsonable(metrics), score)
        if self._writer and self._saved_id and self._saved_step == step:
            self._writer.add_validation(self._saved_id, jsonable(metrics), score)

    def take_snapshot(self) -> None:
        own_heartbeat().beat(Phase.SAVING)
        manifest = self._manifest("", "snapshot")
        label = Label(manifest, self._newest_id, self.is_up_to_date, self.seconds_since_save)
        self._snapshots.take(self._state.take, label, may_overlap=self._is_mid_epoch)

    def save(self, reason: str, *, is_last: bool = False) -> None:
        """At most once for each step. Training stalls for one copy of the state, or less."""
        state = self._state
        if self.is_up_to_date:
            return
        self.wait()  # since it still reads its slot
        own_heartbeat().beat(Phase.SAVING)
        if state.window:
            state.window.settle()
        replicas.notice_drift(state.replica)
        manifest = self._manifest(self._distributed.broadcast(new_checkpoint_id()), reason)
        may_overlap = self._is_mid_epoch and not is_last and manifest.validation is None
        label = Label(manifest, manifest.id, is_saved=True, seconds_since_save=0.0)
        taken = self._snapshots.take(state.take, label, is_checkpoint=True, may_overlap=may_overlap)
        assert taken is not None
        self._saved_id = self._newest_id = manifest.id
        with random_state.forked(state.replica.device):  # a hook may draw numbers
            self._write(manifest, taken)
            if self._is_synchronous:
                if any(self._distributed.allgather(self.has_failed)):
                    self.raise_failure()
                state.hooks.after_save(self._saved_id)
        self._saved_step, self._saved_at = state.progress.step, time.monotonic()

    def wait(self) -> None:
        if self._part_writer:
            own_heartbeat().beat(Phase.SAVING)
            self._part_writer.wait()
        if self._writer:
            own_heartbeat().beat(Phase.SAVING)
            self._writer.wait()

    def finish(self) -> None:
        own_heartbeat().beat(Phase.SAVING)
        self.wait()
        if self._writer and self._reporter and self._saved_id and not self.has_failed:
            folder = self._writer.checkpoints.folder / self._saved_id
            self._reporter.display.say(f"checkpoint of step {self._saved_step}: {folder}")

    @property
    def _is_mid_epoch(self) -> bool:
        """Between epochs, the script's own code runs before the next step."""
        return self._state.progress.position.steps > 0

    def _manifest(self, checkpoint_id: str, reason: str) -> CheckpointManifest:
        progress = self._state.progress
        if self._reporter:
            progress.record = self._reporter.recorder.mark()
        step, validation, score = self._validation or (None, None, None)
        return CheckpointManifest(
            checkpoint_id,
            progress.step,
            fit=self._fit,
            reason=reason,
            validation=validation if step == progress.step else None,
            score=score if step == progress.step else None,
            origin=self._origin,
            train_seconds=own_heartbeat().train_seconds,
            machine=self._machine,
            state=to_json(progress),
        )

    def _write(self, manifest: CheckpointManifest, taken: Taken) -> None:
        state, progress, frozen = self._state, self._state.progress, taken.frozen
        specs = state.shard_specs
        ranks = replicas.gather_own(self._distributed, taken, state.kept is not None)

        def is_fit() -> bool:
            own = taken.is_fit.exception() is None and taken.is_fit.result()
            return all(self._gather(own)) if self._group else own

        def write_shards(folder: Path) -> None:
            sharded.write(frozen.views(frozen.state["shards"]), specs, folder, self._group)

        if self._writer is None or self._reporter is None or ranks is None:
            if self._part_writer:
                self._part_writer.write_in_background(manifest.id, write_shards, is_fit)
            return
        recorder, run = self._reporter.recorder, current_run()
        counters = {
            "trial_id": run.trial_id if run else 0,
            "batches_trained": progress.step,
            "epochs_trained": progress.position.epoch,
            "last_ckpt": progress.step,
            "last_val": progress.validated_at or 0,
            "step_id": 0,
        }

        def fill(folder: Path) -> None:
            if self._group:
                write_shards(folder)
            recorder.sync()  # a resume keeps these reports, so they must outlive a power cut
            shared = frozen.state["shared"]
            of_ranks = {
                "ranks": [frozen.views(frozen.state["own"]), *ranks[1:]],
                "window": frozen.views(frozen.state["window"][0]),
                "on_gpu": paths_on_gpu(shared),
            }
            write_files(folder, frozen.views(shared), of_ranks, counters, self._description)
            if self._is_synchronous:
                state.hooks.after_write(str(folder))

        def store(numbered: CheckpointManifest) -> None:
            if not is_fit():
                raise UnfitCopy
            if self._group:
                part = write_part(self._checkpoints, numbered.id, 0, fill)
                self._checkpoints.publish(numbered, files_of(self._gather(part)))
            else:
                with self._checkpoints.writing(numbered) as folder:
                    fill(folder)

        write = self._writer.write if self._is_synchronous else self._writer.write_in_background
        write(manifest, store)

    def _gather(self, own: T) -> list[T]:
        values: list[Any] = [own] * self._distributed.size
        torch.distributed.all_gather_object(values, own, group=self._group)
        return values
