"""The pods of a PyTorchJob: their names, labels and environment, as Kubeflow makes them."""

import re
from dataclasses import dataclass
from typing import Any

from paceline.common.records import Json
from paceline.kubeflow.model import BatchJob, EnvVar, PodSpec, PyTorchJob, ReplicaSpec, ReplicaType
from paceline.kubeflow.names import CONTROLLER_NAME, DEFAULT_JOB_PORT, JOB_PORT_NAME, MAIN_CONTAINER

LABEL_PREFIX = "training.kubeflow.org/"
REPLICA_INDEX_LABEL = f"{LABEL_PREFIX}replica-index"

WAIT_ANNOTATION = "paceline/wait-for-master"
"""Set to `false` on a job to leave out the init container, for an image without a shell."""

_SELECTOR_LABELS = ("operator-name", "job-name", "replica-type", "replica-index")
_PORT_TIMEOUT_SECONDS = 15
# A name can resolve before its port listens. But some Masters never listen, or not before they
# have heard from the Workers, so the wait for the port has a timeout.
_WAIT_FOR_MASTER = """\
python=$(command -v python3 || command -v python)
resolves() {
  if command -v getent; then getent hosts "$1"
  elif [ "$python" ]; then
    "$python" -S -c 'import socket, sys; socket.getaddrinfo(sys.argv[1], 0)' "$1"
  elif command -v nslookup; then nslookup "$1" | grep Name:
  fi
}
listens() {
  if [ "$python" ]; then
    "$python" -S -c 'import socket, sys; socket.create_connection(tuple(sys.argv[1:]), 1)' "$1" "$2"
  fi
}
trap 'exit 143' TERM
until resolves "$1" >/dev/null 2>&1; do echo waiting for master; sleep 1; done
until_then=$(($(date +%s) + $3))
while [ "$(date +%s)" -lt "$until_then" ] && ! listens "$1" "$2" 2>/dev/null; do sleep 1; done
"""
_WAIT_RESOURCES = {
    "requests": {"cpu": "50m", "memory": "16Mi"},
    "limits": {"cpu": "250m", "memory": "64Mi"},
}


@dataclass(frozen=True)
class Pod:
    """A pod that a job should have."""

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
    variables = operator_variables(job, replica_type, index)
    # A container that restarted in place would leave the other pods behind.
    replaced = ("ExitCode", "OnFailure") if job.restarts_together else ("ExitCode",)
    policy = "Never" if replica.restart_policy in replaced else replica.restart_policy
    legacy_labels = {**labels, "group-name": "kubeflow.org"}  # tutorials still select by these
    del legacy_labels["operator-name"]
    return Pod(
        name=pod_name(job, replica_type, index),
        namespace=job.metadata.namespace,
        replica_type=replica_type,
        index=index,
        labels={
            **template.metadata.labels,
            **legacy_labels,
            **{LABEL_PREFIX + k: v for k, v in labels.items()},
        },
        annotations=template.metadata.annotations,
        spec=_with_env(template.spec, variables).model_copy(update={"restart_policy": policy}),
    )


def pod_host_pattern(job_name: str) -> str:
    """Return a regex for a pod's name used as a host, but not in a path or a shell comparison."""
    pod = rf"(?P<pod>{re.escape(job_name)}-(?:master|worker)-[0-9]+)"
    domain = r"(?:\.[-a-z0-9]+\.svc(?:\.cluster\.local)?|\.[-a-z0-9]+(?=:))?"
    return rf"(?:(?<![-\w./])|(?<=://))(?<!= )(?<!= [\"'])(?P<host>{pod}{domain})(?![-\w]|\.\w)"


def pod_name(job: PyTorchJob, replica_type: ReplicaType, index: int) -> str:
    return f"{job.metadata.name}-{replica_type.lower()}-{index}"


def operator_variables(job: PyTorchJob, replica_type: ReplicaType, index: int) -> dict[str, str]:
    """Return the environment variables that Kubeflow appends, overriding the container's own."""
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


