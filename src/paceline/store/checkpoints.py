"""Checkpoints are whole or absent: a folder counts once its manifest, written last, is there."""

import contextlib
import dataclasses
import math
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline.common.heartbeat import attempt_folder
from paceline.store.folder import DamagedFile, Folder, Format, JsonFile, sync

MANIFEST = "manifest.json"
FROZEN = "frozen"
_FORMAT = Format("paceline.checkpoint")
_DAMAGE_NOTE = "DAMAGED.txt"


# The second is what a resume falls back on when the newest turns out to be damaged.
_FEWEST_LATEST = 2


@dataclass(frozen=True)
class FileDigest:
    path: str
    size: int
    sha256: str


@dataclass(frozen=True)
class CheckpointManifest:
    id: str
    step: int
    number: int = 0
    """Orders the checkpoints of a run: the newest has the highest number."""
    fit: int = 0
    time: float = 0.0
    reason: str = "period"
    validation: dict[str, Any] | None = None
    """The metrics of a validation at this very step."""
    score: float | None = None
    """Lower is better. It decides which checkpoint is the best."""
    origin: str | None = None
    """The checkpoint that `fit` was told to start from, if this one descends from it."""
    base: str | None = None
    """The id under which the run has stored the frozen weights that this checkpoint leaves out."""
    is_inherited: bool = False
    """A fork has it from its parent, so the script's files that it names are not the fork's."""
    train_seconds: float = 0.0
    machine: dict[str, Any] = field(default_factory=dict)
    """What must stay the same for a resume to give the same bits."""
    state: dict[str, Any] = field(default_factory=dict)
    """The training loop's own counters."""
    attributes: dict[str, str] = field(default_factory=dict)
    """Digests of the model's attributes, by which its captured graph is found."""
    files: list[FileDigest] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def new_checkpoint_id() -> str:
    return str(uuid.uuid4())


def manifest_of(checkpoint: Folder) -> JsonFile[CheckpointManifest]:
    return JsonFile(checkpoint, MANIFEST, _FORMAT, CheckpointManifest)


def base_of(checkpoint: Folder, base: str) -> Folder:
    """Return the folder of a checkpoint's frozen weights: inside a copy, or else in its run."""
    if (inside := checkpoint / FROZEN).size(MANIFEST) is not None:
        return inside
    return Folder(checkpoint.fs, checkpoint.path.rsplit("/", 2)[0]) / FROZEN / base


def find_damage(checkpoint: Folder) -> str | None:
    """Check every file against the manifest, and say what is wrong."""
    try:
        manifest = manifest_of(checkpoint).read()
    except DamagedFile:
        return f"{MANIFEST} cannot be read"
    if manifest is None:
        return f"{MANIFEST} is missing"
    return find_damage_in(checkpoint, manifest.files)


def find_damage_in(checkpoint: Folder, files: Sequence[FileDigest]) -> str | None:
    for file in files:
        size = checkpoint.size(file.path)
        if size is None:
            return f"{file.path} is missing"
        if size != file.size:
            return f"{file.path} has {size} bytes instead of {file.size}"
        if checkpoint.sha256(file.path) != file.sha256:
            return f"{file.path} does not match its checksum"
    return None


