"""What stays behind in a store when a run's home is elsewhere."""

import contextlib
import dataclasses
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline.common.records import from_json
from paceline.errors import UsageError, did_you_mean
from paceline.job.plan import Plan
from paceline.store.attempts import Attempts, PodReport, PodState, PodTrouble, Presences
from paceline.store.catalog import Catalog
from paceline.store.checkpoints import Checkpoints
from paceline.store.folder import Folder, Format, JsonFile
from paceline.store.reserve import Reserve
from paceline.store.searches import SearchFiles
from paceline.store.trainings import Trainings
from paceline.store.used_data import UsedDatasets

HOME_VARIABLE = "PACELINE_HOME"
CONTROLLER_LOG = "controller.log"
JOB_FILE, _POINTER_FILE = "job.json", "pointer.json"


@dataclass(frozen=True)
class Pointer:
    store: str | None
    """None for a manifest on a cluster, whose files stay in the folder that points."""
    settings: dict[str, Any] = field(default_factory=dict)
    """How to reach the cluster and its store. Empty in a home that a run has left."""
    kubeconfig: str | None = None
    endpoint: str | None = None
    region: str | None = None
    backend: str = "k8s"


@dataclass(frozen=True)
class FormerHomes:
    """Where on clusters a run has been, so that `rm` finds its copies. The latest is last."""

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
        self.trainings = Trainings(folder / "trainings")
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
        """Whether a restart goes on from a checkpoint, or does nothing twice that could harm."""
        is_expected = plan.imports_trainer and not has_own_loop
        if is_expected or plan.search or plan.program.kind == "manifest":
            return True
        return self.has_resumable_script()

    def trouble_in(self, launch: int) -> PodTrouble | None:
        trouble = self.trouble.read()
        return trouble if trouble and trouble.launch == launch else None

    def trial(self, name: str) -> "RunFolder":
        """A search is the store of its trials, so they move and go with it."""
        return Store(self.folder).run(name)

    def trials(self) -> list["RunFolder"]:
        """In the order of their places."""
        runs = Store(self.folder).runs()
        return sorted(runs, key=lambda run: [int(part) for part in run.name.split(".")[1:]])

    def search_run(self) -> "RunFolder":
        """The search that this is a trial of, or else this run itself."""
        return RunFolder(Store.holding(self).folder) if "." in self.name else self

    def find_checkpoint(self, checkpoint_id: str) -> Folder | None:
        """Among its own, its trials' and the one that it has started from."""
        if "/" in checkpoint_id or checkpoint_id.startswith("."):
            return None
        homes = [
            *(r.checkpoints.folder for r in (self, *self.trials())),
            self.search_run().warm_start,
        ]
        return next(
            (home / checkpoint_id for home in homes if (home / checkpoint_id).names()), None
        )

    def speak_for_pod(self, launch: int, index: int, ending: str) -> None:
        """Tell the others at once that a launcher has died. Or they would wait for its lease."""
        presence = self.presences.read(launch).get(index)
        if presence is None or presence.state is PodState.GONE:
            return
        for attempt in self.attempts.history()[-1:]:
            if attempt.end is None and presence.member in attempt.start.members:
                step = presence.vitals.step if presence.vitals else None
                report = self.attempts.files(attempt.start.number).report(presence.member)
                report.create(PodReport([], ending, step))
        self.presences.publish(dataclasses.replace(presence, state=PodState.GONE))


class Store:
    def __init__(self, location: str | os.PathLike[str] | Folder | None = None) -> None:
        self.folder = (
            location if isinstance(location, Folder) else Folder.at(self.location(location))
        )
        self.loose_checkpoints = Checkpoints(self.folder / "checkpoints")
        """Those of a `fit` outside any run: under plain python, torchrun or a notebook."""
        self.claims = self.folder / "claims"
        """The volumes of manifests that outlive their jobs, by namespace and name."""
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
        """The copy of a dataset that local runs share."""
        return self.folder / "staged" / digest[:16]

    def run(self, name: str) -> RunFolder:
        return RunFolder(self._runs / name)

    def make_folder_of(self, run: RunFolder) -> None:
        """For its user alone, unless the store is a group's, as its setgid bit tells."""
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
        """The numbers after a search's own are kept for its trials."""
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
