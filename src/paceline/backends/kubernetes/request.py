"""The Kubernetes objects of one launch, and the labels that tie them to its run."""

import base64
import copy
import os
from dataclasses import dataclass, field

from paceline.backends.kubernetes.settings import Settings, with_registry, with_settings
from paceline.common.records import Json
from paceline.job.spec import Job, Submission
from paceline.kubeflow.convert import as_indexed_job, renamed, with_texts
from paceline.kubeflow.manifest import INLINE_SECRETS
from paceline.kubeflow.model import PyTorchJob
from paceline.kubeflow.names import main_container
from paceline.kubeflow.patch import patched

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


def launch_of_manifest(submission: Submission, settings: Settings) -> Launch:
    job = submission.job
    assert job.manifest is not None
    resources, jobs, notes = job.manifest.jobs, [], []
    for index, resource in enumerate(copy.deepcopy(resources)):
        is_last = index == len(resources) - 1
        resource = renamed(resource, job.name if is_last else f"{job.name}-step-{index + 1}")
        own = resource["spec"].get("runPolicy", resource["spec"])
        own.pop("suspend", None)  # a run that is suspended sends nothing
        if own.get("ttlSecondsAfterFinished", KEPT_SECONDS) < KEPT_SECONDS:
            own["ttlSecondsAfterFinished"] = KEPT_SECONDS
            notes = ["ttlSecondsAfterFinished is raised to a week, so that the outcome is seen."]
        for template in templates_of(resource):
            template.update(_with_variables(template, job))
        resource = with_settings_applied(_without_namespace(resource), settings, is_last)
        jobs.append(as_stage(resource, job, index))
    inline = submission.secret_objects.get(INLINE_SECRETS, {})
    secrets = {
        **{key: base64.b64decode(value) for key, value in inline.items()},
        **{name: os.fsencode(value) for name, value in submission.secret_variables.items()},
    }
    lasting = [_with_registry(_without_namespace(each), settings) for each in submission.companions]
    return Launch(jobs, [holder("Secret", job, secrets)] if secrets else [], lasting, notes)


def with_settings_applied(data: Json, settings: Settings, is_last: bool) -> Json:
    """Any object of a manifest. Changes a job, which must be the caller's own copy."""
    if (data["apiVersion"], data["kind"]) != ("batch/v1", "Job") and data["kind"] != "PyTorchJob":
        return _with_registry(data, settings)
    if not is_last:  # a step such as a download needs no GPUs, and may need its own image
        settings = settings.updated(image=None, gpus=None, cpu=None, memory=None)
    for template in templates_of(data):
        template.update(with_settings(template, settings, main_container(template)))
    return queued(data, settings.queue)


def namespace_of(job: Job) -> str | None:
    """The one that a manifest names."""
    name = job.manifest.jobs[-1]["metadata"].get("namespace") if job.manifest else None
    return str(name) if name else None


def _with_variables(template: Json, job: Job) -> Json:
    main = main_container(template)
    env = [
        *({"name": k, "value": v.replace("$", "$$")} for k, v in job.source.env.items()),
        *(secret_entry(job, name) for name in job.source.secrets),
    ]
    if env:
        template = patched(template, {"spec": {"containers": [{"name": main, "env": env}]}})
    own: Json = with_texts(
        template, lambda text: name_for_launch(job) if text == INLINE_SECRETS else text
    )
    return own


def _without_namespace(data: Json) -> Json:
    return {**data, "metadata": {k: v for k, v in data["metadata"].items() if k != "namespace"}}


def _with_registry(data: Json, settings: Settings) -> Json:
    """For a Pod, and for what has a template of one, such as the Deployment of an etcd."""
    spec = data.get("spec")
    if not isinstance(spec, dict):
        return data
    if "containers" in spec:
        return with_registry(data, settings.registry)
    nested = spec.keys() & {"template", "jobTemplate"}
    return {
        **data,
        "spec": {**spec, **{key: _with_registry(spec[key], settings) for key in nested}},
    }
