"""Where a run goes: its settings from a call's arguments, and what they change in its job."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from paceline.backends.kubernetes.launcher_job import ranks_for_a_pod, sized
from paceline.backends.kubernetes.request import namespace_of
from paceline.backends.kubernetes.settings import Settings
from paceline.client.lookup import is_remote
from paceline.client.profile import settings_from
from paceline.common.console import tell
from paceline.common.hardware import gpu_devices, usable_cores
from paceline.errors import InvalidType, InvalidValue, did_you_mean
from paceline.frontends.determined.schema import stored_config
from paceline.job.cluster import of_config
from paceline.job.options import Options
from paceline.job.spec import Job, Submission

_BACKENDS = ("local", "k8s")
_KEYWORDS = {"kube_context" if key == "context" else key: key for key in Settings.model_fields}


def settings_for(
    on: str | None,
    store: object,
    profile: str | None,
    cluster: Mapping[str, Any],
    base: Settings | None = None,
) -> Settings:
    """A `store` that is a folder is this machine's, and no setting."""
    if on is not None and on not in _BACKENDS:
        raise InvalidValue(f"--on is '{on}'. Give local or k8s.")
    if stray := next((key for key in cluster if key not in _KEYWORDS), None):
        raise InvalidType(f"there is no option '{stray}'.{did_you_mean(stray, _KEYWORDS)}")
    is_mistyped_url = re.match(r"(s3|claim|pvc|gs):", str(store), re.IGNORECASE)  # to be refused
    is_url = is_remote(store) or is_mistyped_url
    given = {_KEYWORDS[key]: value for key, value in cluster.items()}
    return settings_from({**given, "on": on, "store": store if is_url else None}, profile, base)


def ranks_on_a_node(nproc: int | str | None, settings: Settings) -> int | None:
    """`auto` is one for each GPU, or else for each CPU, as under torchrun."""
    if not isinstance(nproc, str) or re.fullmatch(r"-?[0-9]{1,9}", nproc):
        return int(nproc) if isinstance(nproc, str) else nproc
    if nproc not in ("auto", "gpu", "cpu"):
        raise InvalidValue(f"--nproc is '{nproc}'. Give a whole number, auto, gpu or cpu.")
    if settings.on == "k8s":
        return ranks_for_a_pod(settings, nproc)
    if nproc != "cpu" and (devices := gpu_devices()):
        return len(devices)
    if nproc == "gpu":
        raise InvalidValue("--nproc gpu needs a GPU, and none is visible. Give auto, or a number.")
    return usable_cores()


def note_unused(cluster: Mapping[str, Any]) -> None:
    if given := [key for key, value in cluster.items() if value is not None]:
        tell(f"these options are for --on k8s, and have no effect here: {', '.join(given)}.")


def for_manifest(settings: Settings, cluster: Mapping[str, Any]) -> Settings:
    """It has its own image and resources. A flag overrides them, but a profile does not."""
    own = ("image", "gpus", "cpu", "memory")
    return settings.updated(**{key: None for key in own if cluster.get(key) is None})


def for_cluster(
    submission: Submission, options: Options, settings: Settings, cluster: Mapping[str, Any]
) -> tuple[Submission, Settings]:
    """For a new run. A resume keeps its size."""
    job, notes = submission.job, list(submission.notes)
    settings = with_wishes_of(job, settings, cluster, notes)
    if job.manifest:
        if options.mounts or options.entrypoint:
            notes.append(
                "--mount and --entrypoint have no effect on a cluster, which has the image."
            )
    elif job.plan.experiment:
        if ignored := stored_config(job.plan).keys_without_effect():
            notes.append(f"these keys have no effect here: {', '.join(ignored)}.")
        if options.nproc is None and options.nodes is None:
            job, settings = of_config.spread(job, settings, notes)
    elif options.nproc is None and job.plan.rank_variables:
        job = sized(job, settings)
    if not (job.manifest or job.plan.experiment):
        notes += notes_on_gpus(job, settings)
    return dataclasses.replace(submission, job=job, notes=notes), settings


def with_wishes_of(
    job: Job, settings: Settings, cluster: Mapping[str, Any], notes: list[str]
) -> Settings:
    """What a manifest or a config says of its pods comes after flags, and before a profile."""
    if job.manifest:
        settings, named = for_manifest(settings, cluster), namespace_of(job)
        is_named = named and not cluster.get("namespace")
        return settings.updated(namespace=named) if is_named else settings
    if job.plan.experiment and not cluster.get("image"):
        return of_config.with_image(job, settings, notes)
    return settings


def notes_on_gpus(job: Job, settings: Settings) -> list[str]:
    if settings.gpus and job.plan.rank_variables and settings.gpus != job.plan.nproc:
        return [f"each pod has {settings.gpus} GPUs and {job.plan.nproc} ranks. See --nproc."]
    return []
