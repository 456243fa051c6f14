"""A PyTorchJob for Kubeflow Trainer v2: a TrainingRuntime that holds the pods, and a TrainJob."""

import json

from paceline.job.kubeflow import MAIN_CONTAINER
from paceline.job.render.one_template import failure_rules, one_template
from paceline.job.render.rendered import Json, Rendered, lost, metadata
from paceline.job.resource import PyTorchJob
from paceline.job.torchrun import Command

_API = "trainer.kubeflow.org/v1alpha1"
_NODE = "node"
_MASTER_PORT = "29500"
_SET_BY_TRAINER = (
    *("PET_NNODES", "PET_NPROC_PER_NODE", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT"),
)


def as_trainjob(job: PyTorchJob) -> Rendered:
    name, policy = job.metadata.name, job.spec.run_policy
    notes = lost(job, "cleanPodPolicy", "ttlSecondsAfterFinished", "schedulingPolicy", "managedBy")
    template = one_template(
        job, lambda index: f"{name}-{_NODE}-0-{index}.{name}", _SET_BY_TRAINER, notes
    )
    for container in template["spec"]["containers"]:
        if container["name"] == MAIN_CONTAINER:
            container["name"] = _NODE
        for entry in container["env"]:
            if entry["name"] == "MASTER_PORT" and "Master" in job.replica_specs:
                entry["value"] = _MASTER_PORT
    template = json.loads(
        json.dumps(template).replace(
            f'"containerName": "{MAIN_CONTAINER}"', f'"containerName": "{_NODE}"'
        )
    )
    node = {
        "metadata": {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}},
        "spec": {**failure_rules(job, _NODE), "template": template},
    }
    runtime = {
        "mlPolicy": {"numNodes": 1, "torch": {}},
        "template": {"spec": {"replicatedJobs": [{"name": _NODE, "template": node}]}},
    }
    train: Json = {
        "runtimeRef": {"name": name, "kind": "TrainingRuntime"},
        "trainer": {"numNodes": job.pod_count, **_processes(job, notes)},
    }
    if policy.suspend:
        train["suspend"] = True
    if policy.active_deadline_seconds is not None:
        train["activeDeadlineSeconds"] = max(policy.active_deadline_seconds, 1)
    if "Master" in job.replica_specs:
        notes.append(f"MASTER_PORT becomes {_MASTER_PORT}; a port in a command stays as it is.")
    if job.spec.elastic_policy:
        notes.append(
            f"elasticPolicy does not carry over: the job has a fixed {job.pod_count} nodes."
        )
    if job.pod_count > 1 and ("Master" in job.replica_specs or job.spec.elastic_policy):
        notes.append("the success rule does not carry over: every pod must succeed, not just one.")
    notes.append(
        f"of Kubeflow's labels only job-name stays, the hosts are {name}-{_NODE}-0-N.{name}, "
        f"and the container is named {_NODE}."
    )
    framework = {"trainer.kubeflow.org/framework": "torch"}
    described = metadata(job, labels=job.metadata.labels, annotations=job.metadata.annotations)
    return Rendered(
        [
            {
                "apiVersion": _API,
                "kind": "TrainingRuntime",
                "metadata": metadata(job, labels=framework),
                "spec": runtime,
            },
            {"apiVersion": _API, "kind": "TrainJob", "metadata": described, "spec": train},
        ],
        notes,
    )


def _processes(job: PyTorchJob, notes: list[str]) -> Json:
    count = job.nproc_per_node
    if count.isdecimal():
        return {"numProcPerNode": int(count)}
    main = next(iter(job.replica_specs.values())).template.spec.main
    if count != "auto" or Command([*main.command, *main.args]).uses_torchrun:
        notes.append(
            f"nprocPerNode {count} does not carry over: Trainer counts the pod's GPUs or CPUs."
        )
    return {}
