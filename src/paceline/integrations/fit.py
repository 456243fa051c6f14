"""A training whose loop belongs to a framework, as an adapter of `Session`.

The state is saved after a batch is fetched and before it is trained on. A restarted script runs as
it did the first time, up to the end of its hooks for the start of training. The hooks at the top of
the saved epoch then run again, the pass is repeated up to that batch, and all state is loaded over
whatever they have done.
"""

import contextlib
import copy
import os
import pickle
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch

from paceline.common.heartbeat import Phase, own_heartbeat
from paceline.common.tensor_files import is_sharded
from paceline.errors import InvalidType, InvalidValue
from paceline.integrations import metrics
from paceline.integrations.attributes import DATAMODULE, Attributes
from paceline.integrations.ddp import DdpState
from paceline.integrations.passes import Passes, SavedPass
from paceline.search.objective import Objective
from paceline.store.checkpoints import best_first
from paceline.store.folder import Format, JsonFile
from paceline.store.metrics import VALIDATION, Report
from paceline.training import random_state
from paceline.training.batches import data_length
from paceline.training.checkpoint import optimizers
from paceline.training.console import notice, notice_once
from paceline.training.current_run import current_run
from paceline.training.data.fingerprints import digest
from paceline.training.data.order import Position
from paceline.training.ddp_waits import time_waits
from paceline.training.distributed import DistributedContext, by_chief
from paceline.training.replica import Replica
from paceline.training.schedule import (
    Batch,
    Epoch,
    Minutes,
    Schedule,
    default_checkpoint_period,
    is_due,
)
from paceline.training.session import Session
from paceline.training.stateful import Adapter, Saved, State
from paceline.training.stopwatch import stopwatch

T = TypeVar("T")

_KEY = "framework"
_PERIODS = {"batches": Batch, "epochs": Epoch, "minutes": Minutes}


@dataclass(frozen=True)
class FirstStart:
    """How a training began, which a restart without a checkpoint must repeat."""

    time: float
    checkpoint: str | None
    """The one that the script asked for."""


def runs_plain(reason: str | None) -> bool:
    """Return True if no adapter takes this training, and give the reason once."""
    if reason:
        notice_once(f"{reason}, so this runs as a plain script, which paceline cannot resume.")
    return bool(reason) or Fit.is_open or threading.current_thread() is not threading.main_thread()


