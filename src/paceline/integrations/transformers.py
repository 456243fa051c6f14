"""The adapter for Transformers' `Trainer` and its subclasses."""

import contextlib
import os
import pickle
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from paceline.integrations import metrics
from paceline.integrations.fit import Fit, among, counted, obstacle, runs_plain, untested
from paceline.integrations.passes import SavedPass
from paceline.integrations.patching import Around, wrap, wrapped
from paceline.search.objective import Objective
from paceline.store.metrics import TRAINING, VALIDATION
from paceline.training.console import notice
from paceline.training.current_run import current_run
from paceline.training.stateful import State
from paceline.training.stopwatch import stopwatch

TESTED = ("5.15", "5.27")
_PROGRESS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_COUNTERS = ("_globalstep_last_logged", "_initial_global_step")
_NOT_THE_SCRIPTS = {"_eval_dataloaders", "model_wrapped", "optimizer", "lr_scheduler", "args"}
_NO_METRIC = re.compile(r"epoch|total_flos|.*(_runtime|_per_second|_preparation_time)")

_after_training: "weakref.WeakKeyDictionary[Any, Callable[[metrics.Numbers, str], None]]"
_after_training = weakref.WeakKeyDictionary()


def attach(module: Any) -> None:
    if current_run():
        wrap(module.Trainer, "train", _train)
        wrap(module.CallbackHandler, "on_log", _on_log)


def _train(
    train: Callable[..., Any],
    trainer: Any,
    resume_from_checkpoint: Any = None,
    *args: Any,
    **kw: Any,
) -> Any:
    if runs_plain(_obstacle(trainer, args[0] if args else kw.get("trial"))):
        return train(trainer, resume_from_checkpoint, *args, **kw)
    with contextlib.ExitStack() as cleanup:
        fit = _TrainerFit(trainer, cleanup)
        return train(trainer, fit.checkpoint_for(resume_from_checkpoint), *args, **kw)


def _obstacle(trainer: Any, trial: object) -> str | None:
    if reason := untested("Transformers", sys.modules["transformers"].__version__, *TESTED):
        return reason
    args, base = trainer.args, sys.modules["transformers.trainer"].Trainer
    loops = ("_inner_training_loop", "_run_epoch")
    kind = trainer.accelerator.distributed_type.value
    features = {
        kind: kind != "NO" and not kind.startswith("MULTI_"),
        "DataParallel, which --nproc gpu avoids": args.n_gpu > 1,
        "auto_find_batch_size": args.auto_find_batch_size,
        "hyperparameter_search": trial is not None,
        "an optimizer that steps within backward": re.search("layerwise|lomo", args.optim),
        "a loop of the subclass's own": any(
            getattr(type(trainer), name) is not getattr(base, name) for name in loops
        ),
    }
    if feature := next((name for name, is_used in features.items() if is_used), None):
        return f"the adapter for Transformers is not tested with {feature}"
    return obstacle(trainer.model, args.world_size)


def _on_log(
    on_log: Callable[..., Any],
    handler: Any,
    args: Any,
    state: Any,
    control: Any,
    logs: Any,
    **kw: Any,
) -> Any:
    """Record what any Trainer logs, also outside `train`. Timings would differ from run to run."""
    values = {k: v for k, v in metrics.numbers_in(logs).items() if not _NO_METRIC.fullmatch(k)}
    group = VALIDATION if VALIDATION in map(metrics.group_of, values) else TRAINING
    if not Fit.is_open and any(name.startswith("test_") for name in values):
        group = metrics.group_of_test(values)
    if group != TRAINING and not Fit.is_open and handler in _after_training:
        _after_training[handler](values, group)
    else:
        metrics.record(values, state.global_step, group)
    with metrics.muted():
        return on_log(handler, args, state, control, logs, **kw)


class _Shape(NamedTuple):
    rows: int
    """In one batch of all ranks."""
    accumulation: int
    steps: int | None
    """In an epoch, unless the data is a stream."""


class _Place(NamedTuple):
    epoch: int
    batches: int = 0
    skipped: int = 0
    """Of those, the ones that the Trainer has skipped to go on from the script's checkpoint."""


