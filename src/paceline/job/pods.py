"""The pods of a PyTorchJob: their names, labels and environment, as Kubeflow makes them."""

import re
from dataclasses import dataclass

from paceline.job.kubeflow import CONTROLLER_NAME, DEFAULT_JOB_PORT, JOB_PORT_NAME
from paceline.job.resource import EnvVar, PodSpec, PyTorchJob, ReplicaSpec, ReplicaType

LABEL_PREFIX = "training.kubeflow.org/"
REPLICA_INDEX_LABEL = f"{LABEL_PREFIX}replica-index"


@dataclass(frozen=True)
class Pod:
    name: str
    namespace: str
    replica_type: ReplicaType
    index: int
    labels: dict[str, str]
    annotations: dict[str, str]
    spec: PodSpec


def pods(job: PyTorchJob) -> list[Pod]:
    return [
        _pod(job, replica_type, replica, index)
        for replica_type, replica in job.replica_specs.items()
        for index in range(replica.replicas)
    ]


def _pod(job: PyTorchJob, replica_type: ReplicaType, replica: ReplicaSpec, index: int) -> Pod:
    template = replica.template
    labels = {
        "operator-name": CONTROLLER_NAME,
        "job-name": job.metadata.name,
        "replica-type": replica_type.lower(),
        "replica-index": str(index),
    }
    if index == 0 and replica_type == next(iter(job.replica_specs)):
        labels["job-role"] = "master"
    added = [
        EnvVar(name=k, value=v) for k, v in operator_variables(job, replica_type, index).items()
    ]
    containers = [c.model_copy(update={"env": [*c.env, *added]}) for c in template.spec.containers]
    # A container that restarted in place would leave the other pods behind.
    replaced = ("ExitCode", "OnFailure") if job.restarts_together else ("ExitCode",)
    policy = "Never" if replica.restart_policy in replaced else replica.restart_policy
    older = {**labels, "group-name": "kubeflow.org"}  # tutorials still select by these
    del older["operator-name"]
    return Pod(
        name=pod_name(job, replica_type, index),
        namespace=job.metadata.namespace,
        replica_type=replica_type,
        index=index,
        labels={
            **template.metadata.labels,
            **older,
            **{LABEL_PREFIX + k: v for k, v in labels.items()},
        },
        annotations=template.metadata.annotations,
        spec=template.spec.model_copy(update={"containers": containers, "restart_policy": policy}),
    )


def pod_host_pattern(job_name: str) -> str:
    """A pod's name where it is used as a host: not in a path, and not compared in a shell test."""
    pod = rf"(?P<pod>{re.escape(job_name)}-(?:master|worker)-[0-9]+)"
    domain = r"(?:\.[-a-z0-9]+\.svc(?:\.cluster\.local)?|\.[-a-z0-9]+(?=:))?"
    return rf"(?:(?<![-\w./])|(?<=://))(?<!= )(?<!= [\"'])(?P<host>{pod}{domain})(?![-\w]|\.\w)"


def pod_name(job: PyTorchJob, replica_type: ReplicaType, index: int) -> str:
    return f"{job.metadata.name}-{replica_type.lower()}-{index}"


def operator_variables(job: PyTorchJob, replica_type: ReplicaType, index: int) -> dict[str, str]:
    """In Kubeflow's order. They come after the container's own, and so override those."""
    variables = {"PYTHONUNBUFFERED": "1"}
    if master := job.replica_specs.get("Master"):
        port, host = str(job_port(master)), pod_name(job, "Master", 0)
        rank, nproc = str(index + (replica_type == "Worker")), job.spec.nproc_per_node or ""
        variables |= {
            "MASTER_PORT": port,
            "PET_MASTER_PORT": port,
            "MASTER_ADDR": host,
            "PET_MASTER_ADDR": host,
            "WORLD_SIZE": str(job.pod_count * (int(nproc) if nproc.isdecimal() else 1)),
            "RANK": rank,
            "PET_NODE_RANK": rank,
        }
    variables["PET_NPROC_PER_NODE"] = job.nproc_per_node
    policy, bounds = job.spec.elastic_policy, job.elastic_range
    if policy is None or bounds is None:
        return variables | {"PET_NNODES": str(job.pod_count)}
    host = policy.rdzv_host or pod_name(job, "Worker", 0)
    settings = ",".join(f"{e.get('key', '')}={e.get('value', '')}" for e in policy.rdzv_conf)
    elastic = {
        "PET_RDZV_ENDPOINT": f"{host}:{policy.rdzv_port or job_port(job.replica_specs['Worker'])}",
        "PET_RDZV_BACKEND": policy.rdzv_backend,
        "PET_NNODES": f"{bounds[0]}:{bounds[1]}",
        "PET_MAX_RESTARTS": policy.max_restarts,
        "PET_RDZV_ID": policy.rdzv_id,
        "PET_RDZV_CONF": settings or None,
        "PET_STANDALONE": "1" if policy.standalone else None,  # Kubeflow's "" crashes torchrun
    }
    return variables | {name: str(value) for name, value in elastic.items() if value is not None}


def job_port(replica: ReplicaSpec) -> int:
    ports = replica.template.spec.main.ports
    return next((p.container_port for p in ports if p.name == JOB_PORT_NAME), DEFAULT_JOB_PORT)
