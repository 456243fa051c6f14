"""Put the operator into a cluster, and take it out."""

import time

from paceline.backends.kubernetes.jobs import warnings_in
from paceline.backends.kubernetes.problems import problems_of
from paceline.common.records import Json
from paceline.errors import ClusterError, InvalidValue
from paceline.kube.api import Cluster, selector
from paceline.kubeflow import api_objects
from paceline.kubeflow.api_objects import name_of
from paceline.operator.crd import CRD_NAME
from paceline.operator.installation import HOME_LABEL, LABELS, WATCH_LABEL, Installation
from paceline.operator.scheduling import Gang
from paceline.operator.service import NAME, check_can_serve

_CRD = "CustomResourceDefinition"
_KINDS = ("Deployment", "ConfigMap", "RoleBinding", "ClusterRoleBinding", "Role", "ClusterRole")
_READY_SECONDS = 600.0


def install(cluster: Cluster, wanted: Installation) -> None:
    """Returns when it is ready. Installing again changes or upgrades it."""
    check_can_serve(cluster, Gang(wanted.gang_scheduler) if wanted.gang_scheduler else None)
    refuse_overlap(cluster, wanted.namespace, wanted.watched)
    described = wanted.objects()
    for each in described:
        cluster.within(each["metadata"].get("namespace")).apply(each)
        while each["kind"] == _CRD and not _is_established(cluster):
            time.sleep(0.1)
    kept = {(e["kind"], e["metadata"].get("namespace"), name_of(e)) for e in described}
    for each in _installed(cluster, wanted.namespace):  # rights that it no longer needs
        if (each["kind"], each["metadata"].get("namespace"), name_of(each)) not in kept:
            _delete(cluster, each)
    _wait_until_ready(cluster.within(wanted.namespace))


def uninstall(cluster: Cluster, namespace: str) -> str:
    """What is left, and why."""
    if not (installed := _installed(cluster, namespace)):
        homes = ", ".join(each["metadata"]["namespace"] for each in _operators(cluster))
        fix = f"Give -n: there is one in {homes}." if homes else "There is none in the cluster."
        raise InvalidValue(f"no operator is installed in {namespace}. {fix}")
    home = cluster.within(namespace)
    home.delete("Deployment", NAME)
    deadline = time.monotonic() + 60  # it would make its Lease again
    while home.find("Pod", selector(LABELS)) and time.monotonic() < deadline:
        time.sleep(0.2)
    for each in installed:
        _delete(cluster, each)
    home.delete("ServiceAccount", NAME)
    home.delete("Lease", NAME)
    if not cluster.get(_CRD, CRD_NAME) or _operators(cluster):
        return ""
    if count := len(cluster.within(None).find("PyTorchJob")):
        return f"The CRD stays, since deleting it would delete each PyTorchJob: there are {count}."
    cluster.delete(_CRD, CRD_NAME)
    return ""


def refuse_overlap(cluster: Cluster, namespace: str, watched: str | None) -> None:
    """One in the same namespace shares the Lease, and so does no harm."""
    for other in (each["metadata"] for each in _operators(cluster)):
        theirs = other["labels"].get(WATCH_LABEL)
        if other["namespace"] != namespace and (not theirs or not watched or theirs == watched):
            raise InvalidValue(
                f"the operator in {other['namespace']} already watches {theirs or 'all namespaces'}"
                f". Change it with -n {other['namespace']}, or uninstall it first."
            )


def _operators(cluster: Cluster) -> list[Json]:
    found = cluster.within(None).find("Deployment", selector(LABELS))
    return [each for each in found if not api_objects.is_leaving(each)]


def _installed(cluster: Cluster, namespace: str) -> list[Json]:
    labels = selector({**LABELS, HOME_LABEL: namespace})
    return [each for kind in _KINDS for each in cluster.within(None).find(kind, labels)]


def _delete(cluster: Cluster, data: Json) -> None:
    cluster.within(data["metadata"].get("namespace")).delete(data["kind"], name_of(data))


def _is_established(cluster: Cluster) -> bool:
    crd = cluster.get(_CRD, CRD_NAME)
    if crd is None or api_objects.is_leaving(crd):
        raise ClusterError(f"the CRD {CRD_NAME} is being deleted. Try again when it is gone.")
    conditions = crd.get("status", {}).get("conditions") or ()
    return any((each["type"], each["status"]) == ("Established", "True") for each in conditions)


def _wait_until_ready(home: Cluster) -> None:
    deadline, look = time.monotonic() + _READY_SECONDS, f"`kubectl -n {home.namespace} get pods`"
    while time.monotonic() < deadline and (deployment := home.get("Deployment", NAME)):
        status, spec = deployment.get("status", {}), deployment["spec"]
        counts = {status.get(key) for key in ("replicas", "updatedReplicas", "readyReplicas")}
        is_current = status.get("observedGeneration") == deployment["metadata"]["generation"]
        if is_current and counts == {spec["replicas"]}:
            return
        for condition in status.get("conditions", ()) if is_current else ():
            if (condition["type"], condition["status"]) == ("ReplicaFailure", "True"):
                raise ClusterError(f"the operator gets no pod: {condition['message']}.")
        wanted = spec["template"]["spec"]["containers"][0]
        for pod in home.find("Pod", selector(LABELS)):
            own = pod["spec"]["containers"][0]
            if (own["image"], own["args"]) == (wanted["image"], wanted["args"]):
                _raise_if_stuck(home, deployment, pod)
        time.sleep(0.3)
    raise ClusterError(f"the operator is installed, but not ready. See {look}.")


def _raise_if_stuck(home: Cluster, deployment: Json, pod: Json) -> None:
    for problem in problems_of(deployment, [pod], warnings_in(home), home.now()):
        if problem.kind == "crash":
            path = f"{home.path('Pod', name_of(pod))}/log"
            last = home.request("GET", path, "show its log", {"tailLines": 1}).decode().strip()
            raise ClusterError(
                f"the operator does not start: {last or problem.reason}. Its image needs python3 "
                "with pydantic and kubernetes. Install again with another --image."
            )
        if problem.kind in ("image", "start"):
            raise ClusterError(f"the operator is installed, but {problem}")
