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
    CheckpointManifest,
    Checkpoints,
    find_damage,
    manifest_of,
    new_checkpoint_id,
)
from paceline.store.folder import Folder
from paceline.store.runs import Store, copy_folder
from paceline.training.checkpoint.parts import Part, files_of
from paceline.training.checkpoint.writer import SCRIPT, CheckpointWriter
from paceline.training.current_run import current_run, find_checkpoint, note_resumable
from paceline.training.distributed import DistributedContext
from paceline.training.notices import notice

_METADATA_FILE = "metadata.json"


class CheckpointContext:
    def __init__(
        self, distributed: DistributedContext, fit: int, train: TrainContext, storage: Folder | None
    ) -> None:
        self._distributed, self._fit, self._train = distributed, fit, train
        self._run = run = current_run()
        elsewhere = Checkpoints(storage) if storage else Store().loose_checkpoints
        self._checkpoints = run.files.checkpoints if run else elsewhere
        self._writer = CheckpointWriter(run, self._checkpoints) if distributed.rank == 0 else None
        self._last: CheckpointManifest | None = None
        train._on_validation = self._add_validation

    def latest(self) -> str | None:
        """A collective: the id of this run's newest whole checkpoint. None outside a run."""
        newest = None
        if self._run and self._writer:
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
        """A folder to fill, and its id. With `shard`, every rank calls it, and gets its own."""
        if not shard and self._writer is None:
            raise InvalidCall("only the chief may store a checkpoint, unless all pass shard=True.")
        everyone = self._distributed if shard else None
        known = (
            everyone.allgather(jsonable(metadata or {})) if everyone else [jsonable(metadata or {})]
        )
        merged = {key: value for each in known for key, value in each.items()}
        manifest = self._manifest(merged)
        manifest = everyone.broadcast(manifest) if everyone else manifest
        with _saving():
            rank = self._distributed.rank
            with self._checkpoints.writing_part(manifest.id, rank) as (folder, files):
                folder.mkdir(parents=True, exist_ok=True)
                yield folder, manifest.id
                if self._writer and not (folder / _METADATA_FILE).exists():
                    (folder / _METADATA_FILE).write_text(dump_json(merged, indent=2))
            parts = everyone.gather(Part(files)) if everyone else [Part(files)]
            failure = self._publish(manifest, parts or [])
            if failure := everyone.broadcast(failure) if everyone else failure:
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
        """The checkpoint's files, after their checksums have passed. Do not change them."""
        with tempfile.TemporaryDirectory(prefix="paceline-") as between:
            folder = stored = self._find(storage_id)
            if not stored.is_local:
                copy_folder(stored, folder := Folder.at(between))
            if manifest := manifest_of(folder).read():  # Determined's have none
                if damage := find_damage(folder):
                    said = self._checkpoints.set_aside(stored, f"of step {manifest.step}", damage)
                    raise CheckpointError(f"{said}. A restart takes the one before it.")
                if self._run and stored.path.startswith(self._checkpoints.folder.path):
                    pulse = own_heartbeat()
                    pulse.step, pulse.train_seconds = manifest.step, manifest.train_seconds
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
        return dict(load_json(folder.read(_METADATA_FILE) or b"{}"))

    def delete(self, storage_id: str) -> None:
        if not self._find(storage_id).path.startswith(f"{self._checkpoints.folder.path}/"):
            raise InvalidValue(f"the checkpoint {storage_id} is another run's. Use `paceline rm`.")
        self._checkpoints.remove(storage_id)

    def _manifest(self, metadata: dict[str, Any]) -> CheckpointManifest:
        step = metadata.get("steps_completed", own_heartbeat().step)
        if not isinstance(step, int):
            raise InvalidValue(f"metadata['steps_completed'] is {step!r}. Give a whole number.")
        at, validation, score = self._train._validation or (None, None, None)
        return CheckpointManifest(
            new_checkpoint_id(),
            step,
            fit=self._fit,
            reason=SCRIPT,
            validation=validation if at == step else None,
            score=score if at == step else None,
            train_seconds=own_heartbeat().train_seconds,
            state={"metadata": metadata},
        )

    def _publish(self, manifest: CheckpointManifest, parts: list[Part]) -> str | None:
        if self._writer is None:
            return None
        if self._train._recorder:
            self._train._recorder.sync()
        self._writer.error, self._last = None, manifest
        self._writer.write(manifest, lambda it: self._checkpoints.publish(it, files_of(parts)))
        return self._writer.error and str(self._writer.error)

    def _add_validation(self) -> None:
        at, metrics, score = self._train._validation or (None, {}, None)
        if self._writer and self._last and self._last.step == at:
            self._writer.add_validation(self._last.id, metrics, score)

    def _find(self, storage_id: str) -> Folder:
        own = self._checkpoints.folder / str(storage_id)
        if "/" not in str(storage_id) and not own.name.startswith(".") and own.names():
            return own
        if found := find_checkpoint(storage_id):
            return found
        raise CheckpointNotFound(f"{self._checkpoints.folder} has no checkpoint '{storage_id}'.")


@contextlib.contextmanager
def _saving() -> Iterator[None]:
    pulse = own_heartbeat()
    before = Phase(pulse.phase)
    pulse.beat(Phase.SAVING)
    try:
        yield
    finally:
        pulse.beat(Phase.OWN_LOOP if before is Phase.STARTING else before)


def _copy(source: Path, target: Path, selector: Callable[[str], bool] | None) -> None:
    for path in filter(Path.is_file, source.rglob("*")):
        name = path.relative_to(source).as_posix()
        if selector is None or selector(name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target / name)
