"""Create, list and delete projects. A project is a namespace with a quota, a store and roles."""

import base64
import json
import re
from dataclasses import dataclass
from pathlib import Path

from paceline.backends.kubernetes import pvc
from paceline.backends.kubernetes.settings import Settings
from paceline.common.records import Json
from paceline.common.yaml_file import read_bytes
from paceline.errors import ClusterError, InvalidValue, NotFound
from paceline.kube.api import Cluster, Refused
from paceline.kubeflow.api_objects import is_leaving, name_of
from paceline.kubeflow.quantity import parse_quantity
from paceline.workspace.members import Member, binding, members_of, role_objects
from paceline.workspace.notebooks import NOTEBOOK_ACCOUNT

PROJECT_LABEL, WORKSPACE_LABEL = "paceline/project", "paceline/workspace"
SECURITY_LABEL = "pod-security.kubernetes.io/enforce"
QUOTA, PULL_SECRET = "paceline", "paceline-pull"
QUOTA_KEYS = {
    "cpu": "requests.cpu",
    "memory": "requests.memory",
    "gpus": "requests.nvidia.com/gpu",
    "storage": "requests.storage",
}
_LEVELS = ("baseline", "restricted", "privileged")
_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,59}[a-z0-9])?")


@dataclass(frozen=True)
class Project:
    """A project's settings. None keeps the present value, or gives a new project the default."""

    name: str
    workspace: str | None = None
    quota: dict[str, str] | None = None
    pod_security: str | None = None
    registry_login: Path | None = None

    def namespace(self, before: Json | None) -> Json:
        """Return the Namespace to apply. `before` is the existing one, if any."""
        if self.pod_security not in (None, *_LEVELS):
            raise InvalidValue(
                f"--pod-security is '{self.pod_security}'. Give {', '.join(_LEVELS)}."
            )
        old = before["metadata"]["labels"] if before else {}
        labels = {
            PROJECT_LABEL: self.name,
            WORKSPACE_LABEL: _checked_label(self.workspace or old.get(WORKSPACE_LABEL, "default")),
            SECURITY_LABEL: self.pod_security or old.get(SECURITY_LABEL, _LEVELS[0]),
        }
        metadata = {"name": namespace_of(self.name), "labels": labels}
        return {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}

    def contents(self, quota_before: Json | None, has_pull_secret: bool) -> list[Json]:
        """Return the objects to apply inside the namespace."""
        hard = quota_before["spec"].get("hard", {}) if quota_before else {}
        for name, amount in (self.quota or {}).items():
            if (parsed := parse_quantity(amount)) is None or parsed < 0:
                raise InvalidValue(f"--{name} is '{amount}'. Give a quantity such as 8 or 64Gi.")
            hard[QUOTA_KEYS[name]] = amount
        hard = {"services.loadbalancers": "0", "services.nodeports": "0", **hard}
        # A quota refuses pods that ask for nothing.
        default = {"type": "Container", "defaultRequest": {"cpu": "100m", "memory": "128Mi"}}
        secret = [_pull_secret(self.registry_login)] if self.registry_login else []
        pulling = {"imagePullSecrets": [{"name": PULL_SECRET}]} if secret or has_pull_secret else {}
        subject = {"kind": "ServiceAccount", "name": NOTEBOOK_ACCOUNT}
        return [
            _core("ResourceQuota", QUOTA, spec={"hard": hard}),
            _core("LimitRange", QUOTA, spec={"limits": [default]}),
            *secret,
            *(_core("ServiceAccount", name, **pulling) for name in ("default", NOTEBOOK_ACCOUNT)),
            *role_objects(),
            binding(NOTEBOOK_ACCOUNT, "editor", [subject], {}),
        ]


@dataclass(frozen=True)
class Summary:
    name: str
    workspace: str
    namespace: str
    members: list[Member]
    quota: dict[str, dict[str, str]]
    """The amounts `used` and `allowed`, by resource."""


