"""Decide where training starts: afresh, from a snapshot, the newest checkpoint or a given one."""

import contextlib
import dataclasses
import platform
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from paceline.common.heartbeat import attempt_folder
from paceline.common.records import from_json
from paceline.errors import CheckpointNotFound
from paceline.store.checkpoints import (
    MANIFEST,
    CheckpointManifest,
    find_damage,
    find_damage_in,
    manifest_of,
)
from paceline.store.determined_layout import read_counters
from paceline.store.folder import Folder
from paceline.store.runs import Store
from paceline.store.shards import writer_of
from paceline.training.checkpoint.files import RANKS_FILE, state_file
from paceline.training.checkpoint.snapshots import OpenedSnapshot, SnapshotInfo, Snapshots
from paceline.training.console import notice
from paceline.training.current_run import CurrentRun, current_run, find_checkpoint
from paceline.training.distributed import DistributedContext, by_chief
from paceline.training.recorder import RecordMark
from paceline.training.replica import Replica
from paceline.training.schedule import Progress

T = TypeVar("T")


@dataclass(frozen=True)
class StartingPoint:
    progress: Progress
    location: str | None = None
    checkpoint_id: str | None = None
    origin: str | None = None
    """The checkpoint that the script asked to start from."""
    is_foreign: bool = False
    """Determined's checkpoints and warm starts give no data position or state of the ranks."""
    is_own: bool = False
    """The checkpoint lies where this training saves, so its step needs no second one."""
    is_inherited: bool = False
    train_seconds: float | None = None
    machine: dict[str, Any] = field(default_factory=dict)
    newest_id: str | None = None
    """The id of this training's newest checkpoint in the run."""
    snapshot: OpenedSnapshot | None = None
    is_downloaded: bool = False
    """Each node has what its ranks read of the checkpoint, in `download_of`."""


def machine(replica: Replica) -> dict[str, Any]:
    """Return what must stay the same for a resume to give the same bits."""
    distributed, on_gpu = replica.distributed, replica.device.type == "cuda"
    return {
        "ranks": distributed.size,
        "ranks per node": distributed.local_size,
        "threads per rank": torch.get_num_threads(),
        "torch build": str(torch.__version__),
        "CPU type": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "GPU type": torch.cuda.get_device_name(replica.device) if on_gpu else "none",
        **({"deterministic kernels": _has_deterministic_kernels()} if on_gpu else {}),
    }


def find_start(
    replica: Replica, snapshots: Snapshots, fit: int, requested: str | None
) -> StartingPoint:
    """A collective: choose a snapshot, a checkpoint or neither. The chief decides."""
    distributed, run = replica.distributed, current_run()

    def follows_the_store(infos: list[SnapshotInfo]) -> list[bool]:
        newest = _newest_id(run, fit)
        return [
            (each.manifest.fit, each.after) == (fit, newest)
            and requested in (None, each.manifest.origin)
            for each in infos
        ]

    def from_the_store() -> StartingPoint:
        newest = _newest_whole(distributed, run, fit) if run else None
        start = by_chief(distributed, lambda: _decide(run, newest, requested))
        return dataclasses.replace(start, newest_id=newest.id if newest else None)

    found = snapshots.find(lambda infos: by_chief(distributed, lambda: follows_the_store(infos)))
    start = _from_snapshot(found) if found else from_the_store()
    _announce(start, machine(replica))
    return start


def locate(id_or_path: str) -> Folder:
    """Return the checkpoint's folder. Raise if it is missing or damaged."""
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


def _newest_id(run: CurrentRun | None, fit: int) -> str | None:
    published = run.files.checkpoints.published() if run else []
    return next((manifest.id for manifest in reversed(published) if manifest.fit == fit), None)


def _from_snapshot(found: OpenedSnapshot) -> StartingPoint:
    info, manifest = found.info, found.info.manifest
    return StartingPoint(
        from_json(Progress, manifest.state),
        checkpoint_id=info.after,
        origin=manifest.origin,
        is_own=info.is_saved,
        train_seconds=manifest.train_seconds,
        machine=manifest.machine,
        newest_id=info.after,
        snapshot=found,
    )


def download_of(checkpoint: Folder) -> Folder:
    return Folder.at(attempt_folder() / f"{checkpoint.name}.download")