def pod_object(job: PyTorchJob, pod: Pod) -> Json:
    """Return the Pod to send to the API server."""
    spec = pod.spec.to_json()
    main = next(each for each in spec["containers"] if each["name"] == MAIN_CONTAINER)
    main["ports"] = _with_job_port(main.get("ports", []))
    should_wait = job.metadata.annotations.get(WAIT_ANNOTATION) != "false"
    if pod.replica_type == "Worker" and "Master" in job.replica_specs and should_wait:
        spec["initContainers"] = [*spec.get("initContainers", ()), _wait_container(job, main)]
    finalizers = job.replica_specs[pod.replica_type].template.metadata.others.get("finalizers")
    parts = {"labels": pod.labels, "annotations": pod.annotations, "finalizers": finalizers}
    metadata = {"name": pod.name, **{key: value for key, value in parts.items() if value}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def service_object(pod: Pod) -> Json:
    """Return the pod's headless Service. The API server needs its ports unique and named."""
    ports: dict[tuple[int, str], Json] = {}
    for port in _with_job_port([port.to_json() for port in pod.spec.main.ports]):
        number, protocol = port["containerPort"], port.get("protocol", "TCP")
        name = port.get("name") or f"{protocol.lower()}-{number}"
        ports.setdefault((number, protocol), {"name": name, "port": number, "protocol": protocol})
    selector = {LABEL_PREFIX + key: pod.labels[LABEL_PREFIX + key] for key in _SELECTOR_LABELS}
    legacy_labels = {key: pod.labels[key] for key in _SELECTOR_LABELS if key in pod.labels}
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": pod.name, "labels": {**selector, **legacy_labels}},
        "spec": {"clusterIP": "None", "selector": selector, "ports": list(ports.values())},
    }


def _with_job_port(ports: list[Json]) -> list[Json]:
    if any(p.get("name") == JOB_PORT_NAME or p["containerPort"] == DEFAULT_JOB_PORT for p in ports):
        return ports
    return [*ports, {"name": JOB_PORT_NAME, "containerPort": DEFAULT_JOB_PORT}]


def _wait_container(job: PyTorchJob, main: Json) -> Json:
    """Return the init container that waits for the Master. It reuses the job's own image."""
    host, port = pod_name(job, "Master", 0), job_port(job.replica_specs["Master"])
    # Elastic pods meet at worker 0, so their Master never listens.
    seconds = 0 if job.spec.elastic_policy else _PORT_TIMEOUT_SECONDS
    own: Json = {
        key: main[key] for key in ("image", "imagePullPolicy", "securityContext") if key in main
    }
    return {
        "name": "init-pytorch",
        **own,
        "command": ["sh", "-c", _WAIT_FOR_MASTER, "wait", host, str(port), str(seconds)],
        "resources": _WAIT_RESOURCES,
    }


@dataclass(frozen=True)
class Stage:
    """One job of a manifest, in the form that `reconcile` takes, with its pods."""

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
    """Model a batch Job as a PyTorchJob of Workers, which ends by the same rules."""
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
    variables = {"JOB_COMPLETION_INDEX": str(index)} if is_indexed else {}
    index_key = {"batch.kubernetes.io/job-completion-index": str(index)} if is_indexed else {}
    return Pod(
        name=name,
        namespace=job.metadata.namespace,
        replica_type="Worker",
        index=index,
        labels={**template.metadata.labels, "job-name": job.metadata.name, **index_key},
        annotations={**template.metadata.annotations, **index_key},
        spec=_with_env(template.spec, variables),
    )


def _with_env(spec: PodSpec, variables: dict[str, str]) -> PodSpec:
    added = [EnvVar(name=name, value=value) for name, value in variables.items()]
    containers = [c.model_copy(update={"env": [*c.env, *added]}) for c in spec.containers]
    return spec.model_copy(update={"containers": containers})
