"""Decide where a `fit` starts: afresh, from the run's newest checkpoint, or from a given one."""

import dataclasses
import platform
from dataclasses import dataclass, field
from typing import Any

import torch

from paceline.core.cluster_info import get_cluster_info
from paceline.core.current_run import CurrentRun, current_run, find_checkpoint
from paceline.core.distributed import DistributedContext
from paceline.core.notices import notice
from paceline.core.recorder import RecordMark
from paceline.errors import CheckpointNotFound, PacelineError
from paceline.pytorch.checkpoint.files import RANKS_FILE, read_counters, state_file
from paceline.pytorch.progress import Progress
from paceline.records import from_json
from paceline.store.checkpoints import MANIFEST, Manifest, find_damage, manifest_of
from paceline.store.folder import Folder
from paceline.store.runs import Store


@dataclass(frozen=True)
class StartingPoint:
    progress: Progress
    location: str | None = None
    checkpoint_id: str | None = None
    origin: str | None = None
    """What `fit` was told to start from."""
    is_foreign: bool = False
    """Determined's, or a warm start: no position in the data or state of the ranks is taken."""
    is_own: bool = False
    """It is where this `fit` puts its checkpoints, so its step needs no second one."""
    train_seconds: float | None = None
    machine: dict[str, Any] = field(default_factory=dict)


def machine(distributed: DistributedContext) -> dict[str, Any]:
    """What must stay the same for a resume to give the same bits."""
    return {
        "ranks": distributed.size,
        "ranks per node": distributed.local_size,
        "threads per rank": torch.get_num_threads(),
        "torch build": str(torch.__version__),
        "CPU type": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
    }


def find_start(distributed: DistributedContext, fit: int, told: str | None) -> StartingPoint:
    """A collective: the chief decides."""
    decision: StartingPoint | PacelineError | None = None
    if distributed.rank == 0:
        try:
            decision = _decide(current_run(), fit, told)
            _announce(decision, machine(distributed))
        except PacelineError as error:
            decision = error
    decision = distributed.broadcast(decision)
    if not isinstance(decision, StartingPoint):
        raise decision or AssertionError
    return decision


def locate(id_or_path: str) -> Folder:
    """A checkpoint that is there, and whole as far as can be told."""
    folder = find_checkpoint(id_or_path) or Folder.at(id_or_path)
    if not folder.names() or folder.names() == [folder.name]:
        raise CheckpointNotFound(
            f"'{id_or_path}' is neither the id of a checkpoint in {Store().folder} nor a "
            "checkpoint's folder. `paceline checkpoints RUN` lists those of a run."
        )
    state_file(folder)
    is_ours = any(folder.size(name) is not None for name in (RANKS_FILE, MANIFEST))
    if is_ours and (damage := find_damage(folder)):
        raise CheckpointNotFound(f"the checkpoint {folder} is not whole: {damage}. Use another.")
    return folder


def _decide(run: CurrentRun | None, fit: int, told: str | None) -> StartingPoint:
    info = get_cluster_info()
    if info and told == info.latest_checkpoint:
        told = None  # the same wish, and the newest may turn out to be damaged
    if run:
        newest, notices = run.files.checkpoints.newest_whole(fit)
        for text in notices:
            notice(text)
        if notices and not newest:
            notice("no whole checkpoint is left, so training starts again from its beginning.")
        if newest and told in (None, newest.origin):
            return _from_ours(run.files.checkpoints.folder / newest.id, newest, newest.origin, run)
    if run and run.plan.warm_start and told in (None, run.plan.warm_start):
        source = run.files.search_run().warm_start / run.plan.warm_start
        notice(f"starting from the state of checkpoint {source.name}. Steps count from 0.")
        return StartingPoint(
            Progress(seed=torch.initial_seed()), str(source), source.name, told, is_foreign=True
        )
    if told is None:
        return StartingPoint(Progress(seed=torch.initial_seed()))
    folder = locate(told)
    if manifest := manifest_of(folder).read():
        return _from_ours(folder, manifest, told, run)
    return _from_determined(folder, told, info.trial.trial_id if info else 0)


def _from_ours(
    folder: Folder, manifest: Manifest, origin: str | None, run: CurrentRun | None
) -> StartingPoint:
    if "seed" not in manifest.state:
        raise CheckpointNotFound(
            f"{folder} holds a script's own files, by the Core API. Use another."
        )
    progress = from_json(Progress, manifest.state)
    in_this_run = bool(run and folder.path.startswith(f"{run.files.checkpoints.folder.path}/"))
    if not in_this_run:
        progress = dataclasses.replace(progress, record=RecordMark(), stopped_in_launch=None)
    return StartingPoint(
        progress,
        str(folder),
        manifest.id,
        origin,
        is_own=in_this_run or run is None,
        train_seconds=manifest.train_seconds if in_this_run else None,
        machine=manifest.machine,
    )


def _from_determined(folder: Folder, told: str, trial_id: int) -> StartingPoint:
    counters, progress = read_counters(folder), Progress(seed=torch.initial_seed())
    if counters.get("trial_id") == trial_id:
        progress.step = counters["batches_trained"]
        progress.validated_at = counters.get("last_val") or None
    else:
        notice(f"{folder} is of another trial: its state is loaded, and steps count from 0.")
    return StartingPoint(progress, str(folder), folder.name, told, is_foreign=True)


def _announce(start: StartingPoint, now: dict[str, Any]) -> None:
    if start.location is None or (start.is_foreign and not start.progress.step):
        return
    notice(f"resuming at step {start.progress.step} from checkpoint {start.checkpoint_id}")
    changes = [f"{k}: {v} -> {now[k]}" for k, v in start.machine.items() if now.get(k, v) != v]
    if changes:
        notice(f"the bits will differ from an unbroken run's ({'; '.join(changes)}).")
    if start.is_foreign:
        notice("Determined does not store its shuffle, so a shuffled epoch goes on in a new order.")
