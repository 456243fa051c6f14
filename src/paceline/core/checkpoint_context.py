"""`context.checkpoint` of the Core API: folders of the script's own files, whole or absent."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from paceline.common.heartbeat import Phase, own_heartbeat
from paceline.common.records import dump_json, jsonable, load_json
from paceline.core.train_context import TrainContext
from paceline.errors import CheckpointError, CheckpointNotFound, InvalidCall, InvalidValue
from paceline.store.checkpoints import (
    find_damage,
    manifest_of,
    new_checkpoint_id,
)
from paceline.store.determined_layout import METADATA_FILE
from paceline.store.folder import Folder
from paceline.store.runs import copy_folder
from paceline.training.checkpoint.writer import SCRIPT, CheckpointWriter
from paceline.training.console import notice
from paceline.training.current_run import current_run, find_checkpoint, note_resumable
from paceline.training.distributed import DistributedContext, single_rank


class CheckpointContext:
    def __init__(
        self, distributed: DistributedContext, fit: int, train: TrainContext, storage: Folder | None
    ) -> None:
        self._distributed, self._fit, self._train = distributed, fit, train
        self._run, self._is_chief = current_run(), distributed.rank == 0
        self._writer = CheckpointWriter(distributed.rank, fit, train._sync, storage)
        self._checkpoints = self._writer.checkpoints
        train._on_validation = self._writer.note_validation

    def latest(self) -> str | None:
        """A collective: return the id of this run's newest whole checkpoint, or None."""
        newest = None
        if self._run and self._is_chief:
            note_resumable()
            newest, notices = self._checkpoints.newest_whole(self._fit)
            for text in notices:
                notice(text)
        warm_start = self._run.plan.warm_start if self._run else None
        return self._distributed.broadcast(newest.id if newest else warm_start)

    @contextlib.contextmanager
    def store_path(
        self, metadata: Mapping[str, Any] | None = None, *, shard: bool = False
    ) -> Iterator[tuple[Path, str]]:
        """Yield a folder to fill, and its id. With `shard`, every rank calls this for its own."""
        if not shard and not self._is_chief:
            raise InvalidCall("only the chief may store a checkpoint, unless all pass shard=True.")
        writers, writer = self._distributed if shard else single_rank(), self._writer
        known = writers.allgather(jsonable(metadata or {}))
        merged = {key: value for each in known for key, value in each.items()}
        step = merged.get("steps_completed", own_heartbeat().step)
        if not isinstance(step, int):
            raise InvalidValue(f"metadata['steps_completed'] is {step!r}. Give a whole number.")
        checkpoint_id, writer.error = writers.broadcast(new_checkpoint_id()), None
        manifest = writer.manifest(checkpoint_id, step, SCRIPT, state={"metadata": merged})
        with _saving():
            with writer.writing(manifest, writers.gather) as folder:
                yield folder, checkpoint_id
                if self._is_chief and not (folder / METADATA_FILE).exists():
                    (folder / METADATA_FILE).write_text(dump_json(merged, indent=2))
            writer.latest = step, checkpoint_id
            if failure := writers.broadcast(writer.error and str(writer.error)):
                raise CheckpointError(failure)

    def upload(
        self,
        ckpt_dir: str | os.PathLike[str] | None,
        metadata: Mapping[str, Any] | None = None,
        *,
        shard: bool = False,
        selector: Callable[[str], bool] | None = None,
    ) -> str:
        """Store a copy of a folder. `selector` gets each file's path in it."""
        if ckpt_dir is not None and not Path(ckpt_dir).is_dir():
            raise InvalidValue(f"{ckpt_dir} is no folder. Give the one that holds the checkpoint.")
        with self.store_path(metadata, shard=shard) as (folder, checkpoint_id):
            if ckpt_dir is not None:
                _copy(Path(ckpt_dir), folder, selector)
        return checkpoint_id

    @contextlib.contextmanager
    def restore_path(self, storage_id: str, download_mode: object = None) -> Iterator[Path]:
        """Yield a folder of the checkpoint's verified files. Do not change them."""
        with tempfile.TemporaryDirectory(prefix="paceline-") as between:
            folder = stored = self._find(storage_id)
            if not stored.is_local:
                copy_folder(stored, folder := Folder.at(between))
            if manifest := manifest_of(folder).read():  # Determined's have none
                if damage := find_damage(folder):
                    said = self._checkpoints.set_aside(stored, f"of step {manifest.step}", damage)
                    raise CheckpointError(f"{said}. A restart takes the one before it.")
                if self._run and stored.path.startswith(self._checkpoints.folder.path):
                    heartbeat = own_heartbeat()
                    heartbeat.step, heartbeat.train_seconds = manifest.step, manifest.train_seconds
                    self._train._step = manifest.step
            yield Path(folder.path)

    def download(
        self,
        storage_id: str,
        ckpt_dir: str | os.PathLike[str],
        download_mode: object = None,
        selector: Callable[[str], bool] | None = None,
    ) -> None:
        with self.restore_path(storage_id) as folder:
            _copy(folder, Path(ckpt_dir), selector)

    def get_metadata(self, storage_id: str) -> dict[str, Any]:
        folder = self._find(storage_id)
        if (manifest := manifest_of(folder).read()) and "metadata" in manifest.state:
            return dict(manifest.state["metadata"])
        return dict(load_json(folder.read(METADATA_FILE) or b"{}"))

    def delete(self, storage_id: str) -> None:
        if not self._find(storage_id).path.startswith(f"{self._checkpoints.folder.path}/"):
            raise InvalidValue(f"the checkpoint {storage_id} is another run's. Use `paceline rm`.")
        self._checkpoints.remove(storage_id)

    def _find(self, storage_id: str) -> Folder:
        own = self._checkpoints.folder / str(storage_id)
        if "/" not in str(storage_id) and not own.name.startswith(".") and own.names():
            return own
        if found := find_checkpoint(storage_id):
            return found
        raise CheckpointNotFound(f"{self._checkpoints.folder} has no checkpoint '{storage_id}'.")


@contextlib.contextmanager
def _saving() -> Iterator[None]:
    heartbeat = own_heartbeat()
    before = Phase(heartbeat.phase)
    heartbeat.beat(Phase.SAVING)
    try:
        yield
    finally:
        heartbeat.beat(Phase.OWN_LOOP if before is Phase.STARTING else before)


def _copy(source: Path, target: Path, selector: Callable[[str], bool] | None) -> None:
    for path in filter(Path.is_file, source.rglob("*")):
        name = path.relative_to(source).as_posix()
        if selector is None or selector(name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target / name)
