"""The layout of a store and of each run's folder, and copying a run between stores."""

import contextlib
import dataclasses
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from paceline.common.records import from_json
from paceline.errors import DISK_ERRORS, FormatError, UsageError, did_you_mean, disk_trouble
from paceline.job.plan import Plan
from paceline.store.attempts import (
    Attempts,
    KillRequest,
    PodActivity,
    PodReport,
    PodState,
    PodTrouble,
    Presences,
)
from paceline.store.catalog import Catalog, UsedDatasets
from paceline.store.checkpoints import FROZEN, MANIFEST, Checkpoints, base_of, manifest_of
from paceline.store.folder import DamagedFile, Folder, Format, JsonFile
from paceline.store.graphs import Graphs
from paceline.store.searches import SearchFiles
from paceline.store.trainings import Trainings

HOME_VARIABLE = "PACELINE_HOME"
CONTROLLER_LOG, GRAPHS = "controller.log", "graphs"
JOB_FILE, _POINTER_FILE = "job.json", "pointer.json"
_RESERVE_FILES = (".reserve-1", ".reserve-2")
_RESERVE_BYTES = 32 * 2**10
_PROBE_FILE = ".room"
_PARALLEL_FILES = 4
_IMMUTABLE = ("checkpoints/", f"{FROZEN}/", "code/", f"{GRAPHS}/")
_WRITTEN_LAST = (MANIFEST, JOB_FILE)


@dataclass(frozen=True)
class Pointer:
    """Leads from a run's entry to its backend and its files."""

    store: str | None
    """None if the files stay in the folder that points, as for a manifest on a cluster."""
    settings: dict[str, Any] = field(default_factory=dict)
    """How to reach the cluster and its store. Empty in a home that a run has left."""
    kubeconfig: str | None = None
    endpoint: str | None = None
    region: str | None = None
    backend: str = "k8s"


@dataclass(frozen=True)
class FormerHomes:
    """The clusters' stores that have held a run, oldest first, so that `rm` finds its copies."""

    homes: list[Pointer] = field(default_factory=list)


