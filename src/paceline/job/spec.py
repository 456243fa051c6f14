"""The Job that every front door produces: a PyTorchJob, plus the code that it runs."""

import base64
import dataclasses
from dataclasses import dataclass, field
from typing import Any

from paceline.common.determined import batch_size_problem
from paceline.common.records import from_json, to_json
from paceline.errors import InvalidValue
from paceline.job.options import MAX_RANKS, Options
from paceline.job.plan import Plan
from paceline.kubeflow.pods import Stage, stage_of


@dataclass(frozen=True)
class Origin:
    """What the job was made from."""

    target: str
    code: str | None
    """The folder that is snapshotted."""
    env: dict[str, str] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)
    """Names of variables whose values are never stored."""
    withheld: list[str] = field(default_factory=list)
    """Files that stay out of the snapshot, because they hold secrets."""
    includes: list[str] = field(default_factory=list)
    """Files and folders from elsewhere, which go to the top of the snapshot."""
    inherited: dict[str, str] | None = None
    """A salted digest of each environment variable that bears on a local run."""


@dataclass(frozen=True)
class Mount:
    host: str
    pod: str


@dataclass(frozen=True)
class UserManifest:
    """A user's own jobs. They keep Kubeflow's rules and their commands, and get no launcher."""

    jobs: list[dict[str, Any]]
    config_maps: dict[str, dict[str, str]] = field(default_factory=dict)
    """Values are in base64."""
    others: list[str] = field(default_factory=list)
    """The file's objects that have no part in a local run, as `Kind name`."""
    mounts: list[Mount] = field(default_factory=list)
    entrypoint: list[str] = field(default_factory=list)
    nproc: int | None = None
    digest: str = ""
    """Of the jobs as the file had them, to tell whether it has changed."""


@dataclass(frozen=True)
class Placement:
    """Of a job on a cluster."""

    id: str
    """Tells its objects from those of another run of the same name."""
    created: float
    settings: dict[str, Any] = field(default_factory=dict)
    kind: str = "PyTorchJob"
    """Or Job, where no PyTorchJob is served."""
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
    """As the user wrote it, or named the script. The run answers to that too."""

    def to_json(self) -> dict[str, Any]:
        return to_json(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Job":
        return from_json(cls, data)

    def resources(self) -> list[dict[str, Any]]:
        if self.manifest:
            return self.manifest.jobs
        from paceline.backends.kubernetes.launcher_job import launcher_job

        return [launcher_job(self.name, self.plan, self.source.env, self.source.secrets)]

    def stages(self) -> list[Stage]:
        return [stage_of(resource, self.plan.suspended) for resource in self.resources()]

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
        plan = dataclasses.replace(self.plan, suspended=True, interrupted=interrupted)
        return dataclasses.replace(self, plan=plan)

    def scaled(self, nodes: int) -> "Job":
        """A manifest, and a job with MIN:MAX, stay within their range."""
        plan, manifest = self.plan, self.manifest
        if plan.search:
            raise InvalidValue(
                f"{self.name} is a search. Stop it, and resume it with --config "
                "searcher.max_concurrent_trials=N."
            )
        if manifest is None and plan.min_nodes == plan.max_nodes:
            plan = dataclasses.replace(plan, **Options(nodes=nodes).plan_changes())
        if not plan.min_nodes <= nodes <= plan.max_nodes:
            room = f"{plan.min_nodes} to {plan.max_nodes}".removesuffix(f" to {plan.min_nodes}")
            raise InvalidValue(
                f"{self.name} was started for {room} nodes, not {nodes}. For another size, stop "
                "it and resume it with --nodes."
            )
        dataclasses.replace(self, plan=plan).check_size()
        if manifest and nodes != plan.nodes:
            manifest = from_json(UserManifest, to_json(manifest))  # a deep copy
            worker = manifest.jobs[-1]["spec"]["pytorchReplicaSpecs"]["Worker"]
            worker["replicas"] = worker.get("replicas", 1) + nodes - plan.nodes
        return dataclasses.replace(
            self, plan=dataclasses.replace(plan, nodes=nodes), manifest=manifest
        )


@dataclass(frozen=True)
class Submission:
    """A job, and what goes with it but is never stored."""

    job: Job
    secret_variables: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    secret_objects: dict[str, dict[str, str]] = field(default_factory=dict)
    """A manifest's Secrets, by name and key, in base64."""
    companions: list[dict[str, Any]] = field(default_factory=list)
    """A manifest's objects other than its jobs, for a cluster."""
    call: dict[str, bytes] = field(default_factory=dict)
    """The files that hold a function and its arguments."""
    warm_start: Any = None
    """The folder, in any store, of a checkpoint to copy into the run."""

    def with_job(self, **changes: Any) -> "Submission":
        return dataclasses.replace(self, job=dataclasses.replace(self.job, **changes))

    def secret_texts(self) -> list[str]:
        encoded = [value for secret in self.secret_objects.values() for value in secret.values()]
        decoded = [base64.b64decode(value).decode(errors="replace") for value in encoded]
        return [*encoded, *decoded, *self.secret_variables.values()]
