"""The pods of a PyTorchJob: their names, labels and environment, as Kubeflow makes them."""

from dataclasses import dataclass

from paceline.job.resource import EnvVar, PodSpec, PyTorchJob, ReplicaSpec, ReplicaType

LABEL_PREFIX = "training.kubeflow.org/"
REPLICA_INDEX_LABEL = f"{LABEL_PREFIX}replica-index"
_PORT_NAME = "pytorchjob-port"
_DEFAULT_PORT = 23456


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
        "operator-name": "pytorchjob-controller",
        "job-name": job.metadata.name,
        "replica-type": replica_type.lower(),
        "replica-index": str(index),
    }
    if index == 0 and replica_type == next(iter(job.replica_specs)):
        labels["job-role"] = "master"
    added = [EnvVar(name=k, value=v) for k, v in _environment(job, replica_type, index).items()]
    containers = [c.model_copy(update={"env": [*c.env, *added]}) for c in template.spec.containers]
    return Pod(
        name=_pod_name(job, replica_type, index),
        namespace=job.metadata.namespace,
        replica_type=replica_type,
        index=index,
        labels={**template.metadata.labels, **{LABEL_PREFIX + k: v for k, v in labels.items()}},
        annotations=template.metadata.annotations,
        spec=template.spec.model_copy(update={"containers": containers}),
    )


def _pod_name(job: PyTorchJob, replica_type: ReplicaType, index: int) -> str:
    return f"{job.metadata.name}-{replica_type.lower()}-{index}"


def _environment(job: PyTorchJob, replica_type: ReplicaType, index: int) -> dict[str, str]:
    replicas = job.replica_specs
    nodes = sum(replica.replicas for replica in replicas.values())
    nproc = job.spec.nproc_per_node or "auto"
    variables = {"PYTHONUNBUFFERED": "1"}
    if "Master" in replicas:
        port, host = str(_port(replicas["Master"])), _pod_name(job, "Master", 0)
        rank = str(index + (replica_type == "Worker"))
        variables |= {
            "MASTER_PORT": port,
            "PET_MASTER_PORT": port,
            "MASTER_ADDR": host,
            "PET_MASTER_ADDR": host,
            "WORLD_SIZE": str(nodes * (int(nproc) if nproc.isdecimal() else 1)),
            "RANK": rank,
            "PET_NODE_RANK": rank,
        }
    return variables | {"PET_NPROC_PER_NODE": nproc, "PET_NNODES": str(nodes)}


def _port(replica: ReplicaSpec) -> int:
    ports = replica.template.spec.main.ports
    return next((port.container_port for port in ports if port.name == _PORT_NAME), _DEFAULT_PORT)
