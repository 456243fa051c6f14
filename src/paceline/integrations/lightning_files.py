"""Let Lightning's own files go on after a restart: logs, best checkpoints and the config."""

import collections
import contextlib
import dataclasses
import os
import shutil
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.common.seeds import derive
from paceline.integrations.patching import wrap
from paceline.store.folder import Format, JsonFile
from paceline.training.call_site import CallSite
from paceline.training.console import is_chief
from paceline.training.current_run import current_run
from paceline.training.stateful import State

_FORMAT = Format("paceline.lightning")
_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")


@dataclass(frozen=True)
class _Choice:
    """How a logger without a version of the script's has come by one."""

    record: JsonFile[dict[str, Any]]
    next_version: Callable[[], int]
    is_earlier: bool
    table: bytes | None = None
    """The metrics.csv that an earlier version had, which a CSVLogger deletes as it opens."""


_choices: "weakref.WeakKeyDictionary[Any, _Choice]" = weakref.WeakKeyDictionary()
_calls: collections.Counter[tuple[object, ...]] = collections.Counter()


def attach(package: Any) -> None:
    for kind in (package.loggers.CSVLogger, package.loggers.TensorBoardLogger):
        wrap(kind, "_get_next_version", _earlier_version)


def _record(kind: str, *key: object) -> JsonFile[dict[str, Any]]:
    run = current_run()
    assert run is not None
    return JsonFile(run.files.integrations, f"{kind}-{derive(0, *key):016x}.json", _FORMAT, dict)


def _name(logger: Any) -> tuple[str, str]:
    return type(logger).__name__, str(logger.root_dir)


def _earlier_version(next_version: Callable[[Any], int], logger: Any) -> int:
    """Guess by the place in the script. A version is asked for before its training is known."""
    if not is_chief():
        return next_version(logger)
    site = CallSite()
    place = (*_name(logger), *dataclasses.astuple(site.call()), *site.counters())
    _calls[place] += 1
    record, own = _record("logger", _calls[place], *place), weakref.proxy(logger)
    before = record.read()
    table = None
    if before:
        warnings.filterwarnings("ignore", "(Experiment logs|Checkpoint) directory .* is not empty")
        with contextlib.suppress(OSError):
            table = Path(logger.root_dir, f"version_{before['number']}/metrics.csv").read_bytes()
    _choices[logger] = _Choice(record, lambda: next_version(own), bool(before), table)
    return int(before["number"]) if before else next_version(logger)


def settle_versions(trainer: Any, fit: int, checkpointers: list[Any]) -> None:
    """A collective: give each logger the version that this training has had, or a new one."""
    moves = []
    for index, logger in enumerate(trainer.loggers):
        if (choice := _choices.pop(logger, None)) is None:
            continue
        record = _record("version", fit, index, *_name(logger))
        if before := record.read():
            version = before["number"]
        else:
            version = choice.next_version() if choice.is_earlier else logger.version
            record.write({"number": version})
        choice.record.write({"number": version})
        if version != logger.version:
            moves.append((logger.log_dir, _move(logger, version, choice.table)))
    for old, new in trainer.strategy.broadcast(moves):
        for each in checkpointers:
            if Path(each.dirpath).resolve().is_relative_to(Path(old).resolve()):
                each.dirpath = str(
                    new / Path(each.dirpath).resolve().relative_to(Path(old).resolve())
                )


def _move(logger: Any, version: int, table: bytes | None) -> Path:
    logger.finalize("success")
    if table:
        Path(logger.log_dir, "metrics.csv").write_bytes(table)
    logger._version, logger._experiment = version, None
    logger.experiment  # noqa: B018  # which makes the folder
    return Path(logger.log_dir).resolve()


def _csv_writers(trainer: Any) -> list[Any]:
    writers = (getattr(logger, "_experiment", None) for logger in trainer.loggers)
    return [each for each in writers if hasattr(type(each), "NAME_METRICS_FILE")]


def csv_tables(trainer: Any) -> list[State]:
    """Return each CSVLogger's rows, written or not. It deletes its file whenever it opens."""
    tables = []
    for writer in _csv_writers(trainer):
        path = writer.metrics_file_path
        written = writer._fs.cat_file(path) if writer._fs.isfile(path) else b""
        tables.append({"written": written, "keys": writer.metrics_keys, "rows": writer.metrics})
    return tables


def load_csv_tables(trainer: Any, tables: list[State]) -> None:
    for writer, table in zip(_csv_writers(trainer), tables, strict=False):
        writer.metrics_keys, writer.metrics = list(table["keys"]), list(table["rows"])
        if table["written"]:
            writer._fs.pipe_file(writer.metrics_file_path, table["written"])
        elif writer._fs.isfile(writer.metrics_file_path):
            writer._fs.rm_file(writer.metrics_file_path)


def carry_over(checkpointer: Any, state: State, *, moves_files: bool) -> State:
    """Return a ModelCheckpoint's state for its present folder, which may have a new timestamp.

    Lightning would forget the best score, and take the next model for the best.
    """
    old, new = str(state.get("dirpath")), str(checkpointer.dirpath)
    if not state or old == new:
        return state
    if "://" in old + new:
        checkpointer.dirpath = state["dirpath"]
        return state

    def moved(path: str) -> str:
        if not Path(path).is_relative_to(old):
            return path
        target = Path(new) / Path(path).relative_to(old)
        if moves_files and Path(path).exists() and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, draft := target.with_name(f".{target.name}"))
            shutil.copystat(path, draft)
            draft.rename(target)
        return str(target)

    paths = {key: moved(state[key]) for key in _PATHS if state.get(key)}
    best = {moved(path): score for path, score in state["best_k_models"].items()}
    return {**state, **paths, "best_k_models": best, "dirpath": checkpointer.dirpath}


def disowned(state: State) -> State:
    """Return a ModelCheckpoint's state for a fork, which may not delete or trust a parent's files.

    They get names of the fork's own. If the best stays the best, it is written there at the end.
    """
    run = current_run()
    assert run is not None

    def renamed(path: str) -> str:
        stem, suffix = os.path.splitext(path)  # noqa: PTH122 - it may be a URL
        return path and f"{stem}-{run.files.name}{suffix}"

    paths = {key: renamed(state.get(key, "")) for key in _PATHS} | {"last_model_path": ""}
    best = {renamed(path): score for path, score in state["best_k_models"].items()}
    return {**state, **paths, "best_k_models": best}


def let_config_be_replaced(setup: Callable[..., None], trainer: Any, *args: Any, **kw: Any) -> None:
    """Go around `SaveConfigCallback.setup`, which would refuse an earlier attempt's own file."""
    callback, run = setup.__self__, current_run()  # type: ignore[attr-defined]
    assert run is not None
    was_allowed = callback.overwrite
    if callback.save_to_log_dir and not (callback.already_saved or was_allowed):
        path, is_own = os.path.join(trainer.log_dir, callback.config_filename), False  # noqa: PTH118
        if trainer.is_global_zero:
            record, now = _record("config", path), {"attempt": len(run.files.attempts.history())}
            before = record.read()
            is_own = before is not None and before["attempt"] != now["attempt"]
            if is_own or not Path(path).exists():
                record.write(now)
        callback.overwrite = trainer.strategy.broadcast(is_own)
    try:
        setup(trainer, *args, **kw)
    finally:
        callback.overwrite = was_allowed
