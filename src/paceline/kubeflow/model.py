"""Pydantic models of a PyTorchJob and a batch Job. Undeclared fields pass through unchanged."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from paceline.kubeflow.names import MAIN_CONTAINER

RESTART_TOGETHER_ANNOTATION = "paceline/restart-together"

ReplicaType = Literal["Master", "Worker"]
RestartPolicy = Literal["Always", "OnFailure", "Never", "ExitCode"]


class ApiModel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="allow", frozen=True)

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)

    @property
    def others(self) -> dict[str, Any]:
        """Return the fields that this model does not declare."""
        return self.model_extra or {}


class Metadata(ApiModel):
    name: str = ""
    namespace: str = "default"
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)


class EnvVar(ApiModel):
    name: str
    value: str = ""
    value_from: dict[str, Any] | None = None


class Port(ApiModel):
    name: str | None = None
    container_port: int


class VolumeMount(ApiModel):
    name: str
    mount_path: str
    sub_path: str = ""
    sub_path_expr: str = ""
    read_only: bool = False


class Container(ApiModel):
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


class Volume(ApiModel):
    name: str

    @property
    def source(self) -> tuple[str, dict[str, Any]]:
        """Return the volume's type, such as `configMap`, and its settings."""
        return next(iter(self.others.items()), ("emptyDir", {}))


class PodSpec(ApiModel):
    containers: list[Container]
    init_containers: list[Container] = Field(default_factory=list)
    volumes: list[Volume] = Field(default_factory=list)
    restart_policy: str = "Always"
    termination_grace_period_seconds: int = 30

    @property
    def main(self) -> Container:
        return next((c for c in self.containers if c.name == MAIN_CONTAINER), self.containers[0])


class PodTemplate(ApiModel):
    metadata: Metadata = Metadata()
    spec: PodSpec


class ReplicaSpec(ApiModel):
    replicas: int = 1
    restart_policy: RestartPolicy = "OnFailure"
    template: PodTemplate


class ElasticPolicy(ApiModel):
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


class RunPolicy(ApiModel):
    clean_pod_policy: str = "None"
    backoff_limit: int | None = None
    active_deadline_seconds: int | None = None
    ttl_seconds_after_finished: int | None = None
    suspend: bool = False


class JobSpec(ApiModel):
    pytorch_replica_specs: dict[ReplicaType, ReplicaSpec]
    nproc_per_node: str | None = None
    elastic_policy: ElasticPolicy | None = None
    run_policy: RunPolicy = RunPolicy()


class PyTorchJob(ApiModel):
    api_version: Literal["kubeflow.org/v1"]
    kind: Literal["PyTorchJob"]
    metadata: Metadata
    spec: JobSpec

    @property
    def replica_specs(self) -> dict[ReplicaType, ReplicaSpec]:
        """Return the replica specs with the Master first."""
        return dict(sorted(self.spec.pytorch_replica_specs.items()))

    @property
    def restarts_together(self) -> bool:
        return self.metadata.annotations.get(RESTART_TOGETHER_ANNOTATION) == "true"

    @property
    def pod_count(self) -> int:
        return sum(replica.replicas for replica in self.replica_specs.values())

    @property
    def nproc_per_node(self) -> str:
        deprecated = self.spec.elastic_policy and self.spec.elastic_policy.n_proc_per_node
        return self.spec.nproc_per_node or str(deprecated or "auto")

    @property
    def elastic_range(self) -> tuple[int, int] | None:
        """Return the fewest and the most Workers, or None if the job is not elastic."""
        if (policy := self.spec.elastic_policy) is None:
            return None
        fewest = policy.min_replicas or policy.max_replicas or self.replica_specs["Worker"].replicas
        return fewest, policy.max_replicas or fewest


class BatchSpec(ApiModel):
    template: PodTemplate
    completions: int | None = None
    parallelism: int = 1
    completion_mode: str = "NonIndexed"
    backoff_limit: int = 6
    active_deadline_seconds: int | None = None


class BatchJob(ApiModel):
    metadata: Metadata
    spec: BatchSpec
