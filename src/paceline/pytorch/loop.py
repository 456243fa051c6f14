"""Exact resume for a loop that you write yourself."""

import contextlib
import os
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from paceline.common.heartbeat import Phase, own_heartbeat
from paceline.core.cluster_info import get_cluster_info
from paceline.errors import InvalidCall, InvalidValue, UnusedValues, did_you_mean
from paceline.pytorch import frames
from paceline.pytorch.epoch_top import EpochTop
from paceline.pytorch.iterators import catch_up_beside
from paceline.pytorch.loading import describe_trial
from paceline.pytorch.script_state import ScriptState
from paceline.pytorch.settings import (
    TrialSettings,
    checkpoint_to_start_from,
    make_schedule,
)
from paceline.pytorch.startup import join_ranks
from paceline.pytorch.trial import DataLoader
from paceline.search.space import unused_values
from paceline.training.batches import batch_to_device, to_device
from paceline.training.console import notice_once
from paceline.training.current_run import current_run
from paceline.training.data.feeds import Feeds
from paceline.training.data.loader import as_recipe, draw_as_torch_would, replayed_by
from paceline.training.data.order import Position, Step
from paceline.training.evaluation import as_metrics, evaluate_batches, reduce_over_ranks, validating
from paceline.training.metrics import Metrics, to_numpy
from paceline.training.schedule import Batch, Epoch, TrainUnit, is_due
from paceline.training.session import Session
from paceline.training.vote import Ballot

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
        self._replica = replica = join_ranks()
        info = get_cluster_info()
        searcher = {"metric": metric, "smaller_is_better": smaller_is_better}
        config = dict(info.trial.config) if info else {}
        if not config.get("searcher", {}).get("metric"):
            config["searcher"] = {**config.get("searcher", {}), **searcher}
        self._settings = TrialSettings(
            info.trial.planned_hparams if info else None, config, replica.distributed
        )
        used = config["searcher"]
        if metric and any(used.get(key) != value for key, value in searcher.items()):
            notice_once(f"the config's searcher, not metric={metric!r}, ranks the checkpoints.")
        self.device, self.distributed = replica.device, replica.distributed
        self._period = checkpoint_period
        self._requested_checkpoint = checkpoint_to_start_from(latest_checkpoint)
        self._session: Session | None = None
        self._is_open = False
        self._batch_index = 0
        self._loader: Any = None
        self._logged: dict[str, Any] | None = None
        self._open_batches: weakref.ref[Generator[Any, None, None]] | None = None
        self._has_failed = self._is_closing = False

    @property
    def step(self) -> int:
        """The number of the step under way, or else of the last one, counting from 1."""
        return self._session.progress.step if self._session else 0

    @property
    def batch_index(self) -> int:
        """The place of the batch under way in its epoch, counting from 0, also after a resume."""
        return self._batch_index

    def wrap_model(self, model: M, **options: Any) -> M:
        """Use this for `DistributedDataParallel(model.to(device))`. It takes a trial's options."""
        return self._replica.add_model(model, **options)

    def epochs(
        self, count: int | None = None, *, steps: int | None = None, keep: Sequence[Any] = ()
    ) -> frames.ForLoop[int]:
        """Yield the epochs that are left, up to `count` epochs or `steps` steps in all.

        `keep` lists what a resume needs beside models, optimizers and schedulers: things with a
        `state_dict`, random generators and plain dicts.
        """
        if count is not None and steps is not None:
            raise InvalidValue("epochs takes a count or steps=, not both.")
        unused = (run := current_run()) and run.plan.trial and unused_values(run.plan)
        if unused and not any(self.distributed.allgather(own_heartbeat().has_read_hparams)):
            raise UnusedValues(unused)
        length = Epoch(count) if count is not None else None if steps is None else Batch(steps)
        schedule = make_schedule(self._settings, length, self._period)
        self._script_state = ScriptState(keep, self._replica)
        session = self._session = Session(
            self._replica, schedule, self._requested_checkpoint, lambda: self._script_state
        )
        session.window.fills_gaps, self._requested_checkpoint, self._loader = True, None, None
        self._replica.stop_requested = self._has_failed = False
        return frames.ForLoop(lambda: self._epochs(session))

    def batches(self, loader: Any) -> frames.ForLoop[Any]:
        """Yield this rank's share of each step that is left in the epoch, on its device."""
        session = self._open_session("batches")
        if type(loader).__module__.startswith("tqdm") and loader.iterable is not None:
            # A bar must not turn a loader into a stream. It may serve more than one epoch.
            loader.iterable = self.batches(vars(loader).setdefault("_loader", loader.iterable))
            return loader  # type: ignore[no-any-return]
        if session.progress.position.epoch != self._epoch:
            raise InvalidCall("this epoch's batches are used up. Call batches once in each epoch.")
        is_resumed = self._top.is_replayed
        self._top.end()
        if not is_resumed:
            draw_as_torch_would(loader)
        if loader is not self._loader:
            feeds, recipe = self._feeds(loader)
            self._loader, session.feed = loader, feeds.for_training(recipe)
        if session.registry.variables.was_there_at_top(loader):
            session.registry.variables.leave_to_the_feed(*replayed_by(loader))
        session.fingerprint_data(checks=is_resumed)
        session.estimate_total_steps()

        def generate() -> Generator[Any, None, None]:
            self._open_batches = weakref.ref(batches := self._batches(session, resumed))
            return batches

        steps = session.feed.steps_until(Position(self._epoch), self._epoch + 1)
        for_loop = frames.ForLoop(generate, steps)
        resumed = weakref.ref(for_loop) if is_resumed else None
        return for_loop

    def stop(self) -> None:
        """Make this epoch the last, with a save at its end. One rank asking is enough."""
        self._open_session("stop")
        if self._logged is not None:
            raise InvalidCall("stop belongs after the loop over batches. Leave that with `break`.")
        self._replica.stop_requested = True

    def log(self, **metrics: Any) -> None:
        """Record metrics: in a step, averaged over ranks and steps, and elsewhere rank 0's."""
        if self._logged is not None:
            self._logged.update(metrics)
        elif (reporter := self._open_session("log").reporter) and not self._top.is_replayed:
            reporter.training(self.step, to_numpy(metrics), [{}])

    def set_batch_weight(self, weight: float | torch.Tensor) -> None:
        """Weigh this rank's batch by, say, its tokens. Every rank calls it before `backward`."""
        if self._logged is None and not self._replica.is_validating:
            raise InvalidCall("set_batch_weight belongs inside `for batch in loop.batches(...)`.")
        self._replica.set_batch_weight(weight)

    def validate(self, loader: Any, evaluate: Callable[[Any], Mapping[str, Any]]) -> dict[str, Any]:
        """Return the mean of `evaluate(batch)` over all rows. Inside `epochs`, also record it."""
        session = self._session if self._is_open else None
        replica = self._replica
        if session:
            session.vote.hold(Ballot(validating=True))  # a rank that is not would wait for ever
        feeds, recipe = self._feeds(loader)
        models = [*replica.models, *(self._script_state.modules if self._session else ())]
        modes = {each: each.training for model in models for each in model.modules()}
        phase = Phase(own_heartbeat().phase)

        def on_batch(batch: Any, _: int) -> Metrics:
            return as_metrics(evaluate(to_device(batch, self.device)), "validate's function")

        try:
            for model in models:
                model.eval()
            is_test = bool(session and session.schedule.test_mode)
            data = feeds.for_validation(recipe)
            with validating(replica):
                own = evaluate_batches(replica, data, on_batch, only_one=is_test)
                metrics = reduce_over_ranks(replica, own or [])
            if session and not self._top.is_replayed:
                session.note_validation(dict(metrics))
                if (wanted := session.schedule.objective.metric) and wanted not in metrics:
                    notice_once(
                        f"this validation has no metric '{wanted}', so it marks no checkpoint as "
                        f"the best.{did_you_mean(wanted, metrics)}"
                    )
        finally:
            for module, was_training in modes.items():
                module.training = was_training
            own_heartbeat().beat(phase)
        return {
            name: getattr(value, "item", lambda v=value: v)() for name, value in metrics.items()
        }

    def _epochs(self, session: Session) -> Generator[int, None, None]:
        progress, variables = session.progress, session.registry.variables
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(own_heartbeat().beat, Phase.AFTER_FIT)
            cleanup.callback(self._replica.gradients.release)
            cleanup.enter_context(session.registry.gradients.spent.watching())
            self._top = EpochTop(session, self._script_state)
            session.load(in_train_mode=False)
            cleanup.callback(variables.close)
            self._restore_variables(session)
            session.open(cleanup, describe_trial(None, self._settings))
            cleanup.callback(register_optimizer_step_pre_hook(self._before_optimizer_step).remove)
            self._is_open = True
            cleanup.callback(setattr, self, "_is_open", False)
            while not (session.is_over or session.must_leave or session.was_stopped):
                self._epoch = self._script_state.epoch = progress.position.epoch
                self._top.begin()
                variables.note_top_of_epoch()
                own_heartbeat().beat(Phase.CALLBACKS)
                try:
                    yield self._epoch
                except GeneratorExit:
                    if (frame := frames.frame_that_breaks()) and not self._has_failed:
                        try:
                            with cleanup.pop_all():
                                self._save_after_break(session)
                        except BaseException as error:
                            frames.raise_in(frame, error)
                    raise
                self._end_epoch(session)
                if progress.position.epoch == self._epoch and not session.is_over:
                    progress.position = Position(self._epoch + 1)  # the script has cut it short
                if not progress.position.steps:
                    self._script_state.release_dropped_optimizers()
                self._between_steps(session, ends_epoch=True)
            self._finish(session)

    def _restore_variables(self, session: Session) -> None:
        variables, state = session.registry.variables, self._script_state
        variables.begin({}, state.kept, in_loop=True)
        state.held_now = variables.held_now
        state.adopt_held_optimizers()
        goes_on = not (session.is_over or session.must_leave or session.was_stopped)
        is_inside_epoch = goes_on and session.progress.position.steps > 0
        modes = session.registry.modes.read()
        variables.restore(is_inside_epoch=is_inside_epoch, goes_on=goes_on)
        session.registry.modes.apply(modes)
        if not is_inside_epoch:
            state.restore_carried_optimizers()

    def _finish(self, session: Session) -> None:
        session.finish()
        self._top.draw_alike_after_training()

    def _end_epoch(self, session: Session) -> None:
        self._top.draw_apart()
        if batches := self._open_batches and self._open_batches():
            self._is_closing = True
            batches.close()  # the script has left it, and still holds it
        self._is_closing = self._has_failed = False
        own_heartbeat().step = session.progress.step
        if session.window:
            session.report()

    def _save_after_break(self, session: Session) -> None:
        self._end_epoch(session)
        if not session.vote.hold(Ballot(staying=0)).staying:
            session.note_stop()
            session.hold_vote()
            self._finish(session)

    def _before_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._logged is not None:
            self._script_state.note_step(optimizer)

    def _batches(
        self, session: Session, resumed: Callable[[], object] | None
    ) -> Generator[Any, None, None]:
        own_heartbeat().beat(Phase.PREPARING)
        if resumed:
            ours = resumed(), self._open_batches and self._open_batches()
            catch_up_beside(ours, self._loader, session.progress.position.steps)
        variables = session.registry.variables
        variables.note_batches()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._end_batches, session)
            steps = cleanup.enter_context(session.steps())
            variables.restore_steps()
            self._script_state.restore_late_optimizers(is_mid_epoch=resumed is not None)
            began = time.monotonic()
            while (step := next(steps)).before.epoch == self._epoch:
                yield from self._take(session, step, began)
                is_last = step.closes_epoch or session.is_over or session.early_stopping.is_stopped
                if is_last or is_due(session.schedule.reporting_period, self.step, step.after):
                    session.report()
                if is_last:  # no save before the rest of the epoch's code has run
                    break
                self._between_steps(session, ends_epoch=False)
                own_heartbeat().beat(Phase.TRAINING)
                began = time.monotonic()
        own_heartbeat().beat(Phase.CALLBACKS)

    def _end_batches(self, session: Session) -> None:
        is_inside_epoch = session.progress.position.steps > 0 and not self._has_failed
        session.registry.variables.note_end_of_batches(is_inside_epoch=is_inside_epoch)

    def _take(self, session: Session, step: Step, began: float) -> Iterator[Any]:
        replica, progress = self._replica, session.progress
        self._batch_index = step.before.steps
        if session.tracer:
            session.tracer.note_batch(step.batch, step.before.epoch)
        progress.step, progress.position, self._logged = progress.step + 1, step.after, {}
        own_heartbeat().begun_step = progress.step
        try:
            with replica.weighted(step.rows, step.step_rows, ends_window=True):
                try:
                    yield batch_to_device(step.batch, self.device)
                except GeneratorExit:
                    self._has_failed = not (self._is_closing or frames.frame_that_breaks())
                    if self._has_failed:
                        raise  # the step is half done, and the other ranks may not follow
        finally:
            logged, self._logged = self._logged or {}, None
            session.window.add(logged, replica.batch_weight)
        session.count_step(began)

    def _between_steps(self, session: Session, ends_epoch: bool) -> None:
        progress = session.progress
        period = session.schedule.checkpoint_period
        progress.checkpoint_due |= is_due(period, progress.step, progress.position)
        if ends_epoch or session.vote.is_due_after_step():
            session.hold_vote(at_boundary=ends_epoch)
        if session.agreed.stop_requested:
            session.note_stop()
        session.save_if_due()
        session.save_on_timer()
        if session.agreed.signal:
            session.finish()

    def _feeds(self, loader: Any) -> tuple[Feeds, Any]:
        loader = loader.get_data_loader() if isinstance(loader, DataLoader) else loader
        recipe, rows = as_recipe(loader, self.distributed.size)
        seed = self._session.progress.seed if self._session else 0
        return Feeds(self._replica, seed, rows, takes_any_iterable=True), recipe

    def _open_session(self, method: str) -> Session:
        if self._session is None or not self._is_open:
            raise InvalidCall(f"{method} belongs inside `for epoch in loop.epochs(...)`.")
        return self._session
