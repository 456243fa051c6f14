"""One training, whoever owns its loop: the start, reports, votes, saves and the end."""

import contextlib
import ctypes
import dataclasses
import os
import platform
import time
from collections.abc import Callable, Generator

import torch
from torch.nn.parameter import is_lazy

from paceline.common.heartbeat import Phase, own_heartbeat
from paceline.common.pretrained import ADAPTER_FILE, as_pretrained
from paceline.errors import InvalidCall
from paceline.store.folder import Folder
from paceline.training import random_state
from paceline.training.checkpoint.resume import find_start
from paceline.training.checkpoint.saver import Saver
from paceline.training.checkpoint.snapshots import Snapshots
from paceline.training.checkpoint.state import TrainingState
from paceline.training.checkpoint.writer import TIMER
from paceline.training.console import notice, notice_once
from paceline.training.current_run import (
    current_run,
    finish_training,
    note_resumable,
    register_training,
)
from paceline.training.data.order import Feed, Position, Step
from paceline.training.ddp_waits import time_waits
from paceline.training.distributed import by_chief
from paceline.training.graphs import GraphKeeper
from paceline.training.metrics import Metrics, TrainingWindow, to_numpy
from paceline.training.parallel import unwrapped
from paceline.training.replica import Replica
from paceline.training.reporting import Reporter
from paceline.training.schedule import Batch, EarlyStopping, Schedule
from paceline.training.stateful import Adapter, Saved, Scope
from paceline.training.stopwatch import stopwatch
from paceline.training.trace import Tracer
from paceline.training.vote import Ballot, Preemption, Vote

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_CACHED_BLOCK = 64 * 2**20  # larger ones would leave holes that raise the peak
_MOST_CACHED_BYTES = 512 * 2**20

# If threads share a process's first call to MKL's vector math, it may give other bits. This runs on
# import, since that call may be in the script's set-up, which a restart repeats.
torch.ones(1, dtype=torch.float32, device="cpu").exp()