def create(cluster: Cluster, project: Project, storage: Settings) -> str | None:
    """Create or update a project. If its store can get no PVC, return the reason."""
    inside = cluster.within(name := namespace_of(project.name))
    before = cluster.get("Namespace", name)
    if before and not _is_project(before):
        raise InvalidValue(f"the namespace {name} exists, and is no project. Choose another name.")
    if before and is_leaving(before):
        raise InvalidValue(f"{name} is still being deleted. Try again when it has gone.")
    has_secret = inside.get("Secret", PULL_SECRET) is not None
    contents = project.contents(inside.get("ResourceQuota", QUOTA), has_secret)
    no_pvc_reason = pvc.class_that_cannot_share(inside, storage)
    cluster.apply(project.namespace(before))
    store = pvc.claim_for(pvc.project_store(storage), pvc.SHARED)
    if not no_pvc_reason and not inside.get(store["kind"], name_of(store)):
        inside.create(store)  # first: a new quota refuses everything until it has been counted
    for each in contents:
        inside.apply(each)
    return no_pvc_reason


def within(cluster: Cluster, project: str) -> Cluster:
    """Return the connection for a project's namespace."""
    found = cluster.get("Namespace", namespace_of(project))
    if found is None or not _is_project(found):
        raise NotFound(f"there is no project '{project}'. `paceline project ls` lists them.")
    return cluster.within(name_of(found))


def administered(cluster: Cluster, project: str) -> Cluster:
    """Like `within`, but require the right to change the project's members."""
    if not (inside := within(cluster, project)).may("create", "RoleBinding"):
        raise ClusterError(f"only an admin of the cluster manages {project}'s members. Ask one.")
    return inside


def summaries(cluster: Cluster) -> list[Summary]:
    """List the projects. A user who may not list namespaces sees only their context's."""
    try:
        spaces = cluster.find("Namespace", PROJECT_LABEL)
    except Refused as refusal:
        if not refusal.is_denied:
            raise
        spaces = list(filter(None, [cluster.get("Namespace", cluster.namespace or "")]))
    return [
        _summary(cluster, each) for each in spaces if _is_project(each) and not is_leaving(each)
    ]


def remove(cluster: Cluster, project: str) -> None:
    cluster.delete("Namespace", within(cluster, project).namespace or "")


def _summary(cluster: Cluster, namespace: Json) -> Summary:
    inside, labels = cluster.within(name_of(namespace)), namespace["metadata"]["labels"]
    quota = inside.get("ResourceQuota", QUOTA) or {}
    hard, used = quota.get("spec", {}).get("hard", {}), quota.get("status", {}).get("used", {})
    return Summary(
        labels[PROJECT_LABEL],
        labels.get(WORKSPACE_LABEL, ""),
        name_of(namespace),
        members_of(inside),
        {
            name: {"used": used.get(key, "0"), "allowed": hard[key]}
            for name, key in QUOTA_KEYS.items()
            if key in hard
        },
    )


def _is_project(namespace: Json) -> bool:
    return PROJECT_LABEL in namespace["metadata"].get("labels", {})


def namespace_of(project: str) -> str:
    return f"p-{_checked_label(project)}"


def _checked_label(name: str) -> str:
    if not _LABEL.fullmatch(name):
        raise InvalidValue(f"'{name}' is no name here. Use small letters, digits and dashes.")
    return name


def _core(kind: str, name: str, **fields: object) -> Json:
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}


def _pull_secret(path: Path) -> Json:
    try:
        logins = json.loads(read_bytes(path))["auths"]
        usable = {
            host: each for host, each in logins.items() if each.get("auth") or each.get("password")
        }
    except json.JSONDecodeError as error:
        raise InvalidValue(
            f"{path}:{error.lineno}: this is not JSON: {error.msg}. Fix it."
        ) from None
    except (KeyError, TypeError, AttributeError, RecursionError):
        usable = {}
    if not usable:
        raise InvalidValue(
            f"{path} holds no registry's password under `auths`. `docker --config DIR login HOST` "
            "writes such a DIR/config.json, where no credential helper is set up."
        )
    encoded = base64.b64encode(json.dumps({"auths": usable}).encode()).decode()
    data = {".dockerconfigjson": encoded}
    return _core("Secret", PULL_SECRET, type="kubernetes.io/dockerconfigjson", data=data)
