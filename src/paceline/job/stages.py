"""The jobs of a run, in the order in which they run. Each is reconciled by the same rules."""

from dataclasses import dataclass
from typing import Any

from paceline.job.pods import Pod, pods
from paceline.job.resource import BatchJob, EnvVar, PyTorchJob


@dataclass(frozen=True)
class Stage:
    kind: str
    resource: PyTorchJob
    pods: list[Pod]

    @property
    def label(self) -> str:
        return f"{self.kind} {self.resource.metadata.name}"


def stage_of(data: dict[str, Any], suspend: bool) -> Stage:
    if data["kind"] == "Job":
        return _batch_stage(BatchJob.model_validate(data), suspend)
    policy = {**data["spec"].get("runPolicy", {}), "suspend": suspend}
    job = PyTorchJob.model_validate({**data, "spec": {**data["spec"], "runPolicy": policy}})
    return Stage("PyTorchJob", job, pods(job))


def _batch_stage(job: BatchJob, suspend: bool) -> Stage:
    """A batch Job ends as a PyTorchJob of Workers does, whose failed pods are replaced."""
    spec, name = job.spec, job.metadata.name
    count = max(spec.completions or spec.parallelism, 1)
    worker = {"replicas": count, "template": spec.template.to_json()}
    policy = {
        "backoffLimit": spec.backoff_limit + 1,  # Kubernetes fails past its limit, Kubeflow at it
        "activeDeadlineSeconds": spec.active_deadline_seconds,
        "suspend": suspend,
    }
    resource = PyTorchJob.model_validate(
        {
            "apiVersion": "kubeflow.org/v1",
            "kind": "PyTorchJob",
            "metadata": job.metadata.to_json(),
            "spec": {"pytorchReplicaSpecs": {"Worker": worker}, "runPolicy": policy},
        }
    )
    return Stage("Job", resource, [_batch_pod(job, f"{name}-{i}", i) for i in range(count)])


def _batch_pod(job: BatchJob, name: str, index: int) -> Pod:
    template = job.spec.template
    is_indexed = job.spec.completion_mode == "Indexed"
    added = [EnvVar(name="JOB_COMPLETION_INDEX", value=str(index))] if is_indexed else []
    containers = [c.model_copy(update={"env": [*c.env, *added]}) for c in template.spec.containers]
    index_key = {"batch.kubernetes.io/job-completion-index": str(index)} if is_indexed else {}
    return Pod(
        name=name,
        namespace=job.metadata.namespace,
        replica_type="Worker",
        index=index,
        labels={**template.metadata.labels, "job-name": job.metadata.name, **index_key},
        annotations={**template.metadata.annotations, **index_key},
        spec=template.spec.model_copy(update={"containers": containers}),
    )
