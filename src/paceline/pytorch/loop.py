"""One call of `fit`, top to bottom."""

import contextlib
import time

from paceline.core.current_run import current_run
from paceline.core.preemption import Preemption
from paceline.core.vote import Ballot, Vote
from paceline.errors import InvalidHP
from paceline.pulse import Phase, own_pulse
from paceline.pytorch.callback import Callbacks
from paceline.pytorch.checkpoint.resume import find_start
from paceline.pytorch.checkpoint.saver import Saver
from paceline.pytorch.checkpoint.state import TrainingState
from paceline.pytorch.context import PyTorchTrialContext
from paceline.pytorch.data.choice import Feeds
from paceline.pytorch.data.feed import Position, Step
from paceline.pytorch.metrics import Metrics, TrainingWindow, to_numpy
from paceline.pytorch.reporting import Reporter
from paceline.pytorch.schedule import Schedule, is_due
from paceline.pytorch.searching import EarlyStopping
from paceline.pytorch.step import announce, announce_resumed, train_step
from paceline.pytorch.trial import PyTorchTrial
from paceline.pytorch.units import Batch
from paceline.pytorch.validation import Validation


class Loop:
    def __init__(
        self,
        trial: PyTorchTrial,
        context: PyTorchTrialContext,
        schedule: Schedule,
        fit: int,
        told_checkpoint: str | None,
    ) -> None:
        own_pulse().beat(Phase.PREPARING)
        self._trial, self._context, self._schedule, self._fit = trial, context, schedule, fit
        self._start = find_start(context.distributed, fit, told_checkpoint)
        self._progress = self._start.progress
        self._callbacks = Callbacks(trial.build_callbacks())
        self._window = TrainingWindow(context.distributed)
        self._vote, self._agreed = Vote(context.distributed), Ballot()
        self._preemption = Preemption()
        self._early = EarlyStopping(context, schedule, self._progress)
        self._launch = run.plan.launch if (run := current_run()) else None

    def run(self) -> None:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(own_pulse().beat, Phase.AFTER_FIT)
            cleanup.callback(self._context._gradients.release)
            cleanup.callback(self._callbacks.shut_down)
            self._prepare(cleanup)
            cleanup.enter_context(self._preemption)
            if self._context._profiler is not None:
                cleanup.enter_context(self._context._profiler)
            try:
                self._train()
            except InvalidHP:
                # Another rank may not have raised it, and would not join a save.
                if self._context.distributed.size == 1 and self._progress.step:
                    self._saver.save("end")
                raise
            self._saver.finish()
            self._hold_vote()
            if self._agreed.signal:
                self._preemption.leave(self._agreed.signal)

    def _prepare(self, cleanup: contextlib.ExitStack) -> None:
        trial, context, progress, start = self._trial, self._context, self._progress, self._start
        context._initial_batch = progress.step
        context._purge_tensorboard()
        context._reducers.shared = [trial, context, *context.models, *context.optimizers]
        self._callbacks.call("on_trial_startup", progress.step, start.checkpoint_id)
        own_pulse().beat(Phase.PREPARING)
        loaders = trial.build_training_data_loader(), trial.build_validation_data_loader()
        feeds = Feeds(trial, context, progress.seed)
        self._feed = feeds.for_training(loaders[0])
        self._validation = Validation(feeds, loaders[1], self._callbacks, self._schedule.test_mode)
        state = TrainingState(context, self._callbacks, self._feed, self._window, progress)
        self._feed_states = state.begin(start)
        announce_resumed(context, progress)

        context._epoch_len = self._feed.steps_until(Position(), 1)
        length = self._schedule.max_length
        total: int | None = length.value
        if not isinstance(length, Batch):
            left = self._feed.steps_until(progress.position, length.value)
            total = None if left is None else progress.step + left
        own_pulse().step, own_pulse().total_steps = progress.step, total or 0
        self._reporter: Reporter | None = None
        if context.distributed.rank == 0:
            self._reporter = Reporter(context, self._fit, progress, total)
            cleanup.callback(self._reporter.close)
        self._saver = Saver(trial, state, start, self._fit, self._reporter)
        cleanup.callback(self._saver.wait)

    def _train(self) -> None:
        progress, schedule = self._progress, self._schedule
        if schedule.max_length.value == 0 or self._early.is_stopped:
            return
        if self._launch is not None and progress.stopped_in_launch == self._launch:
            return
        if schedule.step_zero_validation and progress.step == 0 and progress.validated_at is None:
            self._validate()
        if progress.validation_due:
            self._finish_boundary()
        steps = self._feed.steps(progress.position, self._feed_states)
        with contextlib.closing(steps):
            own_pulse().beat(Phase.PREPARING)
            while not self._is_over and not self._must_leave:
                began = time.monotonic()
                self._take(next(steps), began)
                self._after_step()
        if self._is_over and progress.validated_at != progress.step and not self._agreed.signal:
            self._validate()
        progress.checkpoint_due &= progress.validation_due
        if progress.step:
            self._saver.save("signal" if self._agreed.signal else "end")

    def _take(self, step: Step, began: float) -> None:
        progress, pulse = self._progress, own_pulse()
        patient = pulse.phase == Phase.PREPARING
        announce(self._context, step, progress.step)
        if step.opens_epoch:
            self._callbacks.start_epoch(step.before.epoch)
        pulse.beat(Phase.PREPARING if patient else Phase.TRAINING)
        train_step(self._trial, self._context, self._feed, step, progress, self._window)
        pulse.step, pulse.step_seconds = progress.step, time.monotonic() - began
        pulse.train_seconds += pulse.step_seconds
        if self._reporter:
            self._reporter.display.advance(progress.step)
        if step.closes_epoch:
            self._callbacks.call("on_training_epoch_end", step.before.epoch)

    def _after_step(self) -> None:
        progress, schedule = self._progress, self._schedule
        at = (progress.step, progress.position)
        is_rung = self._early.wants_validation()
        progress.validation_due = is_rung or is_due(schedule.validation_period, *at)
        progress.checkpoint_due = is_due(schedule.checkpoint_period, *at)
        is_due_now = progress.validation_due or progress.checkpoint_due or self._is_over
        if is_due_now or is_due(schedule.reporting_period, *at):
            self._report()
            self._finish_boundary()
        elif self._vote.is_due_after_step():
            self._hold_vote()
        ends_window = progress.step % self._context._aggregation_frequency == 0
        if self._agreed.timer_due and ends_window and not self._is_over and not self._must_leave:
            self._saver.save("timer")
            self._agreed = Ballot()
        # Opening an epoch starts loader workers and may draw a long order.
        own_pulse().beat(Phase.TRAINING if progress.position.steps else Phase.PREPARING)

    def _report(self) -> None:
        means, steps = self._window.close()
        means.update(to_numpy(self._context._reducers.reduce(training=True)))
        self._add_counters(means)
        if self._reporter:
            self._reporter.training(self._progress.step, means, steps)
        self._callbacks.call("on_training_workload_end", avg_metrics=means, batch_metrics=steps)

    def _finish_boundary(self) -> None:
        progress = self._progress
        if progress.validation_due:
            self._validate()
        self._resume_training()
        if progress.validation_due:
            return  # left for a signal; the resume comes back here
        self._hold_vote(at_boundary=True)
        if self._agreed.stop_requested:
            progress.stopped_in_launch = None if self._is_over else self._launch
            self._context._stop_requested = True
        if progress.checkpoint_due:
            progress.checkpoint_due = False
            self._saver.save("period")

    def _validate(self) -> None:
        progress = self._progress
        metrics = self._validation.run(self._must_leave_validation)
        self._resume_training()
        if metrics is None:
            return
        self._add_counters(metrics)
        score = self._context.distributed.broadcast(self._schedule.score(metrics))
        if self._reporter:
            self._reporter.validation(progress.step, metrics)
        progress.validated_at, progress.validation_due = progress.step, False
        self._saver.note_validation(metrics, score)
        self._early.judge(metrics, score)
        is_best = score is not None and (progress.best_score is None or score < progress.best_score)
        if is_best and progress.step:
            progress.best_score = score
        policy = self._schedule.checkpoint_policy
        progress.checkpoint_due |= policy == "all" or (policy == "best" and is_best)

    def _resume_training(self) -> None:
        for model in self._context.models:
            model.train()
        self._context._reducers.reset()

    def _add_counters(self, metrics: Metrics) -> None:
        metrics.setdefault("batches", self._progress.step)
        metrics.setdefault("epochs", self._progress.position.epoch)

    def _hold_vote(self, at_boundary: bool = False) -> None:
        interval = self._schedule.seconds_between_saves
        own = Ballot(
            self._preemption.signal,
            (at_boundary and self._context.get_stop_requested()) or self._agreed.stop_requested,
            interval is not None and self._saver.seconds_since_save >= interval,
            self._saver.has_failed,
        )
        self._agreed = self._vote.hold(own)
        if self._agreed.save_failed:
            self._saver.raise_failure()

    def _must_leave_validation(self) -> bool:
        if self._vote.is_due_after_step():
            self._hold_vote()
        return bool(self._agreed.signal)

    @property
    def _must_leave(self) -> bool:
        return bool(self._agreed.signal or self._agreed.stop_requested or self._early.is_stopped)

    @property
    def _is_over(self) -> bool:
        return self._schedule.is_over(self._progress.step, self._progress.position)
