"""The objects that install the operator. No I/O with a cluster, so they can be printed."""

import base64
import hashlib
from dataclasses import dataclass

from paceline.backends.kubernetes.payload import zipped_modules
from paceline.common.records import Json
from paceline.kubeflow.names import ISTIO_OPT_OUT
from paceline.operator.crd import crd
from paceline.operator.scheduling import Gang
from paceline.operator.service import KUBEFLOWS_NAMES, NAME

DEFAULT_NAMESPACE = "paceline-system"
LABELS = {"app.kubernetes.io/name": NAME}
HOME_LABEL, WATCH_LABEL = "paceline/operator-in", "paceline/watches"

_RBAC = "rbac.authorization.k8s.io"
_PORT, _USER, _CODE = 8081, 65532, "/paceline/operator.zip"
_MODULES = ("operator/", "kube/", "kubeflow/", "job/", "common/", "errors", "__init__")


@dataclass(frozen=True)
class Installation:
    image: str
    namespace: str
    watched: str | None
    """None for all namespaces."""
    gang_scheduler: str | None = None
    pull_secret: str | None = None
    replicas: int = 1

    def objects(self) -> list[Json]:
        code = zipped_modules(lambda name: name.startswith(_MODULES))
        encoded = {"operator.zip": base64.b64encode(code).decode()}
        own_namespace = {
            "apiVersion": "v1",
            "kind": "Namespace",
            "metadata": {"name": self.namespace},
        }
        return [
            *([own_namespace] if self.namespace == DEFAULT_NAMESPACE else []),
            crd(LABELS),
            self._object("v1", "ServiceAccount", NAME, self.namespace),
            *self._rights(),
            self._object("v1", "ConfigMap", NAME, self.namespace, binaryData=encoded),
            self._object(
                "apps/v1", "Deployment", NAME, self.namespace, spec=self._deployment(code)
            ),
        ]

    def _object(
        self, api: str, kind: str, name: str, namespace: str | None, **rest: object
    ) -> Json:
        labels = {**LABELS, HOME_LABEL: self.namespace, WATCH_LABEL: self.watched or ""}
        metadata = {
            "name": name,
            **({"namespace": namespace} if namespace else {}),
            "labels": labels,
        }
        return {"apiVersion": api, "kind": kind, "metadata": metadata, **rest}

    def _rights(self) -> list[Json]:
        look, make = ("get", "list", "watch"), ("create", "delete")
        for_jobs = [
            _rule("kubeflow.org", "pytorchjobs", "list", "watch", "delete"),
            _rule("kubeflow.org", "pytorchjobs/status", "update"),
            _rule("kubeflow.org", "pytorchjobs/finalizers", "update"),  # for blockOwnerDeletion
            _rule("", "pods", *look, *make, "patch"),
            _rule("", "services", *look, *make),
            _rule("", "events", "create"),
            _rule("autoscaling", "horizontalpodautoscalers", *look, *make, "patch"),
        ]
        if self.gang_scheduler:
            group = Gang(self.gang_scheduler).api_version.partition("/")[0]
            for_jobs.append(_rule(group, "podgroups", *look, *make, "patch"))
        for_leading = [
            _rule("coordination.k8s.io", "leases", "create"),
            {**_rule("coordination.k8s.io", "leases", "get", "update"), "resourceNames": [NAME]},
        ]
        for_rivals = [
            {**_rule("apps", "deployments", "list"), "resourceNames": list(KUBEFLOWS_NAMES)}
        ]
        return [
            *self._granted("jobs", self.watched, for_jobs),
            *self._granted("lease", self.namespace, for_leading),
            *self._granted("rivals", None, for_rivals),
        ]

    def _granted(self, purpose: str, namespace: str | None, rules: list[Json]) -> list[Json]:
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
            "labels": {**LABELS, ISTIO_OPT_OUT: "false"},
            "annotations": {"paceline/code": hashlib.sha256(code).hexdigest()},  # new code, new pod
        }
        template = {"metadata": metadata, "spec": spec}
        return {
            "replicas": self.replicas,
            "selector": {"matchLabels": LABELS},
            "template": template,
        }


def _rule(group: str, resource: str, *verbs: str) -> Json:
    return {"apiGroups": [group], "resources": [resource], "verbs": list(verbs)}
