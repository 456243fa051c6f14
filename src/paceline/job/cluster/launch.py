"""The objects of one launch of a run, and the labels that tie them to it."""

import base64
from dataclasses import dataclass, field
from typing import Any

from paceline.job.cluster.pod_patch import patched
from paceline.job.job import Job
from paceline.job.render.indexed_job import as_indexed_job
from paceline.job.resource import PyTorchJob

Json = dict[str, Any]

RUN_LABEL, ID_LABEL = "paceline/run", "paceline/id"
LAUNCH_LABEL, STAGE_LABEL = "paceline/launch", "paceline/stage"
KEPT_SECONDS = 7 * 24 * 3600
"""A finished job, with its code and its Secret."""
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


@dataclass(frozen=True)
class Launch:
    jobs: list[Json]
    """In the order in which they run."""
    owned: list[Json]
    """These go when the last job goes."""
    lasting: list[Json] = field(default_factory=list)
    """A manifest's own claims and other objects, which outlive the run."""
    notes: list[str] = field(default_factory=list)

    @property
    def objects(self) -> list[Json]:
        return [*self.lasting, *self.owned, *self.jobs]

    def without_operator(self) -> "Launch":
        """With an Indexed Job and its service in place of each PyTorchJob."""
        jobs, owned, notes = [], list(self.owned), list(self.notes)
        for job in self.jobs:
            if job["kind"] == "PyTorchJob":
                converted = as_indexed_job(PyTorchJob.model_validate(job))
                service, job = converted.objects
                owned.append(labelled(service, job["metadata"]["labels"]))
                notes += converted.notes
            jobs.append(job)
        return Launch(jobs, owned, self.lasting, notes)


def labels_of(job: Job) -> dict[str, str]:
    assert job.cluster is not None
    return {RUN_LABEL: job.name, ID_LABEL: job.cluster.id, LAUNCH_LABEL: str(job.plan.launch)}


def name_for_launch(job: Job) -> str:
    """Of its ConfigMap and Secret. Those of the launch before may not be gone yet."""
    return f"{job.name}-launch-{job.plan.launch}"


def labelled(data: Json, labels: dict[str, str]) -> Json:
    metadata = data.get("metadata", {})
    return {**data, "metadata": {**metadata, "labels": {**metadata.get("labels", {}), **labels}}}


def templates_of(job: Json) -> list[Json]:
    if job["kind"] == "Job":
        return [job["spec"]["template"]]
    return [replica["template"] for replica in job["spec"]["pytorchReplicaSpecs"].values()]


def as_stage(resource: Json, job: Job, index: int) -> Json:
    """Changes `resource`, which must be the caller's own copy."""
    labels = {**labels_of(job), STAGE_LABEL: str(index)}
    for template in templates_of(resource):
        template.update(labelled(template, labels))
    return labelled(resource, labels)


def queued(resource: Json, queue: str | None) -> Json:
    """Kueue starts a job by turning `suspend` off."""
    if queue is None:
        return resource
    held = {"suspend": True}
    spec = held if resource["kind"] == "Job" else {"runPolicy": held}
    return labelled(patched(resource, {"spec": spec}), {QUEUE_LABEL: queue})


def holder(kind: str, job: Job, contents: dict[str, bytes]) -> Json:
    """The launch's ConfigMap or Secret."""
    encoded = {key: base64.b64encode(data).decode() for key, data in contents.items()}
    return {
        "apiVersion": "v1",
        "kind": kind,
        "metadata": {"name": name_for_launch(job), "labels": labels_of(job)},
        "immutable": True,
        "data" if kind == "Secret" else "binaryData": encoded,
    }


def secret_entry(job: Job, variable: str) -> Json:
    reference = {"name": name_for_launch(job), "key": variable}
    return {"name": variable, "valueFrom": {"secretKeyRef": reference}}
