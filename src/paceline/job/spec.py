"""The Job: what each node runs, and where it came from. It is stored as a run's job.json."""

import base64
import copy
import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from paceline.common.determined import batch_size_problem
from paceline.common.records import Json, from_json, to_json
from paceline.errors import InvalidValue
from paceline.job.options import MAX_RANKS, Options
from paceline.job.plan import Plan

TargetKind = Literal["script", "config", "manifest"]
"""What a job is made from. A module, a command and a function count as a script."""


@dataclass(frozen=True)
class Origin:
    """What a job was made from."""

    target: str
    code: str | None
    """The folder that goes into the code archive."""
    env: dict[str, str] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)
    """The names of environment variables whose values are never stored."""
    withheld: list[str] = field(default_factory=list)
    """Files that stay out of the code archive, because they hold secrets."""
    includes: list[str] = field(default_factory=list)
    """Files and folders from elsewhere, which go to the top of the code archive."""
    inherited: dict[str, str] | None = None
    """A salted digest of each inherited environment variable that affects the run."""


@dataclass(frozen=True)
class Mount:
    """One `--mount`."""

    host: str
    pod: str


@dataclass(frozen=True)
class UserManifest:
    """A user's own Kubernetes jobs. They keep their commands, and get no launcher."""

    jobs: list[Json]
    config_maps: dict[str, dict[str, str]] = field(default_factory=dict)
    """The values are in base64."""
    others: list[str] = field(default_factory=list)
    """The file's objects that have no part in a local run, as `Kind name`."""
    mounts: list[Mount] = field(default_factory=list)
    entrypoint: list[str] = field(default_factory=list)
    nproc: int | None = None
    digest: str = ""
    """A digest of the jobs as the file had them, to detect that it has changed."""

    def with_more_workers(self, count: int) -> "UserManifest":
        jobs = copy.deepcopy(self.jobs)
        worker = jobs[-1]["spec"]["pytorchReplicaSpecs"]["Worker"]
        worker["replicas"] = worker.get("replicas", 1) + count
        return dataclasses.replace(self, jobs=jobs)


@dataclass(frozen=True)
class Placement:
    """What a backend records of a job that it has sent to a cluster."""

    id: str
    """Distinguishes its objects from those of another run of the same name."""
    created: float
    settings: Json = field(default_factory=dict)
    kind: str = "PyTorchJob"
    """The form in which the job was sent."""
    launched: float = 0.0
    earlier_seconds: float = 0.0
    """How long the launches before this one were active."""


@dataclass(frozen=True)
class Job:
    name: str
    plan: Plan
    source: Origin
    manifest: UserManifest | None = None
    cluster: Placement | None = None
    given_name: str | None = None
    """The name as the user wrote it, or the script's. The run can be looked up by it too."""

    def to_json(self) -> Json:
        return to_json(self)

    @classmethod
    def from_json(cls, data: Json) -> "Job":
        return from_json(cls, data)

    @property
    def kind(self) -> TargetKind:
        return "manifest" if self.manifest else "config" if self.plan.experiment else "script"

    @property
    def script(self) -> Path | None:
        """The file that must be in the code archive. A config may name one in the image."""
        program = self.plan.program
        is_command = program.kind == "command" and program.target != self.source.target
        if self.plan.experiment or program.kind == "module" or is_command:
            return None
        path = Path(self.plan.workdir, program.target)
        return path.parent.resolve() / path.name

    def with_plan(self, **changes: Any) -> "Job":
        return dataclasses.replace(self, plan=dataclasses.replace(self.plan, **changes))

    def check_size(self) -> None:
        ranks, experiment = self.plan.nproc * self.plan.max_nodes, self.plan.experiment
        if self.manifest is None and ranks > MAX_RANKS:
            raise InvalidValue(f"that is over {MAX_RANKS} ranks. Lower --nproc or --nodes.")
        if self.plan.search and self.plan.min_nodes != self.plan.max_nodes:
            raise InvalidValue("the trials of a search have one size. Give --nodes one number.")
        size = experiment.hparams.get("global_batch_size") if experiment else None
        if problem := batch_size_problem(size, ranks):
            raise InvalidValue(problem)

    def suspended(self, *, interrupted: bool = False) -> "Job":
        return self.with_plan(suspended=True, interrupted=interrupted)

    def scaled(self, nodes: int) -> "Job":
        """Return it at another size. A manifest, and a job with MIN:MAX, keep to their range."""
        job, manifest = self, self.manifest
        if job.plan.search:
            raise InvalidValue(
                f"{self.name} is a search. Stop it, and resume it with --config "
                "searcher.max_concurrent_trials=N."
            )
        if manifest is None and job.plan.min_nodes == job.plan.max_nodes:
            job = job.with_plan(**Options(nodes=nodes).plan_changes())
        plan = job.plan
        if not plan.min_nodes <= nodes <= plan.max_nodes:
            room = f"{plan.min_nodes} to {plan.max_nodes}".removesuffix(f" to {plan.min_nodes}")
            raise InvalidValue(
                f"{self.name} was started for {room} nodes, not {nodes}. For another size, stop "
                "it and resume it with --nodes."
            )
        job.check_size()
        if manifest and nodes != plan.nodes:
            manifest = manifest.with_more_workers(nodes - plan.nodes)
        return dataclasses.replace(job.with_plan(nodes=nodes), manifest=manifest)


@dataclass(frozen=True)
class BindMount:
    host_path: str
    path: str
    """Absolute, or relative to the working folder."""
    read_only: bool = False
    propagation: str | None = None


@dataclass(frozen=True)
class Requirements:
    """What an experiment config asks of the nodes. Each backend meets what it can."""

    slots: int
    has_rank_per_slot: bool
    is_single_node: bool
    bind_mounts: list[BindMount]
    checkpoint_folder: str | None
    """A folder of the host to which the final checkpoints are copied."""
    image: str | None
    is_image_outdated: bool
    always_pull_image: bool
    shm_bytes: int | None
    capabilities: dict[str, list[str]]
    pod_patch: Json
    unused_keys: list[str]
    """The config's keys that have no effect anywhere."""
    unused_keys_without_container: list[str]
    """The same, with the keys that only have an effect on a container."""


@dataclass(frozen=True)
class Submission:
    """A job on its way to a backend, with what it needs and is never stored in job.json."""

    job: Job
    secret_variables: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    secret_objects: dict[str, dict[str, str]] = field(default_factory=dict)
    """A manifest's Secrets, by name and key, in base64."""
    companions: list[Json] = field(default_factory=list)
    """A manifest's objects other than its jobs."""
    requirements: Requirements | None = None
    call: dict[str, bytes] = field(default_factory=dict)
    """The files that hold a function and its arguments."""
    warm_start: Any = None
    """The folder, in any store, of a checkpoint to copy into the run."""
    detach: bool = True
    """If False, a job on this machine is killed when the submitting process ends."""

    def with_job(self, **changes: Any) -> "Submission":
        return dataclasses.replace(self, job=dataclasses.replace(self.job, **changes))

    def with_plan(self, **changes: Any) -> "Submission":
        return dataclasses.replace(self, job=self.job.with_plan(**changes))

    def with_notes(self, *notes: str) -> "Submission":
        return dataclasses.replace(self, notes=[*self.notes, *notes])

    def secret_texts(self) -> list[str]:
        encoded = [value for secret in self.secret_objects.values() for value in secret.values()]
        decoded = [base64.b64decode(value).decode(errors="replace") for value in encoded]
        return [*encoded, *decoded, *self.secret_variables.values()]
