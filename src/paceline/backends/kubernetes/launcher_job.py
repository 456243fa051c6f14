"""The PyTorchJob of a script, a config or a function. Each of its pods runs the launcher."""

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from paceline.backends.kubernetes.request import (
    KEPT_SECONDS,
    Launch,
    as_stage,
    holder,
    name_for_launch,
    queued,
    secret_entry,
)
from paceline.backends.kubernetes.settings import DEFAULT_IMAGE, Settings, with_settings
from paceline.common.records import Json
from paceline.common.redaction import SECRETS_VARIABLE
from paceline.errors import InvalidValue
from paceline.frontends.determined.environment import pod_patches
from paceline.frontends.determined.schema import stored_config
from paceline.job import plan as names
from paceline.job.plan import (
    POD_ADDRESS_VARIABLE,
    POD_INDEX_VARIABLE,
    POD_NAME_VARIABLE,
    CodeLayout,
    Plan,
)
from paceline.job.spec import Job
from paceline.kubeflow.names import ISTIO_OPT_OUT, MAIN_CONTAINER
from paceline.kubeflow.patch import patched
from paceline.kubeflow.pods import REPLICA_INDEX_LABEL
from paceline.kubeflow.quantity import amount, gpus
from paceline.kubeflow.reconcile import FREE_PREEMPTION_ANNOTATION

# The launcher's budget should be what ends a job. This limit is for pods that never get that far.
_POD_FAILURES_BEYOND_BUDGET = 5
_SECONDS_FOR_THE_LAUNCHER_TO_LEAVE = 10
_OWN_FIELDS = {
    POD_NAME_VARIABLE: "metadata.name",
    POD_INDEX_VARIABLE: f"metadata.labels['{REPLICA_INDEX_LABEL}']",
    POD_ADDRESS_VARIABLE: "status.podIP",
}


def launcher_job(
    name: str, plan: Plan, env: Mapping[str, str], secrets: Sequence[str]
) -> dict[str, Any]:
    """Workers only, since Kubeflow would count the job a success once a Master exits."""
    values = {**env, **({SECRETS_VARIABLE: ",".join(secrets)} if secrets else {})}
    container = {
        "name": MAIN_CONTAINER,
        "image": DEFAULT_IMAGE,
        "command": ["python", "-m", "paceline.launch"],
        "env": [
            # Kubernetes would expand $(NAME), and turn $$ into $.
            *({"name": key, "value": value.replace("$", "$$")} for key, value in values.items()),
            *(
                {"name": key, "valueFrom": {"fieldRef": {"fieldPath": path}}}
                for key, path in _OWN_FIELDS.items()
            ),
        ],
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    template = {
        "metadata": {"labels": {ISTIO_OPT_OUT: "false"}, "annotations": {ISTIO_OPT_OUT: "false"}},
        "spec": {
            "containers": [container],
            "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
            "terminationGracePeriodSeconds": plan.grace_seconds
            + _SECONDS_FOR_THE_LAUNCHER_TO_LEAVE,
        },
    }
    worker = {"replicas": plan.pod_count, "restartPolicy": "ExitCode", "template": template}
    limit = plan.most_pods * (plan.max_restarts + _POD_FAILURES_BEYOND_BUDGET)
    return {
        "apiVersion": "kubeflow.org/v1",
        "kind": "PyTorchJob",
        "metadata": {"name": name, "annotations": {FREE_PREEMPTION_ANNOTATION: "true"}},
        "spec": {
            "nprocPerNode": str(plan.nproc),
            "pytorchReplicaSpecs": {"Worker": worker},
            "runPolicy": {"backoffLimit": limit},
        },
    }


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
    layout = CodeLayout(in_pod(code), in_pod(workdir), target, pip, python_path)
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


def with_room_for_data(template: Json, plan: Plan) -> Json:
    """A path that lies in no volume, such as a claim, gets an emptyDir."""
    main = next(each for each in template["spec"]["containers"] if each["name"] == MAIN_CONTAINER)
    mounted = [mount["mountPath"] for mount in main["volumeMounts"]]
    for wish in plan.data:
        if wish.source.startswith("/"):
            raise InvalidValue(
                f"pods cannot read {wish.source}, which is on this machine. Store it by `paceline "
                f"data push NAME {wish.source}`, and write --data NAME:{wish.path}."
            )
        path, name = PurePosixPath(wish.path), f"paceline-data-{wish.index}"
        if path.is_absolute() and not any(map(path.is_relative_to, mounted)):
            container = {"volumeMounts": [{"name": name, "mountPath": wish.path}]}
            added = {"containers": [container], "volumes": [{"name": name, "emptyDir": {}}]}
            template = patched(template, {"spec": added})
    return template


def packages_for_data(plan: Plan) -> list[str]:
    return ["huggingface_hub"] if plan.reads_from("hf") else []