def _newest_whole(
    distributed: DistributedContext, run: CurrentRun, fit: int
) -> CheckpointManifest | None:
    """A collective: return the newest checkpoint that passes its checksums."""
    checkpoints = run.files.checkpoints
    manifests, notices = by_chief(distributed, lambda: checkpoints.candidates(fit))
    for text in notices:
        notice(text)
    for manifest in manifests:
        folder = checkpoints.folder / manifest.id
        found = distributed.allgather(_damage_in_own_files(distributed, folder, manifest))
        if (damage := next(filter(None, found), None)) is None:
            return manifest
        if distributed.local_rank == 0 and not folder.is_local:
            download_of(folder).remove()
        if distributed.rank == 0:
            notice(checkpoints.set_aside(folder, f"of step {manifest.step}", damage))
    if notices or manifests:
        notice("no whole checkpoint is left, so training starts again from its beginning.")
    return None


def _damage_in_own_files(
    distributed: DistributedContext, folder: Folder, manifest: CheckpointManifest
) -> str | None:
    """Check this rank's shards. The chief checks the rest or, from a bucket, one rank a node."""

    def is_own(path: str) -> bool:
        if (writer := writer_of(path)) is not None:
            return writer % distributed.size == distributed.rank
        return (distributed.rank if folder.is_local else distributed.local_rank) == 0

    own = [file for file in manifest.files if is_own(file.path)]
    for file in () if folder.is_local else own:
        with contextlib.suppress(FileNotFoundError):  # the check names it
            folder.copy_file(file.path, download_of(folder))
    return find_damage_in(folder if folder.is_local else download_of(folder), own)


def _decide(
    run: CurrentRun | None, newest: CheckpointManifest | None, requested: str | None
) -> StartingPoint:
    if run and newest and requested in (None, newest.origin):
        folder = run.files.checkpoints.folder / newest.id
        start = _from_ours(folder, newest, newest.origin, run)
        return dataclasses.replace(start, is_downloaded=not folder.is_local)
    if run and run.plan.warm_start and requested in (None, run.plan.warm_start):
        source = run.files.search_run().warm_start / run.plan.warm_start
        notice(f"starting from the state of checkpoint {source.name}. Steps count from 0.")
        return StartingPoint(
            Progress(seed=torch.initial_seed()),
            str(source),
            source.name,
            requested,
            is_foreign=True,
        )
    if requested is None:
        return StartingPoint(Progress(seed=torch.initial_seed()))
    folder = locate(requested)
    if manifest := manifest_of(folder).read():
        return _from_ours(folder, manifest, requested, run)
    return _from_determined(folder, requested, run)


def _from_ours(
    folder: Folder, manifest: CheckpointManifest, origin: str | None, run: CurrentRun | None
) -> StartingPoint:
    if "seed" not in manifest.state:
        raise CheckpointNotFound(
            f"{folder} holds a script's own files, by the Core API. Use another."
        )
    progress = from_json(Progress, manifest.state)
    in_this_run = bool(run and folder.path.startswith(f"{run.files.checkpoints.folder.path}/"))
    if not in_this_run:
        progress = dataclasses.replace(
            progress, record=RecordMark(), stopped_in_launch=None, launch=None
        )
    return StartingPoint(
        progress,
        str(folder),
        manifest.id,
        origin,
        is_own=in_this_run or run is None,
        is_inherited=manifest.is_inherited,
        train_seconds=manifest.train_seconds if in_this_run else None,
        machine=manifest.machine,
    )


def _from_determined(folder: Folder, requested: str, run: CurrentRun | None) -> StartingPoint:
    progress = Progress(seed=torch.initial_seed())
    if counters := read_counters(folder, run.plan if run else None):
        progress.step, progress.validated_at = counters.step, counters.validated_at
    else:
        notice(f"{folder} is of another run: its state is loaded, and steps count from 0.")
    return StartingPoint(progress, str(folder), folder.name, requested, is_foreign=True)


def _has_deterministic_kernels() -> bool:
    """cuDNN's benchmark mode picks kernels by timing, so a restart could pick others."""
    return torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark


def _announce(start: StartingPoint, now: dict[str, Any]) -> None:
    if start.snapshot and not start.is_own:
        notice(f"resuming at step {start.progress.step} from a snapshot in memory")
    elif start.snapshot or (start.location and (start.progress.step or not start.is_foreign)):
        notice(f"resuming at step {start.progress.step} from checkpoint {start.checkpoint_id}")
    else:
        return
    changes = [f"{k}: {v} -> {now[k]}" for k, v in start.machine.items() if now.get(k, v) != v]
    if changes:
        notice(f"the bits will differ from an unbroken run's ({'; '.join(changes)}).")
    elif now.get("deterministic kernels") is False:
        notice(
            "the state and the data are exactly as they were. GPU kernels may round differently "
            "from run to run; for the bits of an unbroken run, start it with --deterministic."
        )
    if start.is_foreign:
        notice("Determined does not store its shuffle, so a shuffled epoch goes on in a new order.")
