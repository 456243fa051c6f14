"""Exact resume for a loop that you write yourself."""

import contextlib
import os
import sys
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from paceline.core import random_state
from paceline.core.notices import notice_once
from paceline.core.vote import Ballot
from paceline.errors import InvalidCall, InvalidValue, did_you_mean
from paceline.pulse import Phase, own_pulse
from paceline.pytorch import leaving
from paceline.pytorch.batches import batch_to_device
from paceline.pytorch.checkpoint.description import describe_trial
from paceline.pytorch.course import Course
from paceline.pytorch.data.adoption import adopted, draw_as_torch_would
from paceline.pytorch.data.choice import Feeds
from paceline.pytorch.data.feed import Position, Step
from paceline.pytorch.kept import Kept
from paceline.pytorch.metrics import to_numpy
from paceline.pytorch.schedule import DEFAULT_REPORTING_PERIOD, is_due, make_schedule
from paceline.pytorch.startup import make_context
from paceline.pytorch.step import announce, weighted
from paceline.pytorch.trial import PyTorchTrial
from paceline.pytorch.units import Batch, Epoch, TrainUnit
from paceline.pytorch.validation import Validation

M = TypeVar("M", bound=torch.nn.Module)


class Loop:
    """Joins the ranks, deals out the rows, and saves and resumes between your steps.

    `metric` names the validation metric that decides which checkpoint is the best.
    """

    def __init__(
        self,
        *,
        checkpoint_period: TrainUnit | None = None,
        latest_checkpoint: str | os.PathLike[str] | None = None,
        metric: str | None = None,
        smaller_is_better: bool = True,
    ) -> None:
        searcher = {"metric": metric, "smaller_is_better": smaller_is_better}
        self._context = make_context(exp_conf={"searcher": searcher})
        used = self._context.get_experiment_config()["searcher"]
        if metric and any(used.get(key) != value for key, value in searcher.items()):
            notice_once(f"the config's searcher, not metric={metric!r}, ranks the checkpoints.")
        self.device, self.distributed = self._context.device, self._context.distributed
        self._period = checkpoint_period
        self._told = os.fspath(latest_checkpoint) if latest_checkpoint else None
        self._course: Course | None = None
        self._is_open = False
        self._batch_index = 0
        self._loader: Any = None
        self._logged: dict[str, Any] | None = None
        self._open_batches: weakref.ref[Generator[Any, None, None]] | None = None
        self._has_failed = self._is_closing = False
        self._replay: tuple[Any, ...] | None = None
        """While the top of an epoch runs again after a resume: what to go back to."""

    @property
    def step(self) -> int:
        """The number of the step under way, or else of the last one, counting from 1."""
        return self._course.progress.step if self._course else 0

    @property
    def batch_index(self) -> int:
        """The place of the batch under way in its epoch, counting from 0, also after a resume."""
        return self._batch_index

    def wrap_model(self, model: M, **options: Any) -> M:
        """In place of `DistributedDataParallel(model.to(device))`. It takes a trial's options."""
        return self._context.wrap_model(model, **options)

    def epochs(
        self, count: int | None = None, *, steps: int | None = None, keep: Sequence[Any] = ()
    ) -> leaving.Iterable[int]:
        """The numbers of the epochs that are left, up to `count` epochs or `steps` steps in all.

        `keep` lists what a resume needs beside models, optimizers and schedulers: things with a
        `state_dict`, random generators and plain dicts.
        """
        if count is not None and steps is not None:
            raise InvalidValue("epochs takes a count or steps=, not both.")
        length = Epoch(count) if count is not None else None if steps is None else Batch(steps)
        context = self._context
        schedule = make_schedule(
            context, length, self._period, None, DEFAULT_REPORTING_PERIOD, "best", False, False
        )
        self._kept = Kept(keep, context)
        course = self._course = Course(context, schedule, self._told, lambda: {"kept": self._kept})
        course.window.fills_gaps, self._told, self._loader = True, None, None
        context.set_stop_requested(False)
        course.state.kept, self._has_failed = self._kept, False
        return leaving.Iterable(lambda: self._epochs(course))

    def batches(self, loader: Any) -> leaving.Iterable[Any]:
        """This rank's share of each step that is left in the epoch, on its device."""
        course = self._open_course("batches")
        if course.progress.position.epoch != self._epoch:
            raise InvalidCall("this epoch's batches are used up. Call batches once in each epoch.")
        if (
            "enumerate" in (names := sys._getframe(1).f_code.co_names)
            and "batch_index" not in names
        ):
            notice_once(
                "after a resume inside an epoch, enumerate(loop.batches(...)) counts from 0 again. "
                "If training depends on that count, use loop.batch_index."
            )
        self._kept.restore_late_ones(is_mid_epoch=bool(self._replay))
        is_resumed = bool(self._replay)
        if not is_resumed:
            draw_as_torch_would(loader)
        if self._replay:
            kept, modes, random = self._replay
            self._kept.go_back(kept)
            course.state.put_modes(modes)
            random_state.restore(random, self.device)
            self._replay = None
        if loader is not self._loader:
            feeds, recipe = self._feeds(loader, _Script(self._context))
            self._loader, course.state.feed = loader, feeds.for_training(recipe)
        assert course.state.feed is not None
        course.note_data(course.state.feed, checks=is_resumed)
        course.foresee(course.state.feed)

        def generate() -> Generator[Any, None, None]:
            self._open_batches = weakref.ref(batches := self._batches(course))
            return batches

        return leaving.Iterable(generate)

    def stop(self) -> None:
        """Make this epoch the last, with a save at its end. One rank asking is enough."""
        self._open_course("stop")
        if self._logged is not None:
            raise InvalidCall("stop belongs after the loop over batches. Leave that with `break`.")
        self._context.set_stop_requested(True)

    def log(self, **metrics: Any) -> None:
        """In a step, they are averaged over ranks and steps. Elsewhere, rank 0's are recorded."""
        if self._logged is not None:
            self._logged.update(metrics)
        elif (reporter := self._open_course("log").reporter) and not self._replay:
            reporter.training(self.step, to_numpy(metrics), [{}])

    def set_batch_weight(self, weight: float | torch.Tensor) -> None:
        """Weigh this rank's batch by, say, its tokens. Every rank calls it before `backward`."""
        self._context.set_batch_weight(weight)

    def validate(self, loader: Any, evaluate: Callable[[Any], Mapping[str, Any]]) -> dict[str, Any]:
        """The mean of `evaluate(batch)` over all rows, on every rank. `epochs` records it."""
        course = self._course if self._is_open else None
        script, context = _Script(self._context), self._context
        vars(script)["evaluate_batch"] = lambda batch: evaluate(batch)
        if course:
            course.vote.hold(Ballot(validating=True))  # a rank that is not would wait for ever
        feeds, recipe = self._feeds(loader, script)
        models = [*context.models, *(self._kept.modules if self._course else ())]
        modes = {each: each.training for model in models for each in model.modules()}
        phase, weight = Phase(own_pulse().phase), context._batch_weight
        try:
            for model in models:
                model.eval()
            is_test = bool(course and course.schedule.test_mode)
            metrics = Validation(feeds, recipe, None, is_test).run(lambda: False) or {}
            if course and not self._replay:
                course.note_validation(dict(metrics))
                if (wanted := course.schedule.metric) and wanted not in metrics:
                    notice_once(
                        f"this validation has no metric '{wanted}', so it marks no checkpoint as "
                        f"the best.{did_you_mean(wanted, metrics)}"
                    )
        finally:
            for module, was_training in modes.items():
                module.training = was_training
            context._batch_weight = weight
            own_pulse().beat(phase)
        return {
            name: getattr(value, "item", lambda v=value: v)() for name, value in metrics.items()
        }

    def _epochs(self, course: Course) -> Generator[int, None, None]:
        progress, state = course.progress, course.state
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(own_pulse().beat, Phase.AFTER_FIT)
            cleanup.callback(self._context._gradients.release)
            cleanup.enter_context(state.spent.watching())
            self._feed_states = state.begin(course.start, in_train_mode=False)
            course.open(cleanup, describe_trial(None, self._context))
            cleanup.callback(register_optimizer_step_pre_hook(self._before_optimizer_step).remove)
            self._is_open = True
            cleanup.callback(setattr, self, "_is_open", False)
            while not (course.is_over or course.must_leave or course.was_stopped):
                self._epoch = self._kept.epoch = progress.position.epoch
                self._prepare_top_of_epoch(course)
                own_pulse().beat(Phase.CALLBACKS)
                try:
                    yield self._epoch
                except GeneratorExit:
                    if (frame := leaving.frame_that_breaks()) and not self._has_failed:
                        try:
                            with cleanup.pop_all():
                                self._save_after_break(course)
                        except BaseException as error:
                            leaving.raise_in(frame, error)
                    raise
                self._end_epoch(course)
                if progress.position.epoch == self._epoch and not course.is_over:
                    progress.position = Position(self._epoch + 1)  # the script has cut it short
                self._between_steps(course, ends_epoch=True)
            course.finish()

    def _prepare_top_of_epoch(self, course: Course) -> None:
        """After a resume inside an epoch, the lines above `batches` draw what they drew before."""
        state, now = course.state, random_state.capture(self.device)
        if not course.progress.position.steps:
            state.random_at_epoch_start = now
            return
        self._replay = self._kept.mark(), state.modes(), now
        random_state.restore(state.random_at_epoch_start or now, self.device)

    def _end_epoch(self, course: Course) -> None:
        if batches := self._open_batches and self._open_batches():
            self._is_closing = True
            batches.close()  # the script has left it, and still holds it
        self._is_closing = self._has_failed = False
        own_pulse().step = course.progress.step
        if course.window:
            course.report()

    def _save_after_break(self, course: Course) -> None:
        self._end_epoch(course)
        if not course.vote.hold(Ballot(staying=0)).staying:
            course.note_stop()
            course.hold_vote()
            course.finish()

    def _before_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._logged is not None:
            self._kept.notice_step(optimizer)

    def _batches(self, course: Course) -> Generator[Any, None, None]:
        progress, states, self._feed_states = course.progress, self._feed_states, []
        assert course.state.feed is not None
        own_pulse().beat(Phase.PREPARING)
        with contextlib.closing(course.state.feed.steps(progress.position, states)) as steps:
            began = time.monotonic()
            while (step := next(steps)).before.epoch == self._epoch:
                yield from self._take(course, step, began)
                is_last = step.closes_epoch or course.is_over or course.early.is_stopped
                if is_last or is_due(course.schedule.reporting_period, self.step, step.after):
                    course.report()
                if is_last:  # no save before the rest of the epoch's code has run
                    break
                self._between_steps(course, ends_epoch=False)
                own_pulse().beat(Phase.TRAINING)
                began = time.monotonic()
        own_pulse().beat(Phase.CALLBACKS)

    def _take(self, course: Course, step: Step, began: float) -> Iterator[Any]:
        context, progress = self._context, course.progress
        announce(context, step, progress.step)
        self._batch_index = step.before.steps
        progress.step, progress.position, self._logged = progress.step + 1, step.after, {}
        try:
            with weighted(context, step, ends_window=True):
                try:
                    yield batch_to_device(step.batch, self.device)
                except GeneratorExit:
                    self._has_failed = not (self._is_closing or leaving.frame_that_breaks())
                    if self._has_failed:
                        raise  # the step is half done, and the other ranks may not follow
        finally:
            logged, self._logged = self._logged, None
            course.window.add(logged, context._batch_weight)
        course.count_step(began)

    def _between_steps(self, course: Course, ends_epoch: bool) -> None:
        progress = course.progress
        period = course.schedule.checkpoint_period
        progress.checkpoint_due |= is_due(period, progress.step, progress.position)
        if ends_epoch or course.vote.is_due_after_step():
            course.hold_vote(at_boundary=ends_epoch)
        if course.agreed.stop_requested:
            course.note_stop()
        course.save_if_due()
        course.save_on_timer()
        if course.agreed.signal:
            course.finish()

    def _feeds(self, loader: Any, script: PyTorchTrial) -> tuple[Feeds, Any]:
        recipe, rows = adopted(loader, self.distributed.size)
        seed = self._course.progress.seed if self._course else 0
        return Feeds(script, self._context, seed, rows, takes_any_iterable=True), recipe

    def _open_course(self, method: str) -> Course:
        if self._course is None or not self._is_open:
            raise InvalidCall(f"{method} belongs inside `for epoch in loop.epochs(...)`.")
        return self._course


class _Script(PyTorchTrial):
    """Stands for the script where the Trainer's parts ask a trial."""

    def __new__(cls, *args: Any) -> Any:
        return object.__new__(cls)
