"""A user's manifest on a cluster: its own objects, with the run's name, labels and settings."""

import base64
import copy
import os

from paceline.job.cluster.launch import (
    KEPT_SECONDS,
    Json,
    Launch,
    as_stage,
    holder,
    name_for_launch,
    queued,
    secret_entry,
    templates_of,
)
from paceline.job.cluster.pod_patch import patched
from paceline.job.cluster.settings import Settings
from paceline.job.cluster.template import with_registry, with_settings
from paceline.job.job import Composed, Job
from paceline.job.kubeflow import main_container
from paceline.job.manifest.reading import INLINE_SECRETS
from paceline.job.render.rendered import renamed, with_texts


def launch_of_manifest(composed: Composed, settings: Settings) -> Launch:
    job = composed.job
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
    inline = composed.secret_objects.get(INLINE_SECRETS, {})
    secrets = {
        **{key: base64.b64decode(value) for key, value in inline.items()},
        **{name: os.fsencode(value) for name, value in composed.secret_variables.items()},
    }
    lasting = [_with_registry(_without_namespace(each), settings) for each in composed.companions]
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
