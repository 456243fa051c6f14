"""One call of `fit`, top to bottom."""

import contextlib
import time

from paceline.errors import InvalidHP
from paceline.pulse import Phase, own_pulse
from paceline.pytorch.checkpoint.description import describe_trial
from paceline.pytorch.context import PyTorchTrialContext
from paceline.pytorch.course import Course
from paceline.pytorch.data.choice import Feeds
from paceline.pytorch.data.feed import Position, Step
from paceline.pytorch.schedule import Schedule, is_due
from paceline.pytorch.step import announce, announce_resumed, train_step
from paceline.pytorch.trial import PyTorchTrial
from paceline.pytorch.validation import Validation


class Fit:
    def __init__(
        self,
        trial: PyTorchTrial,
        context: PyTorchTrialContext,
        schedule: Schedule,
        told_checkpoint: str | None,
    ) -> None:
        self._trial, self._context, self._schedule = trial, context, schedule
        self._course = Course(context, schedule, told_checkpoint, trial.build_callbacks)
        self._progress, self._callbacks = self._course.progress, self._course.callbacks

    def run(self) -> None:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(own_pulse().beat, Phase.AFTER_FIT)
            cleanup.callback(self._context._gradients.release)
            cleanup.callback(self._callbacks.shut_down)
            self._prepare(cleanup)
            if self._context._profiler is not None:
                cleanup.enter_context(self._context._profiler)
            try:
                self._train()
            except InvalidHP:
                # Another rank may not have raised it, and would not join a save.
                if self._context.distributed.size == 1 and self._progress.step:
                    self._course.saver.save("end", is_last=True)
                raise
            self._course.finish()

    def _prepare(self, cleanup: contextlib.ExitStack) -> None:
        trial, context, progress, course = self._trial, self._context, self._progress, self._course
        context._initial_batch = progress.step
        context._purge_tensorboard()
        context._reducers.shared = [trial, context, *context.models, *context.optimizers]
        self._callbacks.call("on_trial_startup", progress.step, course.start.checkpoint_id)

        own_pulse().beat(Phase.PREPARING)
        loaders = trial.build_training_data_loader(), trial.build_validation_data_loader()
        feeds = Feeds(trial, context, progress.seed, context._global_batch_size)
        self._feed = course.state.feed = feeds.for_training(loaders[0])
        self._validation = Validation(feeds, loaders[1], self._callbacks, self._schedule.test_mode)
        self._feed_states = course.state.begin(course.start, in_train_mode=True)
        context._epoch_len = self._feed.steps_until(Position(), 1)
        course.note_data(self._feed, checks=True)
        announce_resumed(context, progress)
        course.open(cleanup, describe_trial(trial, context))
        course.foresee(self._feed)

    def _train(self) -> None:
        progress, schedule, course = self._progress, self._schedule, self._course
        if schedule.max_length.value == 0 or course.early.is_stopped or course.was_stopped:
            return
        if schedule.step_zero_validation and progress.step == 0 and progress.validated_at is None:
            self._validate()
        if progress.validation_due:
            self._finish_boundary()

        steps = self._feed.steps(progress.position, self._feed_states)
        with contextlib.closing(steps):
            own_pulse().beat(Phase.PREPARING)
            while not course.is_over and not course.must_leave:
                began = time.monotonic()
                self._take(next(steps), began)
                self._after_step()

        if course.is_over and progress.validated_at != progress.step and not course.agreed.signal:
            self._validate()

    def _take(self, step: Step, began: float) -> None:
        progress, pulse = self._progress, own_pulse()
        patient = pulse.phase == Phase.PREPARING
        announce(self._context, step, progress.step)
        if step.opens_epoch:
            progress.position = step.before
            self._course.note_data(self._feed, checks=False)
            self._callbacks.start_epoch(step.before.epoch)
        pulse.beat(Phase.PREPARING if patient else Phase.TRAINING)
        train_step(self._trial, self._context, self._feed, step, progress, self._course.window)
        self._course.count_step(began)
        if step.closes_epoch:
            self._callbacks.call("on_training_epoch_end", step.before.epoch)

    def _after_step(self) -> None:
        progress, schedule, course = self._progress, self._schedule, self._course
        at = (progress.step, progress.position)
        is_rung = course.early.wants_validation()
        progress.validation_due = is_rung or is_due(schedule.validation_period, *at)
        progress.checkpoint_due = is_due(schedule.checkpoint_period, *at)
        is_due_now = progress.validation_due or progress.checkpoint_due or course.is_over
        if is_due_now or is_due(schedule.reporting_period, *at):
            course.report()
            self._finish_boundary()
        elif course.vote.is_due_after_step():
            course.hold_vote()
        if progress.step % self._context._aggregation_frequency == 0:
            course.save_on_timer()
        # Opening an epoch starts loader workers and may draw a long order.
        own_pulse().beat(Phase.TRAINING if progress.position.steps else Phase.PREPARING)

    def _finish_boundary(self) -> None:
        progress, course = self._progress, self._course
        if progress.validation_due:
            self._validate()
        self._resume_training()
        if progress.validation_due:
            return  # left for a signal; the resume comes back here
        course.hold_vote(at_boundary=True)
        if course.agreed.stop_requested:
            course.note_stop()
            self._context._stop_requested = True
        course.save_if_due()

    def _validate(self) -> None:
        metrics = self._validation.run(self._must_leave_validation)
        self._resume_training()
        if metrics is not None:
            self._course.note_validation(metrics)

    def _resume_training(self) -> None:
        for model in self._context.models:
            model.train()
        self._context._reducers.reset()

    def _must_leave_validation(self) -> bool:
        if self._course.vote.is_due_after_step():
            self._course.hold_vote()
        return bool(self._course.agreed.signal)
