"""A job's pods and their services, as the API server takes them."""

from typing import Any

from paceline.job.kubeflow import DEFAULT_JOB_PORT, JOB_PORT_NAME, MAIN_CONTAINER
from paceline.job.operated.gang import Gang
from paceline.job.pods import LABEL_PREFIX, Pod, job_port, pod_name
from paceline.job.resource import PyTorchJob

Json = dict[str, Any]

WAIT_ANNOTATION = "paceline/wait-for-master"
"""`false` on a job leaves out the init container, for an image without a shell."""

_SELECTING = ("operator-name", "job-name", "replica-type", "replica-index")
_PORT_SECONDS = 15
# A name can resolve before its port listens. But some Masters never listen, or not before they
# have heard from the Workers, so the wait for the port has an end.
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


def pod_object(job: PyTorchJob, pod: Pod, gang: Gang | None = None) -> Json:
    spec = pod.spec.to_json()
    main = next(each for each in spec["containers"] if each["name"] == MAIN_CONTAINER)
    main["ports"] = _with_job_port(main.get("ports", []))
    is_wished = job.metadata.annotations.get(WAIT_ANNOTATION) != "false"
    if pod.replica_type == "Worker" and "Master" in job.replica_specs and is_wished:
        spec["initContainers"] = [*spec.get("initContainers", ()), _wait_container(job, main)]
    finalizers = job.replica_specs[pod.replica_type].template.metadata.others.get("finalizers")
    parts = {"labels": pod.labels, "annotations": pod.annotations, "finalizers": finalizers}
    metadata = {"name": pod.name, **{key: value for key, value in parts.items() if value}}
    data = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
    return gang.with_member(data, job, pod) if gang else data


def service_object(pod: Pod) -> Json:
    """Each port once, and with a name, or the API server would refuse it."""
    ports: dict[tuple[int, str], Json] = {}
    for port in _with_job_port([port.to_json() for port in pod.spec.main.ports]):
        number, protocol = port["containerPort"], port.get("protocol", "TCP")
        name = port.get("name") or f"{protocol.lower()}-{number}"
        ports.setdefault((number, protocol), {"name": name, "port": number, "protocol": protocol})
    selector = {LABEL_PREFIX + key: pod.labels[LABEL_PREFIX + key] for key in _SELECTING}
    older = {key: pod.labels[key] for key in _SELECTING if key in pod.labels}
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": pod.name, "labels": {**selector, **older}},
        "spec": {"clusterIP": "None", "selector": selector, "ports": list(ports.values())},
    }


def _with_job_port(ports: list[Json]) -> list[Json]:
    if any(p.get("name") == JOB_PORT_NAME or p["containerPort"] == DEFAULT_JOB_PORT for p in ports):
        return ports
    return [*ports, {"name": JOB_PORT_NAME, "containerPort": DEFAULT_JOB_PORT}]


def _wait_container(job: PyTorchJob, main: Json) -> Json:
    """From the job's own image, so that nothing else has to be pulled."""
    host, port = pod_name(job, "Master", 0), job_port(job.replica_specs["Master"])
    seconds = 0 if job.spec.elastic_policy else _PORT_SECONDS  # those meet at worker 0
    own: Json = {
        key: main[key] for key in ("image", "imagePullPolicy", "securityContext") if key in main
    }
    return {
        "name": "init-pytorch",
        **own,
        "command": ["sh", "-c", _WAIT_FOR_MASTER, "wait", host, str(port), str(seconds)],
        "resources": _WAIT_RESOURCES,
    }