class Session:
    """Every rank calls these methods at the same steps."""

    def __init__(
        self,
        replica: Replica,
        schedule: Schedule,
        requested_checkpoint: str | None,
        build_adapter: Callable[[], Adapter],
        settings: object = None,
    ) -> None:
        """`settings` are a framework's, and help to tell this training from others in its loop."""
        own_heartbeat().beat(Phase.PREPARING)
        self.replica, self.schedule = replica, schedule
        self.fit = by_chief(replica.distributed, lambda: _register(replica, settings))
        if replica.distributed.rank == 0:
            note_resumable()
        self._launch = run.plan.launch if (run := current_run()) else None
        if run and run.plan.deterministic and torch.backends.cudnn.benchmark:
            notice_once(
                "--deterministic turns cudnn.benchmark off, since it picks kernels by timing."
            )
            torch.backends.cudnn.benchmark = False
        self._snapshots = Snapshots(replica)
        self.start = find_start(replica, self._snapshots, self.fit, requested_checkpoint)
        self.progress = self.start.progress
        self._adapter = build_adapter()  # which may ask where training starts
        if (
            replica.first_step_was_read
        ):  # the script was given a checkpoint's step, not a snapshot's
            self._snapshots.turn_off()
        self.window = TrainingWindow(replica.distributed)
        is_resized = self.start.machine.get("ranks") != replica.distributed.size
        is_restart = self._launch is not None and self.progress.launch == self._launch
        self.progress.launch = self._launch
        is_anothers = self.start.is_inherited or bool(self.start.location and not self.start.is_own)
        self.scope = Scope(
            replica, self._adapter, self.window, self.progress, is_restart, is_resized, is_anothers
        )
        self._state = TrainingState(self.scope)
        self.registry = self._state.registry
        self.vote, self.agreed = Vote(replica.distributed), Ballot()
        self.preemption = Preemption()
        self.early_stopping = EarlyStopping(replica, schedule, self.progress)
        self.reporter: Reporter | None = None
        self._graphs: GraphKeeper | None = None
        self.tracer = Tracer(self, run.plan.tracing) if run and run.plan.tracing else None

    def read(self) -> Saved | None:
        """Return what `load` is going to apply, for an adapter that needs a part of it sooner."""
        return self._state.read(self.start)

    def prepare(self) -> None:
        """Note how the script has set things up. `load` does that, unless it is done."""
        self._state.prepare()

    def load(self, *, in_train_mode: bool) -> None:
        """Apply the checkpoint or snapshot that `start` names, if any."""
        self._state.load(self.start, in_train_mode=in_train_mode)

    def load_weights(self, checkpoint: Folder) -> None:
        """A collective: give the models the weights of one of this training's checkpoints."""
        self._state.load_weights(checkpoint)

    def open(
        self, cleanup: contextlib.ExitStack, extra_files: dict[str, bytes], tokenizer: object = None
    ) -> None:
        """Start reports and saves, after `load`. From now on, a signal waits for an agreed step."""
        own_heartbeat().step = self.progress.step
        self._train_seconds = own_heartbeat().train_seconds
        stopwatch.start(self.replica.distributed.rank, self.replica.device)
        parallel = self.replica.gradients.parallel_models
        time_waits((model for model in parallel if not model._has_our_hook), cleanup)
        # Not for a sharded model, where memory is short.
        if self.replica.device.type == "cpu" and not self.replica.gradients.sharded:
            keep_freed_memory()
        if self.replica.distributed.rank == 0:
            self.reporter = Reporter(
                self.replica,
                self.fit,
                self.progress.step,
                self.progress.record,
                self.schedule.objective,
            )
            self.reporter.display.is_quiet = self._adapter.is_framework
            cleanup.callback(self.reporter.close)
            described, run = self._describe_model(tokenizer), current_run()
            extra_files = {**described, **extra_files}
            if run and run.plan.capture and self.replica.models and not described:
                self._graphs = GraphKeeper(self.replica.models[0], run)
                cleanup.callback(self._graphs.close)
        self._snapshots.note_start()
        cleanup.callback(self._snapshots.close)
        self.saver = Saver(
            extra_files,
            self._state,
            self._snapshots,
            self.start,
            self.fit,
            self.reporter,
            self._graphs,
        )
        self.start = dataclasses.replace(self.start, snapshot=None)  # to free its memory
        cleanup.callback(self.saver.wait)
        cleanup.enter_context(self.preemption)

    @property
    def feed(self) -> Feed:
        assert self.registry.data.feed is not None
        return self.registry.data.feed

    @feed.setter
    def feed(self, feed: Feed) -> None:
        self.registry.data.feed = feed

    def steps(self) -> contextlib.closing[Generator[Step, None, None]]:
        """Start the feed at the current position. Its steps go on through all later epochs."""
        states, self.registry.data.loaded = self.registry.data.loaded, []
        return contextlib.closing(_timed(self.feed.steps(self.progress.position, states)))

    def fingerprint_data(self, *, checks: bool) -> None:
        """Record the epoch's data.

        With `checks`, a collective, compare it with the checkpoint's.
        """
        progress, position = self.progress, self.progress.position
        before = progress.data
        now = {**self.feed.fingerprint(position.epoch), "epoch": position.epoch}
        if checks:
            now = self.replica.distributed.broadcast(now)
        progress.data = now
        if not checks or not before:
            return
        changed = {key for key in now if before.get(key, now[key]) != now[key]}
        if changed & {"rows", "content"}:
            rows = f"the dataset's rows: {before['rows']} -> {now['rows']}"
            what = rows if "rows" in changed else "the dataset's content"
            self.scope.accept_change(what, f"Epoch {position.epoch + 1} starts afresh.")
            progress.position = Position(position.epoch)
        elif changed == {"order"} and position.steps:
            notice(
                "the sampler gives another order than before, so this resume is not exact: in "
                "this epoch, some rows come twice and some never."
            )

    def estimate_total_steps(self) -> None:
        length, progress = self.schedule.max_length, self.progress
        total: int | None = length.value
        if not isinstance(length, Batch):
            left = self.feed.steps_until(progress.position, length.value)
            total = None if left is None else progress.step + left
        own_heartbeat().total_steps = total or 0
        if self.reporter:
            self.reporter.display.total = total

    def count_step(self, began: float) -> None:
        heartbeat, seconds = own_heartbeat(), time.monotonic() - began
        heartbeat.step, heartbeat.step_seconds = self.progress.step, seconds
        self._train_seconds += seconds  # ranks that a script starts itself share one heartbeat
        heartbeat.train_seconds = self._train_seconds
        stopwatch.count_step()
        self._snapshots.note_step()
        if self._graphs:
            self._graphs.watcher.stop()
        if self.reporter:
            self.reporter.display.advance(self.progress.step)
        if self.tracer:
            self.tracer.note_step()

    def report(self) -> None:
        means, steps = self.window.close(self.progress.step)
        means.update(to_numpy(self.replica.reducers.reduce(training=True)))
        self._add_counters(means)
        if self.reporter:
            self.reporter.training(self.progress.step, means, steps)
        self._adapter.after_report(means, steps)

    def note_validation(self, metrics: Metrics) -> None:
        progress = self.progress
        self._add_counters(metrics)
        score = self.replica.distributed.broadcast(self.schedule.score(metrics))
        if self.reporter:
            self.reporter.validation(progress.step, metrics)
        progress.validated_at, progress.validation_due = progress.step, False
        self.saver.writer.note_validation(progress.step, metrics, score)
        self.early_stopping.note_validation(metrics, score)
        is_best = score is not None and (progress.best_score is None or score < progress.best_score)
        if is_best and progress.step:
            progress.best_score = score
        policy = self.schedule.checkpoint_policy
        progress.checkpoint_due |= policy == "all" or (policy == "best" and is_best)

    def hold_vote(self, at_boundary: bool = False) -> None:
        interval, saver = self.schedule.seconds_between_saves, self.saver
        own = Ballot(
            self.preemption.signal,
            (at_boundary and self.replica.stop_requested) or self.agreed.stop_requested,
            saver.is_timer_due(interval),
            saver.has_failed,
            snapshot_not_due=not saver.is_snapshot_due,
        )
        self.agreed = self.vote.hold(own)
        if self.agreed.save_failed:
            self.saver.raise_failure()
        if self.agreed.validating:
            raise InvalidCall(
                "another rank has begun to validate, and this one has not. Ranks share the rows, "
                "so call validate on every rank."
            )

    def note_stop(self) -> None:
        """Record the script's stop, so that a restart does not train on, while a `resume` does."""
        self.progress.stopped_in_launch = None if self.is_over else self._launch
        self.registry.variables.note_stop()

    @property
    def was_stopped(self) -> bool:
        return self._launch is not None and self.progress.stopped_in_launch == self._launch

    def save_if_due(self) -> None:
        if self.progress.checkpoint_due:
            self.progress.checkpoint_due = False
            with stopwatch.saves:
                self.saver.save("period", is_last=self.is_over or self.must_leave)
            self.agreed = dataclasses.replace(self.agreed, snapshot_not_due=1)

    def save_on_timer(self) -> None:
        """Take a checkpoint or a snapshot, if the last vote has found one due."""
        if self.tracer:
            self.tracer.note_save_point()
        agreed = self.agreed
        if (agreed.timer_due or not agreed.snapshot_not_due) and not (
            self.is_over or self.must_leave
        ):
            with stopwatch.saves:
                if agreed.timer_due:
                    self.saver.save(TIMER)
                else:
                    self.saver.take_snapshot()
            self.agreed = Ballot()

    def finish(self) -> None:
        """Save what is unsaved. After a signal, this does not return."""
        self.progress.checkpoint_due &= self.progress.validation_due
        if self.progress.step:
            self.saver.save("signal" if self.agreed.signal else "end", is_last=True)
        self.saver.finish()
        if self._graphs and not self.early_stopping.is_stopped:
            self._graphs.finish(is_in_a_hurry=bool(self.agreed.signal))
        self.hold_vote()
        if self.agreed.signal:
            self.preemption.leave(self.agreed.signal)
        if self.replica.distributed.rank == 0:
            finish_training(self.fit)

    @property
    def must_leave(self) -> bool:
        return bool(
            self.agreed.signal or self.agreed.stop_requested or self.early_stopping.is_stopped
        )

    @property
    def is_over(self) -> bool:
        return self.schedule.is_over(self.progress.step, self.progress.position)

    def _describe_model(self, tokenizer: object) -> dict[str, bytes]:
        """Return the files of a Transformers or PEFT model, and start to store frozen weights."""
        models, frozen, described = self.replica.models, self.registry.models.frozen, None
        if len(models) == 1:
            try:
                with random_state.forked():
                    model = unwrapped(models[0])
                    described = as_pretrained(model, tokenizer, looks_inside=bool(frozen))
            except Exception as error:  # in another library, over what training does not need
                notice(f"checkpoints will lack the model's config and tokenizer: {error}")
        if frozen:
            if self.start.is_foreign or not (self.start.snapshot or self.start.location):
                is_adapter = described is not None and described.weights_file == ADAPTER_FILE
                own = described.keys.values() if described and is_adapter else ()
                frozen.find(set(own), is_stored=not is_adapter)
            frozen.store()
        return described.in_checkpoint() if described else {}

    def _add_counters(self, metrics: Metrics) -> None:
        metrics.setdefault("batches", self.progress.step)
        metrics.setdefault("epochs", self.progress.position.epoch)


def _timed(steps: Generator[Step, None, None]) -> Generator[Step, None, None]:
    with contextlib.closing(steps):
        for step in stopwatch.data.for_each(steps):
            stopwatch.rows += step.rows
            yield step
            del step  # before the next is fetched


def _register(replica: Replica, settings: object) -> int:
    models = replica.models
    shapes = [[list(p.shape) for p in model.parameters() if not is_lazy(p)] for model in models]
    holders = {"args": settings, **{type(each).__name__: each for each in replica.optimizers}}
    return register_training(shapes, models, holders, replica.distributed.size)


def keep_freed_memory() -> None:
    """Make glibc reuse freed blocks instead of unmapping them, unless the user has tuned it."""
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    is_tuned |= "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if is_tuned or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    if not mallopt(_M_MMAP_THRESHOLD, _LARGEST_CACHED_BLOCK):
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_CACHED_BLOCK // 2)  # the most that an older glibc takes
    mallopt(_M_TRIM_THRESHOLD, _MOST_CACHED_BYTES)
