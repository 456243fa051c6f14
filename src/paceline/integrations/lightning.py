"""The adapter for Lightning's `Trainer`, in the packages `lightning` and `pytorch_lightning`."""

import contextlib
import copy
import dataclasses
import importlib
import signal
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from paceline.common.process import as_status
from paceline.common.python_code import is_overridden
from paceline.integrations import lightning_files, metrics
from paceline.integrations.fit import Fit, among, counted, obstacle, runs_plain, untested
from paceline.integrations.patching import Around, wrap, wrapped
from paceline.search.objective import Objective
from paceline.store.metrics import TRAINING, VALIDATION
from paceline.training.current_run import current_run
from paceline.training.stateful import State
from paceline.training.stopwatch import stopwatch

TESTED = ("2.4", "2.6")
_TUNERS = ("BatchSizeFinder", "LearningRateFinder")
_SAVED_BY_THE_SESSION = ("optimizer_states", "lr_schedulers", "loops", "hyper_parameters")
_OF_THE_LOGGER = (
    *("_callback_metrics", "_logged_metrics", "_progress_bar_metrics"),
    *("_first_loop_iter", "_current_fx"),
)
_OF_A_RESULT = ("value", "cumulated_batch_size", "has_reset", "_update_count", "_forward_cache")

_after_training: "weakref.WeakKeyDictionary[Any, Callable[[metrics.Numbers, str], None]]"
_after_training = weakref.WeakKeyDictionary()


def attach(package: Any) -> None:
    if not current_run():
        return

    def run(run_it: Callable[..., Any], trainer: Any, model: Any, *args: Any, **kw: Any) -> Any:
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(
                wrapped(trainer._logger_connector, "log_metrics", _logging(trainer))
            )
            for logger in trainer.loggers:
                around = _logging_directly(trainer, is_first=logger is trainer.loggers[0])
                cleanup.enter_context(wrapped(logger, "log_metrics", around))
            for each in trainer.callbacks:
                if "SaveConfigCallback" in _kinds_of(each):
                    around = lightning_files.let_config_be_replaced
                    cleanup.enter_context(wrapped(each, "setup", around))
            if trainer.state.fn == "fit" and not _is_tuning(trainer):
                # By then the ranks have met, and the model has its layers and its callbacks.
                restore = _starting(package, trainer, cleanup)
                connector = trainer._checkpoint_connector
                cleanup.enter_context(wrapped(connector, "_restore_modules_and_callbacks", restore))
            return run_it(trainer, model, *args, **kw)

    wrap(package.Trainer, "_run", run)
    lightning_files.attach(package)


def _kinds_of(callback: object) -> list[str]:
    return [kind.__name__ for kind in type(callback).__mro__]


def _is_tuning(trainer: Any) -> bool:
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)


def _starting(package: Any, trainer: Any, cleanup: contextlib.ExitStack) -> Around:
    def restore(restore_it: Callable[..., None], path: Any = None, *args: Any) -> None:
        if not runs_plain(_obstacle(package, trainer)):
            path = _LightningFit(package, trainer, cleanup).starting_checkpoint(path and str(path))
        restore_it(path, *args)

    return restore


def _obstacle(package: Any, trainer: Any) -> str | None:
    if reason := untested("Lightning", package.__version__, *TESTED):
        return reason
    strategy, strategies = trainer.strategy, package.strategies
    start = getattr(strategy, "_start_method", "popen")
    kinds = {kind for each in trainer.callbacks for kind in _kinds_of(each)}
    arguments = trainer.lightning_module.training_step.__code__.co_varnames[:2]
    features = {
        type(strategy).__name__: type(strategy)
        not in (strategies.SingleDeviceStrategy, strategies.DDPStrategy),
        f"ranks that start by {start}": start != "popen",
        "dataloader_iter": "dataloader_iter" in arguments,
        **{name: name in kinds for name in (*_TUNERS, "ModelPruning", "StochasticWeightAveraging")},
    }
    if feature := next((name for name, is_used in features.items() if is_used), None):
        return f"the adapter for Lightning is not tested with {feature}"
    return obstacle(trainer.lightning_module, trainer.world_size)


