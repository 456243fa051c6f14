"""Describe the operator's objects, apply them to a cluster, and remove them again."""

import base64
import hashlib
import time
from dataclasses import dataclass

from paceline.backends.kubernetes.jobs import warnings_in
from paceline.backends.kubernetes.payload import zipped_modules
from paceline.backends.kubernetes.problems import problems_of
from paceline.common.records import Json
from paceline.errors import ClusterError, InvalidValue
from paceline.kube.api import Cluster, selector
from paceline.kubeflow import api_objects
from paceline.kubeflow.api_objects import name_of
from paceline.kubeflow.names import ISTIO_OPT_OUT
from paceline.operator.crd import CRD_NAME, crd
from paceline.operator.scheduling import Gang
from paceline.operator.service import KUBEFLOW_DEPLOYMENTS, NAME, check_can_serve

DEFAULT_NAMESPACE = "paceline-system"

_SHIPPED = ("__init__.py", "errors.py", "common", "job", "kube", "kubeflow", "operator")
"""The whole packages, and top-level files, that the operator's pod gets in its ConfigMap.

tests/operator/test_installation.py runs a job with these alone, so it fails if one is missing.
"""
_LABELS = {"app.kubernetes.io/name": NAME}
_HOME_LABEL, _WATCH_LABEL = "paceline/operator-in", "paceline/watches"
_RBAC = "rbac.authorization.k8s.io"
_PORT, _USER, _CODE = 8081, 65532, "/paceline/operator.zip"
_CRD = "CustomResourceDefinition"
_KINDS = ("Deployment", "ConfigMap", "RoleBinding", "ClusterRoleBinding", "Role", "ClusterRole")
_READY_TIMEOUT_SECONDS = 600.0


