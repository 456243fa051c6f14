"""The PyTorchJob resource. Fields that no rule of ours reads are kept as they come."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from paceline.kubeflow.names import MAIN_CONTAINER

RESTART_TOGETHER_ANNOTATION = "paceline/restart-together"

ReplicaType = Literal["Master", "Worker"]
RestartPolicy = Literal["Always", "OnFailure", "Never", "ExitCode"]


class Model(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="allow", frozen=True)

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)

    @property
    def others(self) -> dict[str, Any]:
        return self.model_extra or {}


class Metadata(Model):
    name: str = ""
    namespace: str = "default"
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)


class EnvVar(Model):
    name: str
    value: str = ""
    value_from: dict[str, Any] | None = None


class Port(Model):
    name: str | None = None
    container_port: int


class VolumeMount(Model):
    name: str
    mount_path: str
    sub_path: str = ""
    sub_path_expr: str = ""
    read_only: bool = False


class Container(Model):
    name: str
    image: str = ""
    command: list[str] = Field(default_factory=list)
    args: list[str] = Field(default_factory=list)
    working_dir: str = ""
    env: list[EnvVar] = Field(default_factory=list)
    env_from: list[dict[str, Any]] = Field(default_factory=list)
    ports: list[Port] = Field(default_factory=list)
    volume_mounts: list[VolumeMount] = Field(default_factory=list)
    resources: dict[str, Any] = Field(default_factory=dict)
    restart_policy: str | None = None
    """`Always` makes an init container a sidecar."""


class Volume(Model):
    name: str

    @property
    def source(self) -> tuple[str, dict[str, Any]]:
        return next(iter(self.others.items()), ("emptyDir", {}))


class PodSpec(Model):
    containers: list[Container]
    init_containers: list[Container] = Field(default_factory=list)
    volumes: list[Volume] = Field(default_factory=list)
    restart_policy: str = "Always"
    termination_grace_period_seconds: int = 30

    @property
    def main(self) -> Container:
        return next((c for c in self.containers if c.name == MAIN_CONTAINER), self.containers[0])


class PodTemplate(Model):
    metadata: Metadata = Metadata()
    spec: PodSpec


class ReplicaSpec(Model):
    replicas: int = 1
    restart_policy: RestartPolicy = "OnFailure"
    template: PodTemplate


class ElasticPolicy(Model):
    min_replicas: int | None = None
    max_replicas: int | None = None
    max_restarts: int | None = None
    n_proc_per_node: int | None = None
    rdzv_backend: str = "c10d"
    rdzv_host: str | None = None
    rdzv_port: int | None = None
    rdzv_id: str | None = None
    rdzv_conf: list[dict[str, str]] = Field(default_factory=list)
    standalone: bool = False


class RunPolicy(Model):
    clean_pod_policy: str = "None"
    backoff_limit: int | None = None
    active_deadline_seconds: int | None = None
    ttl_seconds_after_finished: int | None = None
    suspend: bool = False


class JobSpec(Model):
    pytorch_replica_specs: dict[ReplicaType, ReplicaSpec]
    nproc_per_node: str | None = None
    elastic_policy: ElasticPolicy | None = None
    run_policy: RunPolicy = RunPolicy()


class PyTorchJob(Model):
    api_version: Literal["kubeflow.org/v1"]
    kind: Literal["PyTorchJob"]
    metadata: Metadata
    spec: JobSpec

    @property
    def replica_specs(self) -> dict[ReplicaType, ReplicaSpec]:
        """Master first."""
        return dict(sorted(self.spec.pytorch_replica_specs.items()))

    @property
    def restarts_together(self) -> bool:
        return self.metadata.annotations.get(RESTART_TOGETHER_ANNOTATION) == "true"

    @property
    def pod_count(self) -> int:
        return sum(replica.replicas for replica in self.replica_specs.values())

    @property
    def nproc_per_node(self) -> str:
        older = self.spec.elastic_policy and self.spec.elastic_policy.n_proc_per_node
        return self.spec.nproc_per_node or str(older or "auto")

    @property
    def elastic_range(self) -> tuple[int, int] | None:
        if (policy := self.spec.elastic_policy) is None:
            return None
        fewest = policy.min_replicas or policy.max_replicas or self.replica_specs["Worker"].replicas
        return fewest, policy.max_replicas or fewest


class BatchSpec(Model):
    template: PodTemplate
    completions: int | None = None
    parallelism: int = 1
    completion_mode: str = "NonIndexed"
    backoff_limit: int = 6
    active_deadline_seconds: int | None = None


class BatchJob(Model):
    metadata: Metadata
    spec: BatchSpec