class Checkpoints:
    """The checkpoints in one folder."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._saved: tuple[list[str], float] = ([], 0.0)

    def published(self) -> list[CheckpointManifest]:
        """Return the manifests, oldest first, without those of checkpoints found damaged."""
        manifests = []
        for name in self._not_known_as_damaged():
            with contextlib.suppress(DamagedFile):
                if manifest := manifest_of(self.folder / name).read():
                    manifests.append(manifest)
        return sorted(manifests, key=lambda manifest: (manifest.number, manifest.time))

    def saved_train_seconds(self) -> float:
        """Return the newest checkpoint's training time. Cached while the folder is unchanged."""
        names = self.folder.names()
        if names != self._saved[0]:
            published = self.published()
            seconds = published[-1].train_seconds if published else 0.0
            self._saved = (names if len(published) == len(names) else [], seconds)
        return self._saved[1]

    def candidates(self, fit: int) -> tuple[list[CheckpointManifest], list[str]]:
        """Return the training's manifests, newest first, and a notice for each unreadable one."""
        published = self.published()
        readable = {manifest.id for manifest in published}
        notices = [
            self.set_aside(self.folder / name, name, f"{MANIFEST} cannot be read")
            for name in self._not_known_as_damaged()
            if name not in readable and (self.folder / name).size(MANIFEST) is not None
        ]
        return [manifest for manifest in reversed(published) if manifest.fit == fit], notices

    def newest_whole(self, fit: int) -> tuple[CheckpointManifest | None, list[str]]:
        """Return the newest checkpoint that passes its checksums, and a notice for each bad one."""
        manifests, notices = self.candidates(fit)
        for manifest in manifests:
            folder = self.folder / manifest.id
            if (damage := find_damage_in(folder, manifest.files)) is None:
                return manifest, notices
            notices.append(self.set_aside(folder, f"of step {manifest.step}", damage))
        return None, notices

    def remove_unfinished(self) -> int:
        """Remove what killed saves left. Only the one writer of this folder may call this."""
        folders = [self.folder / name for name in self._not_known_as_damaged()]
        # NFS caches that a file is absent, but only its server can let one be created.
        unfinished = [f for f in folders if f.size(MANIFEST) is None and f.create(MANIFEST, b"")]
        for folder in unfinished:
            self.remove(folder.name)
        if not self.folder.is_local:  # such a save may have left parts, and no file
            self.folder.fs.abort_uploads(self.folder.path)
        return len(unfinished)

    @contextlib.contextmanager
    def writing(self, manifest: CheckpointManifest) -> Iterator[Path]:
        """Yield a local folder to fill. When the block ends well, it is published."""
        target = self.folder / manifest.id
        with self._removed_on_failure(manifest.id):
            with self._staging(target) as staged:
                staged.mkdir(parents=True, exist_ok=True)
                yield staged
                files = _store(staged, target)
            self.publish(manifest, files)

    @contextlib.contextmanager
    def writing_part(
        self, checkpoint_id: str, rank: int
    ) -> Iterator[tuple[Path, list[FileDigest]]]:
        """Yield a path for this rank's folder, and a list that has its files after the block."""
        target, files = self.folder / checkpoint_id, list[FileDigest]()
        with self._staging(target / f".rank-{rank}") as staged:
            try:
                yield staged, files
                files += _store(staged, target)
            finally:
                shutil.rmtree(staged, ignore_errors=True)

    def publish(self, manifest: CheckpointManifest, files: list[FileDigest]) -> None:
        target = self.folder / manifest.id
        with self._removed_on_failure(manifest.id):
            if any(file.path == MANIFEST for file in files):
                raise OSError(f"the name {MANIFEST} is taken in a checkpoint's folder")
            if target.is_local and any(target.size(file.path) != file.size for file in files):
                raise OSError("the ranks do not share that folder")
            manifest_of(target).write(dataclasses.replace(manifest, files=files, time=time.time()))

    @contextlib.contextmanager
    def _removed_on_failure(self, checkpoint_id: str) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove(checkpoint_id)
            raise

    def remove(self, checkpoint_id: str) -> None:
        folder = self.folder / checkpoint_id
        folder.delete(MANIFEST)  # first, so that a half-removed checkpoint is absent
        folder.remove()

    @staticmethod
    @contextlib.contextmanager
    def _staging(target: Folder) -> Iterator[Path]:
        if target.is_local:
            yield Path(target.path)
        else:
            with tempfile.TemporaryDirectory(prefix="paceline-", dir=attempt_folder()) as staged:
                yield Path(staged)

    def _not_known_as_damaged(self) -> list[str]:
        names = self.folder.names()
        return [name for name in names if (self.folder / name).size(_DAMAGE_NOTE) is None]

    @staticmethod
    def set_aside(folder: Folder, label: str, damage: str) -> str:
        with contextlib.suppress(OSError):
            folder.write(_DAMAGE_NOTE, f"{damage}\n".encode())
        return f"skipping the damaged checkpoint {label}: {damage} in {folder}"


def digests(staged: Path) -> list[FileDigest]:
    paths = [path for path in sorted(staged.rglob("*")) if path.is_file()]
    sizes = {path.relative_to(staged).as_posix(): path.stat().st_size for path in paths}
    return [FileDigest(name, size, Folder.at(staged).sha256(name)) for name, size in sizes.items()]


def upload(staged: Path, files: Sequence[FileDigest], target: Folder) -> None:
    for file in files:
        Folder.at(staged).copy_file(file.path, target)


def _store(staged: Path, target: Folder) -> list[FileDigest]:
    """Move or upload the staged files to `target` durably, and return their digests."""
    files = digests(staged)
    if not target.is_local:
        upload(staged, files, target)
        return files
    top = Path(target.path)
    for file in files if staged != top else ():
        (top / file.path).parent.mkdir(parents=True, exist_ok=True)
        (staged / file.path).replace(top / file.path)
    inner = {top / place for f in files for place in (Path(f.path), *Path(f.path).parents)}
    for path in (*inner, top.parent):
        sync(path)
    return files


def best_first(checkpoints: Sequence[CheckpointManifest]) -> list[CheckpointManifest]:
    """Return the checkpoints that have a score, best first. The earlier one wins a tie."""
    scored = [checkpoint for checkpoint in checkpoints if checkpoint.score is not None]
    return sorted(scored, key=lambda checkpoint: (checkpoint.score, checkpoint.number))


def _has_finite_metrics(checkpoint: CheckpointManifest) -> bool:
    values = (checkpoint.validation or {}).values()
    return all(math.isfinite(value) for value in values if isinstance(value, float))


def expendable(
    checkpoints: Sequence[CheckpointManifest], keep_latest: int, keep_best: int
) -> list[CheckpointManifest]:
    """Return those of `checkpoints` (oldest first) that are neither latest nor best in a `fit`."""
    to_keep: set[str] = set()
    for fit in {checkpoint.fit for checkpoint in checkpoints}:
        own = [checkpoint for checkpoint in checkpoints if checkpoint.fit == fit]
        latest = own[-max(keep_latest, _FEWEST_LATEST) :]
        latest += [*filter(_has_finite_metrics, own)][-1:]  # a loss overflows before the weights do
        to_keep.update(checkpoint.id for checkpoint in (*latest, *best_first(own)[:keep_best]))
    return [checkpoint for checkpoint in checkpoints if checkpoint.id not in to_keep]