def _logging(trainer: Any) -> Around:
    """Record what the trainer hands its loggers, also if it has none."""

    def log_metrics(log: Callable[..., None], logged: Any, step: int | None = None) -> None:
        # A step is given with the values of one validation batch.
        if step is None and not trainer.sanity_checking and not _is_tuning(trainer):
            values = metrics.numbers_in({k: v for k, v in logged.items() if k != "step"})
            is_validation = not trainer.training or metrics.objective().metric in values
            group = VALIDATION if is_validation else TRAINING
            group = metrics.group_of_test(values) if trainer.testing else group
            if values and trainer.state.fn != "fit" and trainer in _after_training:
                _after_training[trainer](values, group)
            else:
                metrics.record(values, trainer.global_step, group)
        with metrics.muted():
            log(logged, step)

    return log_metrics


def _logging_directly(trainer: Any, *, is_first: bool) -> Around:
    """Record once what a callback such as LearningRateMonitor hands each logger itself."""
    last: list[object] = []

    def log_metrics(log: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if is_first and trainer.training and not _is_tuning(trainer):
            values = metrics.numbers_in(args[0] if args else kwargs.get("metrics", {}))
            batches = trainer.fit_loop.epoch_loop.batch_progress.current
            step = trainer.global_step + (batches.ready > batches.processed)  # the one under way
            if last != [step, values]:  # as from each batch of an accumulation
                last[:] = step, values
                for name, value in values.items():
                    metrics.record({name: value}, step, metrics.group_of(name), is_own_step=True)
        with metrics.muted() if trainer.training else contextlib.nullcontext():
            log(*args, **kwargs)

    return log_metrics


class _LightningFit(Fit):
    def __init__(self, package: Any, trainer: Any, cleanup: contextlib.ExitStack) -> None:
        self._package, self._trainer, self._loop = package, trainer, trainer.fit_loop
        size, best = trainer.world_size, trainer.checkpoint_callback
        distributed = among(trainer.global_rank, size, trainer.local_rank, trainer.num_devices)
        objective = Objective(getattr(best, "monitor", None), getattr(best, "mode", "") != "max")
        module, device = trainer.lightning_module, trainer.strategy.root_device
        cleanup.push(self._exit_as_asked)
        settings = getattr(trainer.datamodule, "hparams", None)
        super().__init__(module, distributed, device, objective, cleanup, settings)
        self._own_callbacks = [
            each
            for each in trainer.callbacks
            if not type(each).__module__.startswith(package.__name__)
        ]
        # Such a hook is promised a checkpoint, and may write files of its own.
        self.edits_checkpoints = is_overridden(
            module.on_save_checkpoint, package.LightningModule
        ) or any(
            is_overridden(each.on_save_checkpoint, package.Callback) for each in self._own_callbacks
        )
        lightning_files.settle_versions(trainer, self.session.fit, self._checkpointers)
        self._is_moved, self._top = False, State()
        loop, epoch_loop = self._loop, self._loop.epoch_loop
        fetchers = self._import("loops.fetchers")._PrefetchDataFetcher
        hooks: list[tuple[object, str, Around]] = [
            (trainer._signal_connector, "register_signal_handlers", lambda _: None),
            (loop, "on_run_start", self._on_run_start),
            (loop, "on_advance_start", self._on_advance_start),
            (fetchers, "__iter__", self._iter),
            (fetchers, "__next__", self._next),
            (trainer._logger_connector, "on_batch_end", self._on_batch_end),
            (epoch_loop.val_loop, "run", self._validate),
            (loop, "on_run_end", self._on_run_end),
            *((each, "file_exists", self._file_exists(each)) for each in self._checkpointers),
        ]
        for hook in hooks:
            cleanup.enter_context(wrapped(*hook))

    @property
    def global_step(self) -> int:
        return int(self._trainer.global_step)

    @property
    def total_steps(self) -> int | None:
        """Lightning's own estimate would load the data again."""
        trainer, total = self._trainer, self._trainer.max_steps
        batches = trainer.num_training_batches
        if (
            trainer.max_epochs > 0
            and batches != float("inf")
            and trainer.lightning_module.automatic_optimization
        ):
            accumulation = trainer.accumulate_grad_batches
            done = self._loop.epoch_loop.batch_progress.current.ready // accumulation
            left = (trainer.max_epochs - trainer.current_epoch) * -(
                -batches // accumulation
            ) - done * bool(self.passes.place)
            total = min(self.global_step + left, total if total > 0 else float("inf"))
        return int(total) if total > 0 else None

    def limits(self) -> list[Any]:
        return [self._trainer.max_steps, self._trainer.max_epochs]

    def stop(self) -> None:
        self._trainer.should_stop = True

    def find_optimizers(self) -> None:
        self.replica.optimizers[:] = self._trainer.optimizers
        self.replica.schedulers[:] = [each.scheduler for each in self._trainer.lr_scheduler_configs]

    def framework_state(self) -> State:
        """Return Lightning's own checkpoint, less what the session saves, and what it lacks."""
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        with wrapped(trainer.strategy, "optimizer_state", lambda _, each: {}):
            checkpoint = connector.dump_checkpoint(weights_only=False)
        for key in _SAVED_BY_THE_SESSION:
            checkpoint.pop(key, None)
        live = trainer.lightning_module.state_dict()
        weights = checkpoint.get("state_dict", {})
        checkpoint["state_dict"] = {
            k: v for k, v in weights.items() if not _is_same(v, live.get(k))
        }
        logger = trainer._logger_connector
        return {
            "checkpoint": checkpoint,
            "loop": self._progress(),
            "loop_at_top": self._top,
            "shape": [self._batches, trainer.accumulate_grad_batches],
            "reloaded_at": self._loop._last_train_dl_reload_epoch,
            "should_stop": trainer.should_stop and not self.is_finished,
            "logger": {name: getattr(logger, name) for name in _OF_THE_LOGGER},
            "results": {k: _state_of_result(v) for k, v in self._loop.epoch_loop._results.items()},
            "csv": lightning_files.csv_tables(trainer),
            "checkpointers": [
                [each._last_global_step_saved, each._last_checkpoint_saved]
                for each in self._checkpointers
            ],
        }

    def load_framework_state(self, state: State, *, is_early: bool) -> None:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        module, checkpoint = trainer.lightning_module, state["checkpoint"]
        found = self.session.read()
        assert found is not None
        weights = {**module.state_dict(), **found.shared["models_state_dict"][0]}
        connector._loaded_checkpoint = checkpoint | {
            "state_dict": weights | checkpoint["state_dict"],
            "optimizer_states": found.shared["optimizers_state_dict"],
            "lr_schedulers": found.shared["lr_schedulers_state_dict"],
            "hyper_parameters": dict(module.hparams),
        }
        for each, (step, path) in zip(self._checkpointers, state["checkpointers"], strict=False):
            is_inherited = self.session.start.is_inherited
            each._last_global_step_saved = step
            each._last_checkpoint_saved = "" if is_inherited else path
            if saved := checkpoint["callbacks"].get(each.state_key):
                saved = lightning_files.disowned(saved) if is_inherited else saved
                checkpoint["callbacks"][each.state_key] = lightning_files.carry_over(
                    each, saved, moves_files=trainer.is_global_zero
                )
        lightning_files.load_csv_tables(trainer, state.get("csv", []))
        if is_early:
            module.on_load_checkpoint(connector._loaded_checkpoint)
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
        connector._loaded_checkpoint = {}
        vars(trainer._logger_connector).update(state["logger"])
        if is_early and self.passes.repeat:
            self._set_progress(state["loop_at_top"])
            trainer._logger_connector._first_loop_iter = None
            return
        self._set_progress(state["loop"])
        self._top, trainer.should_stop = state["loop_at_top"], state["should_stop"]
        self._loop._last_train_dl_reload_epoch = state["reloaded_at"]
        if self._is_moved:
            current = self._loop.epoch_loop.batch_progress.current
            vars(current).update(dict.fromkeys(vars(current), self.passes.place))
        if not self.is_resized:  # or whether a sum is over the ranks may have changed
            self._load_results(state["results"])

    def _on_run_start(self, on_run_start: Callable[[], None]) -> None:
        on_run_start()
        trainer, skips = self._trainer, self.skips_training
        if self.saved and not self.saved["is_finished"]:
            self.passes.repeat = self.saved_pass()
        bases = (self._package.LightningModule(), self._package.LightningDataModule())
        ignored = {name for each in bases for name in vars(each)} - vars(torch.nn.Module()).keys()
        self.begin(
            trainer.strategy.model,
            self._own_callbacks,
            ignored,
            datamodule=trainer.datamodule,
            known=[trainer],
        )
        trainer.should_stop |= skips

    def _on_advance_start(self, on_advance_start: Callable[[], None]) -> None:
        self.note_top_of_epoch()
        self._top = self._progress()
        on_advance_start()

    def _iter(self, start: Callable[..., Any], fetcher: Any) -> Any:
        if fetcher is not self._loop._data_fetcher:
            return start(fetcher)
        loader = fetcher.combined_loader
        lengths = list(map(self._import("utilities.data").sized_len, loader.flattened))
        batches = self._batches = None if None in lengths else max(lengths)
        if (repeat := self.passes.repeat) and self.saved and not self._is_moved:
            before, accumulation = self.saved["state"]["shape"]
            if self.is_resized or batches != before:
                self._is_moved = True
                self.note_other_length(before, batches)
                size = self.replica.distributed.size
                share = (
                    batches / before
                    if batches and before
                    else self.session.start.machine["ranks"] / size
                )
                place = min(int(repeat.place * share), self._trainer.num_training_batches - 1)
                self.passes.repeat = repeat.moved_to(place - place % accumulation)
        self.passes.begin(loader.flattened, is_direct=True)
        self._is_repeating = repeat is not None
        start(fetcher)
        self.passes.ahead = len(fetcher.batches)
        return fetcher

    def _next(self, take: Callable[..., Any], fetcher: Any) -> Any:
        if fetcher is not self._loop._data_fetcher:
            return take(fetcher)
        is_resumed, progress = self.passes.repeat is not None, self._loop.epoch_loop.batch_progress
        if is_resumed and not self._is_repeating:  # Lightning starts the first epoch early
            iter(fetcher)
        trainer = self._trainer

        def is_between_steps() -> bool:
            return bool(progress.current.ready % trainer.accumulate_grad_batches == 0)

        def take_one() -> tuple[Any, int]:
            with stopwatch.data:
                return counted(take(fetcher)[0]), 1

        batch = self.fetch(
            take_one,
            lambda: take(fetcher),
            trainer.current_epoch,
            is_between_steps,
        )
        if is_resumed and fetcher.length is not None:
            fetcher.fetched = progress.current.ready + 1
            fetcher.done = fetcher.fetched >= fetcher.length
        return batch, progress.current.ready, 0

    def _on_batch_end(self, on_batch_end: Callable[[], None]) -> None:
        on_batch_end()
        if self._trainer.training and not self._loop._should_accumulate():
            self.count_step()

    def _validate(self, run: Callable[[], Any]) -> Any:
        if self._trainer.sanity_checking:
            return run()
        is_last = self._loop.epoch_loop._num_ready_batches_reached()
        with self.validating(self._trainer.current_epoch + is_last):
            return run()

    def _on_run_end(self, on_run_end: Callable[[], None]) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        _after_training[trainer] = self.finish()
        on_run_end()
        best = getattr(trainer.checkpoint_callback, "best_model_path", "")
        is_lost = best and "://" not in best and not Path(best).exists()
        if self.has_resumed and trainer.strategy.broadcast(is_lost):
            last = {k: v.to("cpu", copy=True) for k, v in module.state_dict().items()}
            self.load_best_weights()
            trainer.save_checkpoint(best, weights_only=True)
            module.load_state_dict(last)

    def _exit_as_asked(self, kind: Any, *_: object) -> None:
        """Lightning would answer the Ctrl-C that the save has put off with status 1."""
        if kind is KeyboardInterrupt and self.session.agreed.signal:
            raise SystemExit(as_status(-signal.SIGINT))

    def _file_exists(self, checkpointer: Any) -> Around:
        """Let a step that is trained again replace its file, instead of adding a `-v1`."""

        def file_exists(exists: Callable[..., bool], path: str, trainer: Any) -> bool:
            # With every file kept, its state does not list those of the steps that count.
            since = self.last_saved_at if checkpointer.save_top_k == -1 else self.first_started_at
            is_left_over = False
            with contextlib.suppress(OSError):
                is_left_over = since < Path(path).stat().st_mtime < self.started_at
            is_left_over &= path not in checkpointer.best_k_models
            return exists(path, trainer) and not trainer.strategy.broadcast(is_left_over)

        return file_exists

    @property
    def _checkpointers(self) -> list[Any]:
        kind = self._package.callbacks.ModelCheckpoint
        return [each for each in self._trainer.callbacks if isinstance(each, kind)]

    def _progress(self) -> State:
        state = self._import("loops.loop")._Loop.state_dict(self._loop.epoch_loop)
        return {"epochs": self._loop.epoch_progress.state_dict(), "epoch_loop": state}

    def _set_progress(self, state: State) -> None:
        """Set the counters. `load_state_dict` would also start Lightning's own resume."""
        self._loop.epoch_progress.load_state_dict(state["epochs"])
        loops = [("", self._loop.epoch_loop)]
        for prefix, loop in loops:
            loop._load_from_state_dict(state["epoch_loop"], prefix)
            kind = self._import("loops.loop")._Loop
            loops += [(f"{prefix}{k}.", v) for k, v in vars(loop).items() if isinstance(v, kind)]

    def _load_results(self, states: State) -> None:
        """Restore the sums behind `self.log(..., on_epoch=True)`."""
        trainer, results = self._trainer, self._loop.epoch_loop._results
        kinds = self._import("trainer.connectors.logger_connector.result")
        for key, state in states.items():
            meta = kinds._Metadata(**state["meta"])
            meta.sync = kinds._Sync(trainer.strategy.reduce, **state["sync"])
            result = results[key] = kinds._ResultMetric(meta, state["is_tensor"])
            vars(result).update(copy.deepcopy(state["values"]))
            if state["is_tensor"]:
                result.to(self.replica.device)
            else:
                result.value = trainer.lightning_module.get_submodule(meta.metric_attribute)

    def _import(self, name: str) -> Any:
        return importlib.import_module(f"{self._package.__name__}.{name}")


def _state_of_result(result: Any) -> State:
    meta = {each.name: getattr(result.meta, each.name) for each in dataclasses.fields(result.meta)}
    sync = meta.pop("_sync")
    names = _OF_A_RESULT[0 if result.is_tensor else 1 :]
    return {
        "meta": meta | {"reduce_fx": meta["reduce_fx"].__name__},
        "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
        "is_tensor": result.is_tensor,
        "values": {name: vars(result)[name] for name in names if name in vars(result)},
    }


def _is_same(value: Any, live: Any) -> bool:
    if isinstance(value, torch.Tensor) and isinstance(live, torch.Tensor):
        return value.layout is not torch.strided or value.data_ptr() == live.data_ptr()
    return live is not None
