"""One call of `fit`, top to bottom."""

import contextlib
import time
from collections.abc import Iterable
from typing import Any

from paceline.common.heartbeat import Phase, own_heartbeat
from paceline.errors import InvalidCall, InvalidHP
from paceline.pytorch.callback import Callbacks
from paceline.pytorch.context import PyTorchTrialContext
from paceline.pytorch.description import describe_trial
from paceline.pytorch.step import announce, announce_resumed, train_step
from paceline.pytorch.trial import PyTorchTrial, defines
from paceline.pytorch.validation import Validation
from paceline.training.data.choice import Feeds
from paceline.training.data.feed import Position, Step
from paceline.training.data.loader import DataLoader
from paceline.training.schedule import Schedule, is_due
from paceline.training.session import Session


class Fit:
    def __init__(
        self,
        trial: PyTorchTrial,
        context: PyTorchTrialContext,
        schedule: Schedule,
        told_checkpoint: str | None,
    ) -> None:
        self._trial, self._context, self._schedule = trial, context, schedule
        self._replica = context._replica
        self._session = Session(self._replica, schedule, told_checkpoint, self._build_callbacks)
        self._progress = self._session.progress

    def run(self) -> None:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(own_heartbeat().beat, Phase.AFTER_FIT)
            cleanup.callback(self._replica.gradients.release)
            cleanup.callback(self._callbacks.shut_down)
            self._prepare(cleanup)
            if self._context._profiler is not None:
                cleanup.enter_context(self._context._profiler)
            try:
                self._train()
            except InvalidHP:
                # Another rank may not have raised it, and would not join a save.
                if self._context.distributed.size == 1 and self._progress.step:
                    self._session.saver.save("end", is_last=True)
                raise
            self._session.finish()

    def _build_callbacks(self) -> Callbacks:
        self._callbacks = Callbacks(self._trial.build_callbacks())
        return self._callbacks

    def _prepare(self, cleanup: contextlib.ExitStack) -> None:
        trial, context, progress, session = (
            self._trial,
            self._context,
            self._progress,
            self._session,
        )
        context._initial_batch = progress.step
        context._purge_tensorboard()
        self._replica.reducers.shared = [trial, context, *context.models, *context.optimizers]
        self._callbacks.call("on_trial_startup", progress.step, session.start.checkpoint_id)

        own_heartbeat().beat(Phase.PREPARING)
        training, validation = map(self._loader, ("training", "validation"))
        count_rows = trial.get_batch_length if defines(trial, "get_batch_length") else None
        feeds = Feeds(
            self._replica, progress.seed, context._global_batch_size, count_rows=count_rows
        )
        self._feed = session.state.feed = feeds.for_training(training)
        self._validation = Validation(
            trial, context, feeds, validation, self._callbacks, self._schedule.test_mode
        )
        self._feed_states = session.state.begin(session.start, in_train_mode=True)
        context._epoch_len = self._feed.steps_until(Position(), 1)
        session.note_data(self._feed, checks=True)
        announce_resumed(context, progress)
        session.open(cleanup, describe_trial(trial, context))
        session.foresee(self._feed)

    def _loader(self, purpose: str) -> Any:
        builder = f"build_{purpose}_data_loader"
        loader = getattr(self._trial, builder)()
        is_allowed = self._context.experimental._allows_plain_loaders and isinstance(
            loader, Iterable
        )
        if not isinstance(loader, DataLoader) and not is_allowed:
            kind = f"{type(loader).__module__}.{type(loader).__name__}"
            raise InvalidCall(
                f"{type(self._trial).__name__}.{builder} returned a {kind}. Return a "
                "paceline.pytorch.DataLoader, which takes the same arguments as torch's, or call "
                "context.experimental.disable_dataset_reproducibility_checks() in __init__."
            )
        return loader

    def _train(self) -> None:
        progress, schedule, session = self._progress, self._schedule, self._session
        if schedule.max_length.value == 0 or session.early.is_stopped or session.was_stopped:
            return
        if schedule.step_zero_validation and progress.step == 0 and progress.validated_at is None:
            self._validate()
        if progress.validation_due:
            self._finish_boundary()

        steps = self._feed.steps(progress.position, self._feed_states)
        with contextlib.closing(steps):
            own_heartbeat().beat(Phase.PREPARING)
            while not session.is_over and not session.must_leave:
                began = time.monotonic()
                self._take(next(steps), began)
                self._after_step()

        if session.is_over and progress.validated_at != progress.step and not session.agreed.signal:
            self._validate()

    def _take(self, step: Step, began: float) -> None:
        progress, pulse = self._progress, own_heartbeat()
        patient = pulse.phase == Phase.PREPARING
        announce(self._context, step, progress.step)
        if step.opens_epoch:
            progress.position = step.before
            self._session.note_data(self._feed, checks=False)
            self._callbacks.start_epoch(step.before.epoch)
        pulse.beat(Phase.PREPARING if patient else Phase.TRAINING)
        train_step(self._trial, self._context, self._feed, step, progress, self._session.window)
        self._session.count_step(began)
        if step.closes_epoch:
            self._callbacks.call("on_training_epoch_end", step.before.epoch)

    def _after_step(self) -> None:
        progress, schedule, session = self._progress, self._schedule, self._session
        at = (progress.step, progress.position)
        is_rung = session.early.wants_validation()
        progress.validation_due = is_rung or is_due(schedule.validation_period, *at)
        progress.checkpoint_due = is_due(schedule.checkpoint_period, *at)
        is_due_now = progress.validation_due or progress.checkpoint_due or session.is_over
        if is_due_now or is_due(schedule.reporting_period, *at):
            session.report()
            self._finish_boundary()
        elif session.vote.is_due_after_step():
            session.hold_vote()
        if progress.step % self._replica.aggregation_frequency == 0:
            session.save_on_timer()
        # Opening an epoch starts loader workers and may draw a long order.
        own_heartbeat().beat(Phase.TRAINING if progress.position.steps else Phase.PREPARING)

    def _finish_boundary(self) -> None:
        progress, session = self._progress, self._session
        if progress.validation_due:
            self._validate()
        self._resume_training()
        if progress.validation_due:
            return  # left for a signal; the resume comes back here
        session.hold_vote(at_boundary=True)
        if session.agreed.stop_requested:
            session.note_stop()
            self._replica.stop_requested = True
        session.save_if_due()

    def _validate(self) -> None:
        metrics = self._validation.run(self._must_leave_validation)
        self._resume_training()
        if metrics is not None:
            self._session.note_validation(metrics)

    def _resume_training(self) -> None:
        for model in self._context.models:
            model.train()
        self._replica.reducers.reset()

    def _must_leave_validation(self) -> bool:
        if self._session.vote.is_due_after_step():
            self._session.hold_vote()
        return bool(self._session.agreed.signal)