class _TrainerFit(Fit):
    def __init__(self, trainer: Any, cleanup: contextlib.ExitStack) -> None:
        self._trainer, args = trainer, trainer.args
        size = args.world_size
        local_size = min(int(os.environ.get("LOCAL_WORLD_SIZE") or size), size)
        distributed = among(args.process_index, size, args.local_process_index, local_size)
        metric = args.metric_for_best_model
        objective = Objective(
            metric and f"eval_{metric.removeprefix('eval_')}", not args.greater_is_better
        )
        super().__init__(trainer.model, distributed, args.device, objective, cleanup, args)
        self._place, self._is_rescheduled, self._is_before_epochs = _Place(0), False, True
        handler = trainer.callback_handler
        hooks: list[tuple[object, str, Around]] = [
            (trainer, "set_initial_training_values", self._note_length),
            (trainer, "_init_training_state", self._init_training_state),
            (handler, "on_train_begin", self._on_train_begin),
            (handler, "on_epoch_begin", self._on_epoch_begin),
            (trainer, "_run_epoch", self._run_epoch),
            (trainer, "get_batch_samples", self._get_batch_samples),
            (handler, "on_step_end", self._on_step_end),
            (trainer, "_evaluate", self._evaluate),
            (trainer, "_finalize_training", self._finalize_training),
        ]
        for hook in hooks:
            cleanup.enter_context(wrapped(*hook))

    def checkpoint_for(self, given: Any) -> Any:
        folder = self._trainer.args.output_dir
        if given is True:
            find = sys.modules["transformers.trainer_utils"].get_last_checkpoint
            newest = self.starting_checkpoint(find(folder) if Path(folder).is_dir() else None)
            return newest or (None if self.saved else given)  # for which the Trainer has an error
        return self.starting_checkpoint(os.fspath(given) if given else None)

    @property
    def global_step(self) -> int:
        return int(self._trainer.state.global_step)

    @property
    def total_steps(self) -> int:
        return int(self._trainer.state.max_steps)

    def limits(self) -> list[Any]:
        return [self._trainer.args.max_steps, self._trainer.args.num_train_epochs]

    def stop(self) -> None:
        self._trainer.control.should_training_stop = True

    def find_optimizers(self) -> None:
        trainer, replica = self._trainer, self.replica
        replica.models[:] = [trainer.model]  # which `model_init` makes anew
        replica.optimizers[:] = [getattr(trainer.optimizer, "optimizer", trainer.optimizer)]
        replica.schedulers[:] = [trainer.lr_scheduler]
        replica.scaler = trainer.accelerator.scaler

    def framework_state(self) -> State:
        progress = {name: getattr(self._trainer.state, name) for name in _PROGRESS}
        place = {"place": tuple(self._place), "shape": tuple(self._shape)}
        counters = {k: v for k, v in vars(self._trainer).items() if k in _COUNTERS}
        return {
            "progress": pickle.dumps(progress),
            "counters": counters,
            "global_step": self.global_step,
            **place,
        }

    def load_framework_state(self, state: State, *, is_early: bool) -> None:
        trainer, own = self._trainer, self._trainer.state
        vars(own).update(pickle.loads(state["progress"]), global_step=self._first_step)
        if own.best_model_checkpoint and not Path(own.best_model_checkpoint).is_dir():
            own.best_model_checkpoint = None  # as the Trainer's own resume has it
        self._steps_moved = self._first_step - state["global_step"]
        vars(trainer).update(state["counters"])

    def after_load(self) -> None:
        """Where the number of steps has changed, take the learning rate from the new schedule."""
        scheduler = self._trainer.lr_scheduler
        if self._is_rescheduled:
            self._trainer._globalstep_last_logged += self._steps_moved
            if isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
                scheduler.last_epoch = self.global_step - 1
                scheduler.step()

    def _note_length(self, measure: Callable[..., Any], args: Any, loader: Any) -> Any:
        self._is_stream = not sys.modules["transformers.trainer_utils"].has_length(loader)
        return measure(args, loader)

    def _init_training_state(
        self, init: Callable[..., Any], max_steps: int, per_epoch: int, epochs: int, *args: Any
    ) -> tuple[int, int]:
        """Return the epoch to start in, and the batches of it that the Trainer is to skip."""
        first: tuple[int, int] = init(max_steps, per_epoch, epochs, *args)
        trainer, settings = self._trainer, self._trainer.args
        self._shape = _Shape(
            trainer._train_batch_size * settings.world_size,
            settings.gradient_accumulation_steps,
            None if self._is_stream else per_epoch,
        )
        if not self.saved:
            return first
        state = self.saved["state"]
        before, place = _Shape(*state["shape"]), _Place(*state["place"])
        self._place, self._first_step = place, state["global_step"]
        if self.skips_training:
            return epochs, 0
        self._is_rescheduled = before != self._shape or self.saved["limits"] != self.limits()
        repeat: SavedPass | None = self.saved_pass()
        if before != self._shape:
            repeat = self._move(self.saved_pass(), before)
        elif before.steps and place.batches >= before.steps * before.accumulation:
            self._place, repeat = _Place(place.epoch + 1), None  # it had ended, and is made longer
        if self._first_step >= max_steps:
            return epochs, 0
        if repeat and settings.ignore_data_skip and self._place.batches:
            notice("ignore_data_skip starts the epoch again, so this resume is not exact.")
            self._place, repeat = _Place(self._place.epoch), repeat.moved_to(0)
        self.passes.repeat = repeat
        return self._place.epoch, 0

    def _move(self, saved: SavedPass, before: _Shape) -> SavedPass:
        """Find the place for steps of another size. Training by epochs keeps its share of them."""
        now, place = self._shape, self._place
        self.note_other_length(before.steps, now.steps)
        if not (before.steps and now.steps):
            self._place = _Place(
                place.epoch, place.batches // before.accumulation * now.accumulation
            )
            return saved.moved_to(place.batches * before.rows // now.rows)
        if self._trainer.args.max_steps <= 0:
            self._first_step = self._first_step * now.steps // before.steps
        epoch, steps = divmod(self._first_step, now.steps)
        self._place = _Place(epoch, steps * now.accumulation)
        return saved.moved_to(self._place.batches)

    def _on_train_begin(self, on_train_begin: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        trainer = self._trainer
        trainer.control = on_train_begin(*args, **kw)
        callbacks = [
            each
            for each in trainer.callback_handler.callbacks
            if not type(each).__module__.startswith("transformers.")
            or type(each).__name__ == "EarlyStoppingCallback"
        ]
        tokenizer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        self.begin(
            trainer.model_wrapped, callbacks, _NOT_THE_SCRIPTS, trainer=trainer, tokenizer=tokenizer
        )
        return trainer.control

    def _on_epoch_begin(self, on_epoch_begin: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        self._is_before_epochs = False
        self.note_top_of_epoch()
        return on_epoch_begin(*args, **kw)

    def _run_epoch(self, run_epoch: Callable[..., None], **given: Any) -> None:
        trainer, batches = self._trainer, "steps_trained_in_current_epoch"
        owner, name = trainer, "get_resumed_dataloader"
        if not hasattr(owner, name):
            owner, name = sys.modules["transformers.trainer"], "skip_first_batches"
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(wrapped(owner, name, self._resumed_loader))
            if self.passes.repeat:
                # The loop counts the batches as done, and it is left to the repeat to skip them.
                given |= {"resume_from_checkpoint": "paceline", batches: self._place.batches}
                hooks.enter_context(wrapped(trainer, "_load_rng_state", lambda *_: None))
            else:
                skipped = given[batches] if given["epoch"] == given["epochs_trained"] else 0
                self._place = _Place(given["epoch"], skipped, skipped)
            if not self._place.batches:
                self._follow(given["train_dataloader"])
            run_epoch(**given)

    def _resumed_loader(self, skip: Callable[..., Any], loader: Any, _: int) -> Any:
        return self._follow(skip(loader, self._place.skipped) if self._place.skipped else loader)

    def _follow(self, loader: Any) -> Any:
        inner = getattr(loader, "base_dataloader", loader)
        is_direct = inner is loader or type(loader).__name__ == "DataLoaderShard"
        self.passes.begin([inner], is_direct=is_direct and not hasattr(inner, "load_state_dict"))
        return loader

    def _get_batch_samples(
        self, get: Callable[..., Any], batches: Iterator[Any], *args: Any, **kwargs: Any
    ) -> Any:
        def take() -> tuple[Any, int]:
            samples = get(map(counted, stopwatch.data.for_each(batches)), *args, **kwargs)
            return samples, len(samples[0])

        samples = self.fetch(take, lambda: next(batches), self._place.epoch)
        done = self._place.batches + self._shape.accumulation * bool(samples[0])
        self._place = self._place._replace(batches=done)
        return samples

    def _on_step_end(self, on_step_end: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.count_step()
        return on_step_end(*args, **kwargs)

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.has_resumed and self._is_before_epochs:  # the first start has done eval_on_start
            return {}
        with self.validating(int(self._trainer.state.epoch or 0)):
            return evaluate(*args, **kwargs)

    def _finalize_training(self, finalize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer, state = self._trainer, self._trainer.state
        _after_training[trainer.callback_handler] = self.finish()
        agreed = self.replica.distributed.broadcast  # only the chief's node may have the folder
        if self.has_resumed and (run := current_run()) and run.plan.parent:
            state.best_model_checkpoint = None  # the parent or another fork may have written it
        is_lost = state.best_global_step and not state.best_model_checkpoint
        if trainer.args.load_best_model_at_end and self.has_resumed and agreed(is_lost):
            self.load_best_weights()
        return finalize(*args, **kwargs)