def untested(library: str, version: str, oldest: str, newest: str) -> str | None:
    def minor(text: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", text)[:2]]

    if minor(oldest) <= minor(version) <= minor(newest):
        return None
    return f"the adapter is tested with {library} {oldest} to {newest}, not {version}"


def obstacle(model: torch.nn.Module | None, world_size: int) -> str | None:
    """Return what keeps any adapter from a training, given the ranks that its framework counts."""
    run = current_run()
    assert run is not None
    if world_size < int(os.environ.get("WORLD_SIZE") or run.plan.min_nodes):
        return "each of the job's processes trains alone"
    if model is not None and any(map(is_sharded, model.parameters())):
        return "the adapter is not tested with sharded weights"
    return None


class Fit(Adapter):
    """A subclass tells it of the framework's state, and calls it from the framework's loop."""

    is_open: ClassVar[bool] = False
    snapshot_share = Adapter.snapshot_share / 2  # the adapter itself costs as much again

    def __init__(
        self,
        model: torch.nn.Module,
        distributed: DistributedContext,
        device: torch.device,
        objective: Objective,
        cleanup: contextlib.ExitStack,
        settings: object,
    ) -> None:
        super().__init__()
        self.is_framework = self.runs_user_code = True
        self.rank_copies = {_KEY: (_KEY,)}
        self._cleanup, self.replica = cleanup, Replica(distributed, device)
        self.replica.models.append(model)
        objective = metrics.objective() if metrics.objective().metric else objective
        self.session = Session(self.replica, _schedule(objective), None, lambda: self, settings)
        self.passes = Passes(model)
        self.saved: State | None = None
        """This rank's state, from the start of a resume until all of it is loaded."""
        self.is_finished = False
        self._offset = 0
        """What another world size has taken from the framework's count of steps."""
        self._batch: Any = None
        self._began: float | None = None
        """When the step that is under way began."""
        self._validation: metrics.Numbers | None = None
        self._early_reports: list[Report] | None = []
        self._at_top: State = {}
        Fit.is_open = True
        cleanup.callback(setattr, Fit, "is_open", False)
        cleanup.callback(own_heartbeat().beat, Phase.AFTER_FIT)
        cleanup.enter_context(metrics.taken_by(self.session.fit, self.log))
        cleanup.enter_context(self.passes.loaders.watching())
        if (found := self.session.read()) and found.ranks:
            self.saved = found.shared[_KEY][0]
        self.has_resumed, self.started_at = self.saved is not None, time.time()

    # What a subclass provides.

    @property
    def global_step(self) -> int:
        raise NotImplementedError

    @property
    def total_steps(self) -> int | None:
        raise NotImplementedError

    def limits(self) -> list[Any]:
        """Return the settings that say when training ends."""
        raise NotImplementedError

    def find_optimizers(self) -> None:
        """Put the framework's present optimizers, schedulers and scaler into the replica."""
        raise NotImplementedError

    def framework_state(self) -> State:
        raise NotImplementedError

    def load_framework_state(self, state: State, *, is_early: bool) -> None:
        """It is called early, before the top of the epoch, and again after the fetch."""
        raise NotImplementedError

    def stop(self) -> None:
        raise NotImplementedError

    # What a subclass calls, in this order and on every rank.

    def starting_checkpoint(self, given: str | None) -> str | None:
        """Return the checkpoint that the framework should load, of those that the script names."""
        run = current_run()
        assert run is not None
        name = f"fit-{self.session.fit:06d}.json"
        stored = JsonFile(run.files.integrations, name, Format("paceline.fit"), FirstStart)

        def first_start() -> FirstStart:
            first = stored.read()
            with contextlib.suppress(OSError):  # the last attempt may have left half of that one
                if first and (not given or Path(given).stat().st_mtime > first.time):
                    return FirstStart(first.time, given and first.checkpoint)
            if not (first and self.saved):
                stored.write(first := FirstStart(first.time if first else time.time(), given))
            return first

        first = by_chief(self.replica.distributed, first_start)
        self.first_started_at = first.time
        self.last_saved_at = self.saved["time"] if self.saved else first.time
        if given and self.saved:
            notice(f"the run has its own state, so the script's {given} is not loaded.")
        chosen = None if self.saved else first.checkpoint
        self._starts_from_script = bool(chosen)
        self.session.progress.checkpoint_due |= bool(chosen)  # the script may overwrite that one
        return chosen

    @property
    def skips_training(self) -> bool:
        """True if it has ended before, and nobody has asked for more."""
        return bool(
            self.saved and self.saved["is_finished"] and self.saved["limits"] == self.limits()
        )

    def begin(
        self,
        wrapped_model: torch.nn.Module,
        callbacks: Iterable[object],
        ignored: set[str],
        *,
        trainer: object = None,
        datamodule: object = None,
        known: Iterable[object] = (),
        tokenizer: object = None,
    ) -> None:
        """Call this after the hooks for the start of training.

        The attributes of the model, the `callbacks`, the `trainer` and the `datamodule` are saved,
        but for the `ignored` names and the `known` objects.
        """
        replica, session = self.replica, self.session
        self.find_optimizers()
        self._ddp, self._tokenizer = DdpState(wrapped_model), tokenizer
        known = [*known, *replica.optimizers, *replica.schedulers]
        known += replica.gradients.loose_parameters()
        holders: dict[str, object] = {"model": replica.models[0]}
        for each in callbacks:
            name = type(each).__name__
            holders[f"{name}-{len(holders)}" if name in holders else name] = each
        others = {
            k: v for k, v in (("trainer", trainer), (DATAMODULE, datamodule)) if v is not None
        }
        self._attributes = Attributes(holders | others, known, ignored)
        if self._starts_from_script:  # a restart will not have the weights that hooks have copied
            self._attributes.always_save_tensors(holders)
        self._cleanup.enter_context(session.registry.gradients.spent.watching())
        session.prepare()
        if (saved := self.saved) is None:
            session.progress.step = self.global_step
            self._load_and_open()
            return
        found = session.read()
        assert found is not None
        self.load_framework_state(copy.deepcopy(saved["state"]), is_early=True)
        # First, since the weights may include those of a module that training has added.
        self._attributes.load(copy.deepcopy(saved["attributes"]), self._weights())
        session.registry.models.load_shared(found)
        at_top = saved["at_top"]
        for optimizer, groups, count in zip(
            replica.optimizers, found.chief["groups"], at_top.get("groups", ()), strict=False
        ):
            optimizers.add_missing_groups(optimizer, groups[:count], session.scope.parameters())
        if self.passes.repeat is None:
            self._load_and_open()
        elif not self.is_resized:
            random_state.restore(at_top["random"], replica.device)

    @property
    def is_resized(self) -> bool:
        return self.session.start.machine.get("ranks") != self.replica.distributed.size

    def saved_pass(self) -> SavedPass:
        assert self.saved is not None
        found: SavedPass = pickle.loads(self.saved["pass"])
        return found

    def note_other_length(self, before: object, now: object) -> None:
        if not self.is_resized:
            what = f"the steps in an epoch: {before} -> {now}"
            self.session.scope.accept_change(what, "The epoch goes on at the same share of it.")

    def note_top_of_epoch(self) -> None:
        """Call this before an epoch's first hook."""
        groups = [len(optimizer.param_groups) for optimizer in self.replica.optimizers]
        self._at_top = {"random": random_state.capture(self.replica.device), "groups": groups}

    def fetch(
        self,
        take: Callable[[], tuple[T, int]],
        skip: Callable[[], object],
        epoch: int,
        is_between_steps: Callable[[], bool] = lambda: True,
    ) -> T:
        """Return the next batches from `take`, which also counts them, and save if that is due."""
        heartbeat, passes, session = own_heartbeat(), self.passes, self.session
        repeat = passes.repeat
        if repeat:
            with contextlib.suppress(StopIteration):  # which `take` is about to meet too
                passes.catch_up(skip)
        began = time.monotonic()
        passes.mark()
        try:
            batch, count = take()
        finally:
            if repeat:
                self._load_and_open()
                began = time.monotonic()
        passes.place += count
        if repeat:
            self._check(repeat, batch)
        if count:
            fetching = time.monotonic() - began
            session.progress.position = Position(epoch, steps=passes.place - count)
            self._batch, begins_step = batch, is_between_steps()
            if begins_step:
                self._between_steps()
            elif session.progress.checkpoint_due and session.progress.step and not session.tracer:
                # This step ends a best validation's weights. A tracer compares only whole steps.
                self.find_optimizers()
                session.save_if_due()
            if begins_step or self._began is None:
                self._began = time.monotonic() - fetching
            self._batch = None
            heartbeat.begun_step = session.progress.step + 1
        if count and session.tracer:
            session.tracer.note_batch(batch, epoch)
        heartbeat.beat(Phase.TRAINING)
        return batch

    def count_step(self) -> None:
        """Call this after each optimizer step."""
        self.session.progress.step = self.global_step + self._offset
        if self._began is not None:
            self.session.count_step(self._began)
        self._began = None
        own_heartbeat().beat(Phase.CALLBACKS)
        if self.session.schedule.test_mode:
            self.stop()

    @contextlib.contextmanager
    def validating(self, epochs_done: int) -> Iterator[None]:
        """Enclose a validation, which ranks checkpoints and may end a search's trial."""
        session, progress = self.session, self.session.progress
        own_heartbeat().beat(Phase.VALIDATING)
        self._validation = {}
        try:
            yield
        finally:
            found, self._validation = self._validation, None
        own_heartbeat().beat(Phase.CALLBACKS)
        if self._early_reports is None and (found := self.replica.distributed.broadcast(found)):
            best, progress.position = progress.best_score, Position(epochs_done)
            if self._began is not None:  # the step's first batches may have changed buffers
                session.saver.note_change()
            session.note_validation(found)
            progress.checkpoint_due |= progress.best_score != best
            if session.early_stopping.is_stopped:
                self.stop()

    def log(self, values: metrics.Numbers, step: int | None, group: str) -> None:
        """Record the chief's metrics, at the present step unless `step` is given."""
        if self._validation is not None and step is None:
            self._validation |= values
            return
        step = self.global_step + self._offset if step is None else step
        report = Report(group, step, values, fit=self.session.fit)
        if self._early_reports is not None:
            self._early_reports.append(report)
        elif self.session.reporter:
            metrics.write(self.session.reporter.recorder, report)

    def finish(self) -> Callable[[metrics.Numbers, str], None]:
        """Call this before the hooks for the end. It returns what records later evaluations."""
        if self.saved:  # the loop has ended without a fetch
            self.passes.repeat = None
            self._load_and_open()
        self.is_finished = True
        if self.passes.has_begun:
            self.passes.mark()
        session = self.session
        session.hold_vote()
        session.finish()
        step, writer, score = session.progress.step, session.saver.writer, session.schedule.score
        has_best = session.progress.best_score is not None

        def record(values: metrics.Numbers, group: str) -> None:
            metrics.record(values, step, group)
            if group == VALIDATION and not has_best:  # or the script may have loaded the best
                with metrics.never_fatal():
                    writer.note_validation(step, values, score(values))

        return record

    def load_best_weights(self) -> None:
        """Load the best checkpoint's, for a framework whose own copy has gone with a pod."""
        run, fit = current_run(), self.session.fit
        assert run is not None

        def choose() -> str | None:
            own = [each for each in run.files.checkpoints.published() if each.fit == fit]
            return next((each.id for each in (*best_first(own), *own[::-1])), None)

        self.session.saver.wait_until_stored()
        if best := by_chief(self.replica.distributed, choose):
            self.session.load_weights(run.files.checkpoints.folder / best)

    # The session's side.

    def shared_state(self) -> State:
        return {_KEY: [self._own_state]}

    def rank_state(self) -> State:
        self._own_state = {
            "time": time.time(),
            "is_finished": self.is_finished,
            "limits": self.limits(),
            "state": self.framework_state(),
            "attributes": self._attributes.state(),
            "ddp": self._ddp.state(is_mid_step=self._began is not None),
            "at_top": self._at_top,
            "pass": pickle.dumps(self._state_of_pass()),
        }
        return {_KEY: [self._own_state] if self.replica.distributed.rank else None}

    def load_shared(self, saved: Saved) -> None:
        if (own := self.saved) is None:  # a warm start
            return
        self.load_framework_state(own["state"], is_early=False)
        self._at_top, self._offset = own["at_top"], self.session.progress.step - self.global_step
        if lost := self._attributes.load(own["attributes"], self._weights()):
            notice(
                f"this resume is not exact if training depends on {', '.join(lost[:8])}, which "
                "training has made or changed and which cannot be saved. Make each before training "
                "starts, and keep its state in numbers or tensors."
            )

    def _state_of_pass(self) -> SavedPass | None:
        if not self.passes.has_begun:
            return None
        return self.passes.state(
            None if self._batch is None else digest(self._batch, reads_gpu=True)
        )

    def _load_and_open(self) -> None:
        session, is_resumed = self.session, self.saved is not None
        self.find_optimizers()
        if self.saved and not self.is_resized:
            self._ddp.load(self.saved["ddp"])
        session.load(in_train_mode=False)
        self.saved = None
        self.after_load()
        session.open(self._cleanup, {}, self._tokenizer)
        time_waits(self._ddp.models, self._cleanup)
        early, self._early_reports = self._early_reports or [], None
        for report in [] if is_resumed else early:  # a resume has them from the first time
            self.log(report.metrics, report.step, report.group)
        total = self.total_steps
        own_heartbeat().total_steps = total + self._offset if total else 0
        if session.early_stopping.is_stopped:
            self.stop()

    def after_load(self) -> None:
        """Run once everything is loaded."""

    def _check(self, repeat: SavedPass, batch: object) -> None:
        is_same = repeat.batch in (None, digest(batch, reads_gpu=True))
        if not all(self.replica.distributed.allgather(is_same)):
            notice(
                "the loader gives another batch here than before, so this resume is not exact. "
                "The data has changed, or it draws on a generator or a counter that is not found."
            )

    def _between_steps(self) -> None:
        session, progress = self.session, self.session.progress
        if session.vote.is_due_after_step():
            session.hold_vote()
        if progress.step:
            period = session.schedule.checkpoint_period
            progress.checkpoint_due |= is_due(period, progress.step, progress.position)
            self.find_optimizers()
            session.save_if_due()
            session.save_on_timer()
        if session.agreed.signal:
            session.finish()

    def _weights(self) -> list[torch.Tensor]:
        return list(self.replica.models[0].parameters())


def _schedule(objective: Objective) -> Schedule:
    run = current_run()
    assert run is not None
    configured = run.plan.experiment.config["min_checkpoint_period"] if run.plan.experiment else {}
    periods = (_PERIODS[unit](n) for unit, n in configured.items() if n and unit in _PERIODS)

    def rows_in_a_step() -> int:
        raise InvalidValue("with this trainer, give searcher.time_metric as batches or epochs.")

    return Schedule(
        max_length=Batch(sys.maxsize),
        checkpoint_period=next(periods, default_checkpoint_period()),
        validation_period=None,
        reporting_period=None,
        checkpoint_policy="none",
        step_zero_validation=False,
        test_mode=run.plan.test,
        objective=objective,
        rows_in_a_step=rows_in_a_step,
    )


def counted(batch: T) -> T:
    """Count a batch's rows for the run's pace, if it has a shape that tells them."""
    with contextlib.suppress(InvalidType, InvalidValue, TypeError):
        stopwatch.rows += data_length(batch)
    return batch


def among(rank: int, size: int, local_rank: int, local_size: int) -> DistributedContext:
    return DistributedContext(
        rank=rank,
        size=size,
        local_rank=local_rank,
        local_size=local_size,
        cross_rank=rank // local_size,
        cross_size=-(-size // local_size),
    )
