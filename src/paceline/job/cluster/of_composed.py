"""A script, a config or a function on a cluster: the launcher's pods, on a stock image."""

import dataclasses
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from paceline import plan as names
from paceline.errors import InvalidValue
from paceline.job.cluster.launch import (
    KEPT_SECONDS,
    Json,
    Launch,
    as_stage,
    holder,
    name_for_launch,
    queued,
    secret_entry,
)
from paceline.job.cluster.of_data import packages_for_data, with_room_for_data
from paceline.job.cluster.pod_patch import patched
from paceline.job.cluster.settings import Settings
from paceline.job.cluster.template import with_settings
from paceline.job.config_pods import pod_patches
from paceline.job.experiment_schema import stored_config
from paceline.job.job import Job
from paceline.job.kubeflow import MAIN_CONTAINER
from paceline.job.launcher_job import launcher_job
from paceline.job.quantity import amount, gpus
from paceline.plan import Shipped


def ranks_for_a_pod(settings: Settings, kind: str = "auto") -> int:
    """One for each GPU or, without any, for each whole CPU that a pod may use."""
    resources = _resources(settings)
    if kind != "cpu" and (count := settings.gpus or gpus(resources)):
        return count
    if kind == "gpu":
        raise InvalidValue("--nproc gpu needs pods that have GPUs. Add --gpus N.")
    return int(amount(resources, "cpu")) or 1


def sized(job: Job, settings: Settings) -> Job:
    plan = dataclasses.replace(job.plan, nproc=ranks_for_a_pod(settings))
    job = dataclasses.replace(job, plan=plan)
    job.check_size()
    return job


def shipped(job: Job, settings: Settings) -> Job:
    """The code and the working folder lie to each other as here, so relative paths still hold."""
    program, workdir = job.plan.program, Path(job.plan.workdir).resolve()
    code = Path(job.source.code or workdir)
    top = Path(os.path.commonpath([code, workdir]))

    def in_pod(path: Path) -> str:
        return str(Path(names.WORK_FOLDER, "code", path.relative_to(top)))

    target = program.target
    if script := script_of(job):
        if not script.is_relative_to(code):
            raise InvalidValue(f"{script} is outside {code}, which is sent. Give it as CONTEXT.")
        target = in_pod(script)
    for entry in (
        each for each in settings.pip if each.endswith((".txt", ".whl")) and ":" not in each
    ):
        path = (workdir / entry).resolve()
        if not Path(entry).is_absolute() and not (path.is_file() and path.is_relative_to(code)):
            raise InvalidValue(f"--pip {entry} is no file in {code}, which is sent. Put it there.")
    # By PYTHONPATH, or an editable install.
    importable = (
        Path(entry).resolve() for entry in sys.path[1:] if not entry.startswith(sys.prefix)
    )
    python_path = [in_pod(path) for path in importable if path.is_relative_to(code)]
    pip = [*settings.pip, *packages_for_data(job.plan)]
    layout = Shipped(in_pod(code), in_pod(workdir), target, pip, python_path)
    search = job.plan.search and dataclasses.replace(
        job.plan.search, lanes=job.plan.search.most_at_once
    )
    return dataclasses.replace(
        job, plan=dataclasses.replace(job.plan, shipped=layout, search=search)
    )


def script_of(job: Job) -> Path | None:
    """The file that must be among the code. A config's entrypoint may name one in the image."""
    path = Path(job.plan.workdir, job.plan.program.target)
    is_command = job.plan.program.kind == "command" and job.plan.program.target != job.source.target
    if job.plan.experiment or job.plan.program.kind == "module" or is_command:
        return None
    return path.parent.resolve() / path.name


def launch_of_composed(
    job: Job,
    settings: Settings,
    payload: dict[str, bytes],
    variables: Mapping[str, str],
    secrets: Mapping[str, str],
) -> Launch:
    """`variables` and `secrets` include what the pods need to reach the store."""
    plan, claim = job.plan, settings.claim
    store = str(Path(names.CLAIM_FOLDER, claim[1])) if claim else (settings.store or "").rstrip("/")
    env = {**_threads(job, settings), **variables, **job.source.env}
    env[names.RUN_FOLDER_VARIABLE] = f"{store}/runs/{job.name}"
    resource = launcher_job(job.name, plan, env, sorted(secrets))
    volumes: dict[str, Json] = {
        names.PAYLOAD_FOLDER: {"configMap": {"name": name_for_launch(job)}},
        names.WORK_FOLDER: {"emptyDir": {}},
        **(
            {names.CLAIM_FOLDER: {"persistentVolumeClaim": {"claimName": claim[0]}}}
            if claim
            else {}
        ),
    }
    named = {f"paceline-{Path(path).name}": path for path in volumes}
    container = {
        "command": ["python3", f"{names.PAYLOAD_FOLDER}/boot.py", names.WORK_FOLDER],
        "env": [secret_entry(job, name) for name in secrets],
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in named.items()],
    }
    added = {
        "containers": [container],
        "volumes": [{"name": name, **volumes[path]} for name, path in named.items()],
    }
    spec, worker = resource["spec"], resource["spec"]["pytorchReplicaSpecs"]["Worker"]
    template = patched(worker["template"], {"spec": added})
    for patch in (
        pod_patches(stored_config(plan), plan.as_run_here().workdir) if plan.experiment else ()
    ):
        template = patched(template, patch)
    if plan.search and not _resources(settings):  # so that the scheduler knows how many lanes fit
        template = patched({"spec": {"containers": [_asking_for(plan.nproc)]}}, template)
    worker["template"] = with_room_for_data(with_settings(template, settings, MAIN_CONTAINER), plan)
    spec["runPolicy"]["ttlSecondsAfterFinished"] = KEPT_SECONDS
    if plan.min_nodes < plan.max_nodes:  # a pod that was never scheduled must not hold up the end
        spec["elasticPolicy"] = {"minReplicas": plan.min_nodes, "maxReplicas": plan.max_nodes}
    owned = [holder("ConfigMap", job, payload)]
    if secrets:
        owned.append(holder("Secret", job, {k: os.fsencode(v) for k, v in secrets.items()}))
    return Launch([as_stage(queued(resource, settings.queue), job, 0)], owned)


def _asking_for(cpus: int) -> Json:
    return {"name": MAIN_CONTAINER, "resources": {"requests": {"cpu": str(cpus)}}}


def _resources(settings: Settings) -> Json:
    bare = {"spec": {"containers": [{"name": MAIN_CONTAINER}]}}
    main = with_settings(bare, settings, MAIN_CONTAINER)["spec"]["containers"][0]
    return dict(main.get("resources", {}))


def _threads(job: Job, settings: Settings) -> dict[str, str]:
    """torch would count the host's cores, and be throttled."""
    cpus = amount(_resources(settings), "cpu")
    return {"OMP_NUM_THREADS": str(max(int(cpus) // job.plan.nproc, 1))} if cpus else {}