class RunFolder:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.name = folder.name
        self.job: JsonFile[dict[str, Any]] = JsonFile(
            folder, JOB_FILE, Format("paceline.job"), dict
        )
        self.status: JsonFile[dict[str, Any]] = JsonFile(
            folder, "status.json", Format("paceline.status"), dict
        )
        self.pointer = JsonFile(folder, _POINTER_FILE, Format("paceline.pointer"), Pointer)
        self.former_homes = JsonFile(folder, "homes.json", Format("paceline.homes"), FormerHomes)
        self.trouble = JsonFile(folder, "trouble.json", Format("paceline.trouble"), PodTrouble)
        self.resumable: JsonFile[dict[str, Any]] = JsonFile(
            folder, "resumable.json", Format("paceline.resumable"), dict
        )
        self.reserve = Reserve(folder)
        self.attempts = Attempts(folder / "attempts")
        self.presences = Presences(folder / "pods")
        self.checkpoints = Checkpoints(folder / "checkpoints")
        self.frozen = Checkpoints(folder / FROZEN)
        self.graphs = Graphs(folder / GRAPHS)
        self.trainings = Trainings(folder / "trainings")
        self.integrations = folder / "integrations"
        self.code = folder / "code"
        self.call = folder / "call"
        self.warm_start = folder / "warm-start"
        self.search = SearchFiles(folder / "search")
        self.data = UsedDatasets(folder / "data")
        self.logs = folder / "logs"
        self.metrics = folder / "metrics"
        self.tensorboard = folder / "tensorboard"
        self.output = folder / "output"

    def exists(self) -> bool:
        with contextlib.suppress(PermissionError):  # another user's
            return any(self.folder.size(name) is not None for name in (JOB_FILE, _POINTER_FILE))
        return False

    def remove(self) -> None:
        for name in (JOB_FILE, _POINTER_FILE):  # first, so that a half-removed run is absent
            self.folder.delete(name)
        self.folder.remove()

    def read_job(self) -> dict[str, Any]:
        job = self.job.read()
        if job is None:
            raise UsageError(f"the run {self.name} has been removed from {self.folder}.")
        return job

    def plan(self) -> Plan:
        return from_json(Plan, self.read_job()["plan"])

    def has_resumable_script(self) -> bool:
        return self.folder.size(self.resumable.name) is not None

    def can_resume(self, plan: Plan, has_own_loop: bool = False) -> bool:
        """Return True if a restart continues from a checkpoint, or repeats nothing harmful."""
        is_expected = plan.imports_trainer and not has_own_loop
        if is_expected or plan.search or plan.program.kind == "manifest":
            return True
        return self.has_resumable_script()

    def trouble_in(self, launch: int) -> PodTrouble | None:
        trouble = self.trouble.read()
        return trouble if trouble and trouble.launch == launch else None

    def trial(self, name: str) -> "RunFolder":
        """Return a trial's folder. It lies in the search's, so it is moved and removed with it."""
        return Store(self.folder).run(name)

    def trials(self) -> list["RunFolder"]:
        """Return the search's trials, in the order of their numbers."""
        runs = Store(self.folder).runs()
        return sorted(runs, key=lambda run: [int(part) for part in run.name.split(".")[1:]])

    def search_run(self) -> "RunFolder":
        """Return the search that this is a trial of, or else this run itself."""
        return RunFolder(Store.holding(self).folder) if "." in self.name else self

    def find_checkpoint(self, checkpoint_id: str) -> Folder | None:
        """Look among the run's own checkpoints, its trials', and the one it started from."""
        if "/" in checkpoint_id or checkpoint_id.startswith("."):
            return None
        homes = [
            *(r.checkpoints.folder for r in (self, *self.trials())),
            self.search_run().warm_start,
        ]
        return next(
            (home / checkpoint_id for home in homes if (home / checkpoint_id).names()), None
        )

    def report_dead_pod(self, launch: int, index: int, ending: str) -> None:
        """Record that a launcher has died, so that the others need not wait out its lease."""
        presence = self.presences.read(launch, [index]).get(index)
        if presence is None or presence.state is PodState.GONE:
            return
        for attempt in self.attempts.history()[-1:]:
            if attempt.end is None and presence.member in attempt.start.members:
                vitals = presence.vitals or PodActivity()
                report = PodReport([], ending, vitals.step, usage=vitals.usage)
                files = self.attempts.files(attempt.start.number)
                if files.report(presence.member).create(report):
                    files.kill_request.create(KillRequest())
        self.presences.publish(dataclasses.replace(presence, state=PodState.GONE))


class Store:
    def __init__(self, location: str | os.PathLike[str] | Folder | None = None) -> None:
        self.folder = (
            location if isinstance(location, Folder) else Folder.at(self.location(location))
        )
        self.loose_checkpoints = Checkpoints(self.folder / "checkpoints")
        """Checkpoints of a `fit` outside any run: under plain python, torchrun or a notebook."""
        self.claims = self.folder / "claims"
        """The emulated PVCs of manifests, by namespace and name."""
        self.datasets = Catalog(self.folder / "datasets", "dataset", "data")
        self.models = Catalog(self.folder / "models", "model", "models")
        self._runs = self.folder / "runs"

    @staticmethod
    def location(given: str | os.PathLike[str] | None) -> str:
        return str(given or os.environ.get(HOME_VARIABLE) or _default_home())

    @classmethod
    def holding(cls, run: RunFolder) -> "Store":
        return cls(Folder(run.folder.fs, run.folder.path.rsplit("/", 2)[0]))

    def staged(self, digest: str) -> Folder:
        """Return the folder for the copy of a dataset that local runs share."""
        return self.folder / "staged" / digest[:16]

    def run(self, name: str) -> RunFolder:
        return RunFolder(self._runs / name)

    def make_folder_of(self, run: RunFolder) -> None:
        """Make the run's folder. It is private, unless the store is a group's (setgid)."""
        (root := Path(self.folder.path)).mkdir(0o700, parents=True, exist_ok=True)
        mode = 0o777 if root.stat().st_mode & stat.S_ISGID else 0o700
        Path(run.folder.path).mkdir(mode, parents=True, exist_ok=True)

    def runs(self) -> list[RunFolder]:
        return [run for run in map(self.run, self._runs.names()) if run.exists()]

    def find(self, name_or_prefix: str) -> RunFolder:
        names = self._runs.names()
        if name_or_prefix in names and self.run(name_or_prefix).exists():
            return self.run(name_or_prefix)
        matches = [
            name
            for name in names
            if name_or_prefix and name.startswith(name_or_prefix) and self.run(name).exists()
        ]
        if len(matches) == 1:
            return self.run(matches[0])
        if matches:
            listed = ", ".join(matches[:8]) + (", ..." if len(matches) > 8 else "")
            raise UsageError(f"'{name_or_prefix}' fits several runs: {listed}. Give the full name.")
        raise UsageError(
            f"no run is named '{name_or_prefix}' in {self.folder}."
            f"{did_you_mean(name_or_prefix, names)} `paceline ls` lists the runs."
        )

    def claim_run_number(self, plan: Plan) -> int:
        """Take the next run number and, for a search, reserve the following ones for its trials."""
        numbers = self.folder / "numbers"
        number = numbers.claim_number()
        if plan.search:
            numbers.create(f"{number + plan.search.trials:06d}", b"")
        return number

    def find_checkpoint(self, checkpoint_id: str) -> Folder | None:
        if "/" in checkpoint_id or checkpoint_id.startswith("."):
            return None
        if (loose := self.loose_checkpoints.folder / checkpoint_id).names():
            return loose
        return next(filter(None, (run.find_checkpoint(checkpoint_id) for run in self.runs())), None)


