"""The PyTorchJob resource. Fields that no rule of ours reads are kept as they come."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

MAIN_CONTAINER = "pytorch"

ReplicaType = Literal["Master", "Worker"]
RestartPolicy = Literal["Always", "OnFailure", "Never", "ExitCode"]


class Part(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="allow", frozen=True)

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)


class Metadata(Part):
    name: str = ""
    namespace: str = "default"
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)


class EnvVar(Part):
    name: str
    value: str = ""
    value_from: dict[str, Any] | None = None


class Port(Part):
    name: str | None = None
    container_port: int


class Container(Part):
    name: str
    command: list[str] = Field(default_factory=list)
    args: list[str] = Field(default_factory=list)
    env: list[EnvVar] = Field(default_factory=list)
    ports: list[Port] = Field(default_factory=list)


class PodSpec(Part):
    containers: list[Container]
    termination_grace_period_seconds: int = 30

    @property
    def main(self) -> Container:
        return next(container for container in self.containers if container.name == MAIN_CONTAINER)


class PodTemplate(Part):
    metadata: Metadata = Metadata()
    spec: PodSpec


class ReplicaSpec(Part):
    replicas: int = 1
    restart_policy: RestartPolicy = "OnFailure"
    template: PodTemplate


class RunPolicy(Part):
    backoff_limit: int | None = None
    suspend: bool = False


class JobSpec(Part):
    pytorch_replica_specs: dict[ReplicaType, ReplicaSpec]
    nproc_per_node: str | None = None
    run_policy: RunPolicy = RunPolicy()


class PyTorchJob(Part):
    api_version: Literal["kubeflow.org/v1"]
    kind: Literal["PyTorchJob"]
    metadata: Metadata
    spec: JobSpec

    @property
    def replica_specs(self) -> dict[ReplicaType, ReplicaSpec]:
        """Master first."""
        return dict(sorted(self.spec.pytorch_replica_specs.items()))
