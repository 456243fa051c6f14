"""Take a session's snapshots and checkpoints: copy its state, and hand the copy to the writer."""

import dataclasses
import time
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from paceline.common.heartbeat import Phase, own_heartbeat
from paceline.common.records import to_json
from paceline.errors import CheckpointError, Diverged
from paceline.store.checkpoints import CheckpointManifest, new_checkpoint_id
from paceline.store.determined_layout import Counters
from paceline.training import random_state
from paceline.training.checkpoint import replicas, sharded
from paceline.training.checkpoint.files import write_files
from paceline.training.checkpoint.resume import StartingPoint, machine
from paceline.training.checkpoint.snapshots import SnapshotInfo, Snapshots, Staged
from paceline.training.checkpoint.state import TrainingState, paths_on_gpu
from paceline.training.checkpoint.writer import CheckpointWriter
from paceline.training.current_run import current_run
from paceline.training.graphs import GraphKeeper
from paceline.training.reporting import Reporter

T = TypeVar("T")

_POLL_SECONDS = 0.05


class Saver:
    """Every rank calls these methods at the same steps."""

    def __init__(
        self,
        extra_files: dict[str, bytes],
        state: TrainingState,
        snapshots: Snapshots,
        start: StartingPoint,
        fit: int,
        reporter: Reporter | None,
        graphs: GraphKeeper | None,
    ) -> None:
        self._extra_files, self._state, self._snapshots = extra_files, state, snapshots
        self._origin, self._reporter, self._graphs = start.origin, reporter, graphs
        distributed = self._distributed = state.replica.distributed
        self._machine = machine(state.replica)
        sync_metrics = reporter.recorder.sync if reporter else lambda: None
        self.writer = CheckpointWriter(distributed.rank, fit, sync_metrics)
        self._group = distributed.group_for_thread() if state.replica.gradients.sharded else None
        self._is_synchronous = any(distributed.allgather(state.adapter.needs_files))
        # Such a hook is promised a checkpoint, and may act on that.
        if self._is_synchronous or state.adapter.edits_checkpoints:
            snapshots.turn_off()
        self._newest_id = start.newest_id
        self._saved_step = state.progress.step if start.is_own else None
        if start.is_own and start.checkpoint_id and current_run():
            self.writer.latest = state.progress.step, start.checkpoint_id
        # Without the time before the restart, a run that is killed often never reaches its timer.
        unsaved_seconds = start.snapshot.info.seconds_since_save if start.snapshot else 0.0
        self._saved_at = time.monotonic() - unsaved_seconds

    def is_timer_due(self, interval: float | None) -> bool:
        """The timer's saves do not pile up behind a slow store."""
        self.writer.uploads.note_lag()
        is_due = interval is not None and self.seconds_since_save >= interval
        is_behind = own_heartbeat().writing or self.writer.uploads.is_busy  # the chief ends last
        return (is_due and self._distributed.rank == 0 and not is_behind) or self.writer.has_skipped

    @property
    def seconds_since_save(self) -> float:
        return time.monotonic() - self._saved_at

    @property
    def has_failed(self) -> bool:
        return bool(self._snapshots.divergence or self.writer.error)

    @property
    def is_snapshot_due(self) -> bool:
        """Never true while a checkpoint is written, since that reads one of the two slots."""
        share = self._state.adapter.snapshot_share
        return not own_heartbeat().writing and self._snapshots.is_due(share)

    def raise_failure(self) -> NoReturn:
        """A collective: raise, on every rank, what `has_failed` has found on any."""
        divergences = self._distributed.allgather(self._snapshots.divergence)
        if divergence := next(filter(None, divergences), None):
            window = self._state.window
            window.settle()
            since = window.first_not_finite(self._state.progress.step)
            raise Diverged(
                f"{divergence}{since}. The checkpoints from before it are kept. Lower the learning "
                "rate or look at that step's data, then resume, or go further back with `paceline "
                "fork`."
            )
        self.writer.uploads.abandon()
        errors = self._distributed.allgather(self.writer.error and str(self.writer.error))
        raise CheckpointError(next(filter(None, errors)))

    def take_snapshot(self) -> None:
        own_heartbeat().beat(Phase.SAVING)
        manifest = self._manifest("", "snapshot")
        info = SnapshotInfo(manifest, self._newest_id, self._is_up_to_date, self.seconds_since_save)
        self._snapshots.take(self._state.take, info, may_overlap=self._is_mid_epoch)

    def save(self, reason: str, *, is_last: bool = False) -> None:
        """Save, unless this step is saved. Training stalls for one copy of the state, or less."""
        state = self._state
        if self._is_up_to_date:
            return
        self.wait()  # the last write still reads its slot
        if state.window:
            state.window.settle()
        replicas.notice_drift(state.replica)
        manifest = self._manifest(self._distributed.broadcast(new_checkpoint_id()), reason)
        if frozen := state.registry.models.frozen:
            manifest = dataclasses.replace(manifest, base=frozen.stored_base())
        if self._graphs:
            manifest = dataclasses.replace(manifest, attributes=self._graphs.note_checkpoint())
        may_overlap = self._is_mid_epoch and not is_last and manifest.validation is None
        info = SnapshotInfo(manifest, manifest.id, is_saved=True, seconds_since_save=0.0)
        staged = self._snapshots.take(state.take, info, is_checkpoint=True, may_overlap=may_overlap)
        assert staged is not None
        self._newest_id, self.writer.latest = manifest.id, (manifest.step, manifest.id)
        with random_state.forked(state.replica.device):  # a hook may draw numbers
            self._write(manifest, staged)
            if self._is_synchronous:
                if any(self._distributed.allgather(self.has_failed)):
                    self.raise_failure()
                state.adapter.after_save(manifest.id)
        self._saved_step, self._saved_at = state.progress.step, time.monotonic()

    def note_change(self) -> None:
        """The state is no longer that of the last save, though the step may be."""
        self._saved_step = self.writer.latest = None

    def wait(self) -> None:
        own_heartbeat().beat(Phase.SAVING)
        self.writer.wait()

    def wait_until_stored(self) -> None:
        """A collective: wait until every save has reached the store, or one has failed."""
        self.wait()
        uploads = self.writer.uploads
        while not self.writer.checkpoints.folder.is_local:
            ranks = self._distributed.allgather_numbers([uploads.is_busy, bool(self.writer.error)])
            is_busy, has_failed = map(any, zip(*ranks, strict=True))
            uploads.note_lag()
            if has_failed or not is_busy:
                return
            own_heartbeat().beat(Phase.SAVING)
            time.sleep(_POLL_SECONDS)

    def finish(self) -> None:
        self.wait_until_stored()
        if self._reporter and self.writer.latest and not self.has_failed:
            step, checkpoint_id = self.writer.latest
            folder = self.writer.checkpoints.folder / checkpoint_id
            self._reporter.display.say(f"checkpoint of step {step}: {folder}")

    @property
    def _is_up_to_date(self) -> bool:
        return self._saved_step == self._state.progress.step

    @property
    def _is_mid_epoch(self) -> bool:
        """Only then may a copy overlap what follows: between epochs, the script's code runs."""
        return self._state.progress.position.steps > 0

    def _manifest(self, checkpoint_id: str, reason: str) -> CheckpointManifest:
        progress = self._state.progress
        if self._reporter:
            progress.record = self._reporter.recorder.mark()
        fields = {"origin": self._origin, "machine": self._machine, "state": to_json(progress)}
        return self.writer.manifest(checkpoint_id, progress.step, reason, **fields)

    def _write(self, manifest: CheckpointManifest, staged: Staged) -> None:
        state, progress, frozen = self._state, self._state.progress, staged.frozen
        ranks = replicas.gather_own(self._distributed, staged, state.registry.rank_copies)
        if ranks is None and not self._group:
            return
        specs = state.shard_specs
        counters = Counters(progress.step, progress.position.epoch, progress.validated_at)

        def is_valid() -> bool:
            own = staged.is_valid.exception() is None and staged.is_valid.result()
            return all(self._gather(own)) if self._group else own

        def fill(folder: Path) -> None:
            if self._group:
                sharded.write(frozen.views(frozen.state["shards"]), specs, folder, self._group)
            if ranks is None:
                return
            shared = frozen.state["shared"]
            of_ranks = {
                "ranks": [frozen.views(frozen.state["own"]), *ranks[1:]],
                "window": frozen.views(frozen.state["window"][0]),
                "on_gpu": paths_on_gpu(shared),
            }
            write_files(folder, frozen.views(shared), of_ranks, counters, self._extra_files)
            if self._is_synchronous:
                state.adapter.after_write(str(folder))

        gather = self._gather if self._group else None
        self.writer.write(manifest, fill, gather, is_valid, in_background=not self._is_synchronous)

    def _gather(self, own: T) -> list[T]:
        values: list[Any] = [own] * self._distributed.size
        torch.distributed.all_gather_object(values, own, group=self._group)
        return values