def _default_home() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "paceline"


class Reserve:
    """Disk space that a local run sets aside, so that it can record its end on a full disk."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def fill(self) -> None:
        for name in _RESERVE_FILES:
            self._folder.write(
                name, os.urandom(_RESERVE_BYTES), durable=False
            )  # zeros may be compressed

    def trouble(self) -> str | None:
        """Return why the disk refuses writes just now, or None if it takes them."""
        try:
            if self._folder.is_local:
                self._folder.write(_PROBE_FILE, bytes(_RESERVE_BYTES), durable=False)
                self._folder.delete(_PROBE_FILE)
        except OSError as error:
            return disk_trouble(error, self._folder) if error.errno in DISK_ERRORS else None
        return None

    def spend_if_full(self, *, all_of_it: bool = False) -> None:
        """Free the launchers' half on a full disk. The other half is for the run's last status."""
        if self.trouble():
            with contextlib.suppress(OSError):
                for name in _RESERVE_FILES[: 1 + all_of_it]:
                    self._folder.delete(name)


def copy_checkpoint(source: Folder, target: Folder) -> None:
    """Copy a checkpoint out of its run, with the frozen weights that it needs."""
    base = None
    with contextlib.suppress(DamagedFile):  # whoever verifies the copy will say so
        base = manifest.base if (manifest := manifest_of(source).read()) else None
    if base:
        copy_folder(base_of(source, base), target / FROZEN)
    copy_folder(source, target, (f"{FROZEN}/",) if base else ())


def copy_folder(source: Folder, target: Folder, leave_alone: tuple[str, ...] = ()) -> None:
    """Make `target` hold the files of `source`. Files that publish others are written last."""

    def files_of(folder: Folder) -> dict[str, int]:
        sizes = folder.tree()
        return {name: size for name, size in sizes.items() if not name.startswith(leave_alone)}

    def copy(name: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # a live run prunes its files
            source.copy_file(name, target)

    wanted, present = files_of(source), files_of(target)
    if stray := next((name for name in wanted if ".." in PurePosixPath(name).parts), None):
        raise FormatError(f"{source} holds '{stray}', which would lie outside it. Remove that.")
    for name in sorted(present.keys() - wanted.keys(), key=lambda n: not n.endswith(_WRITTEN_LAST)):
        target.delete(name)
    contents = [
        name
        for name, size in wanted.items()
        if not name.endswith(_WRITTEN_LAST)
        and not (name.startswith(_IMMUTABLE) and present.get(name) == size)
    ]
    pool = ThreadPoolExecutor(_PARALLEL_FILES)
    try:
        list(pool.map(copy, contents))
    finally:
        pool.shutdown(cancel_futures=True)
    for ending in _WRITTEN_LAST:
        for name in (name for name in wanted if name.endswith(ending)):
            copy(name)