@dataclass(frozen=True)
class Installation:
    image: str
    namespace: str
    watched: str | None
    """The namespace whose jobs it runs, or None for all."""
    gang_scheduler: str | None = None
    pull_secret: str | None = None
    replicas: int = 1

    def objects(self) -> list[Json]:
        """Return the objects in the order to apply them. This needs no cluster."""
        code = zipped_modules(lambda path: path.partition("/")[0] in _SHIPPED)
        encoded = {"operator.zip": base64.b64encode(code).decode()}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.namespace}}
        return [
            *([namespace] if self.namespace == DEFAULT_NAMESPACE else []),
            crd(_LABELS),
            self._object("v1", "ServiceAccount", NAME, self.namespace),
            *self._rbac(),
            self._object("v1", "ConfigMap", NAME, self.namespace, binaryData=encoded),
            self._object(
                "apps/v1", "Deployment", NAME, self.namespace, spec=self._deployment(code)
            ),
        ]

    def _object(
        self, api: str, kind: str, name: str, namespace: str | None, **rest: object
    ) -> Json:
        labels = {**_LABELS, _HOME_LABEL: self.namespace, _WATCH_LABEL: self.watched or ""}
        scope = {"namespace": namespace} if namespace else {}
        metadata = {"name": name, **scope, "labels": labels}
        return {"apiVersion": api, "kind": kind, "metadata": metadata, **rest}

    def _rbac(self) -> list[Json]:
        read, write = ("get", "list", "watch"), ("create", "delete")
        for_jobs = [
            _rule("kubeflow.org", "pytorchjobs", "list", "watch", "delete"),
            _rule("kubeflow.org", "pytorchjobs/status", "update"),
            _rule("kubeflow.org", "pytorchjobs/finalizers", "update"),  # for blockOwnerDeletion
            _rule("", "pods", *read, *write, "patch"),
            _rule("", "services", *read, *write),
            _rule("", "events", "create"),
            _rule("autoscaling", "horizontalpodautoscalers", *read, *write, "patch"),
        ]
        if self.gang_scheduler:
            group = Gang(self.gang_scheduler).api_version.partition("/")[0]
            for_jobs.append(_rule(group, "podgroups", *read, *write, "patch"))
        for_leading = [
            _rule("coordination.k8s.io", "leases", "create"),
            {**_rule("coordination.k8s.io", "leases", "get", "update"), "resourceNames": [NAME]},
        ]
        for_kubeflow_check = [
            {**_rule("apps", "deployments", "list"), "resourceNames": list(KUBEFLOW_DEPLOYMENTS)}
        ]
        return [
            *self._role_and_binding("jobs", self.watched, for_jobs),
            *self._role_and_binding("lease", self.namespace, for_leading),
            *self._role_and_binding("rivals", None, for_kubeflow_check),
        ]

    def _role_and_binding(
        self, purpose: str, namespace: str | None, rules: list[Json]
    ) -> list[Json]:
        kind, name = "Role" if namespace else "ClusterRole", f"{NAME}-{self.namespace}-{purpose}"
        binding = {
            "roleRef": {"apiGroup": _RBAC, "kind": kind, "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": NAME, "namespace": self.namespace}],
        }
        return [
            self._object(f"{_RBAC}/v1", kind, name, namespace, rules=rules),
            self._object(f"{_RBAC}/v1", f"{kind}Binding", name, namespace, **binding),
        ]

    def _deployment(self, code: bytes) -> Json:
        options = {
            "--watch": self.watched,
            "--gang-scheduler": self.gang_scheduler,
            "--port": _PORT,
        }
        probe = {"httpGet": {"path": "/healthz", "port": _PORT}, "timeoutSeconds": 5}
        container = {
            "name": "operator",
            "image": self.image,
            "command": ["python3", "-m", "paceline.operator", "--identity=$(POD)"],
            "args": [f"{flag}={value}" for flag, value in options.items() if value],
            "env": [
                {"name": "PYTHONPATH", "value": _CODE},
                {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            ],
            "ports": [{"name": "metrics", "containerPort": _PORT}],
            "startupProbe": {**probe, "periodSeconds": 1, "failureThreshold": 180},
            "livenessProbe": probe,
            "readinessProbe": probe,
            "resources": {
                "requests": {"cpu": "100m", "memory": "192Mi"},
                "limits": {"cpu": "2", "memory": "1Gi"},
            },
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
                "readOnlyRootFilesystem": True,
            },
            "volumeMounts": [{"name": "code", "mountPath": _CODE.rpartition("/")[0]}],
        }
        identity = {"runAsUser": _USER, "runAsGroup": _USER, "runAsNonRoot": True}
        spec = {
            "serviceAccountName": NAME,
            "securityContext": {**identity, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [container],
            "volumes": [{"name": "code", "configMap": {"name": NAME}}],
            **({"imagePullSecrets": [{"name": self.pull_secret}]} if self.pull_secret else {}),
        }
        metadata = {
            "labels": {**_LABELS, ISTIO_OPT_OUT: "false"},
            "annotations": {"paceline/code": hashlib.sha256(code).hexdigest()},  # new code, new pod
        }
        template = {"metadata": metadata, "spec": spec}
        return {
            "replicas": self.replicas,
            "selector": {"matchLabels": _LABELS},
            "template": template,
        }


def _rule(group: str, resource: str, *verbs: str) -> Json:
    return {"apiGroups": [group], "resources": [resource], "verbs": list(verbs)}


def install(cluster: Cluster, wanted: Installation) -> None:
    """Install, reconfigure or upgrade the operator, and wait until it is ready."""
    check_can_serve(cluster, Gang(wanted.gang_scheduler) if wanted.gang_scheduler else None)
    refuse_overlap(cluster, wanted.namespace, wanted.watched)
    described = wanted.objects()
    for each in described:
        cluster.within(each["metadata"].get("namespace")).apply(each)
        while each["kind"] == _CRD and not _is_established(cluster):
            time.sleep(0.1)
    current = {(e["kind"], e["metadata"].get("namespace"), name_of(e)) for e in described}
    for each in _installed(cluster, wanted.namespace):  # prune the roles that it no longer needs
        if (each["kind"], each["metadata"].get("namespace"), name_of(each)) not in current:
            _delete(cluster, each)
    _wait_until_ready(cluster.within(wanted.namespace))


def uninstall(cluster: Cluster, namespace: str) -> str:
    """Remove the operator. Return a sentence on why the CRD stays, if that is because of jobs."""
    if not (installed := _installed(cluster, namespace)):
        homes = ", ".join(each["metadata"]["namespace"] for each in _operators(cluster))
        fix = f"Give -n: there is one in {homes}." if homes else "There is none in the cluster."
        raise InvalidValue(f"no operator is installed in {namespace}. {fix}")
    home = cluster.within(namespace)
    home.delete("Deployment", NAME)
    deadline = time.monotonic() + 60  # a pod that still runs would recreate the Lease
    while home.find("Pod", selector(_LABELS)) and time.monotonic() < deadline:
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
    """Refuse a second operator for the same jobs, unless it would share the first one's Lease."""
    for other in (each["metadata"] for each in _operators(cluster)):
        theirs = other["labels"].get(_WATCH_LABEL)
        if other["namespace"] != namespace and (not theirs or not watched or theirs == watched):
            raise InvalidValue(
                f"the operator in {other['namespace']} already watches {theirs or 'all namespaces'}"
                f". Change it with -n {other['namespace']}, or uninstall it first."
            )


def _operators(cluster: Cluster) -> list[Json]:
    found = cluster.within(None).find("Deployment", selector(_LABELS))
    return [each for each in found if not api_objects.is_leaving(each)]


def _installed(cluster: Cluster, namespace: str) -> list[Json]:
    labels = selector({**_LABELS, _HOME_LABEL: namespace})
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
    deadline, look = (
        time.monotonic() + _READY_TIMEOUT_SECONDS,
        f"`kubectl -n {home.namespace} get pods`",
    )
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
        for pod in home.find("Pod", selector(_LABELS)):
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
