"""A project's roles and members. Kubernetes enforces them.

A member is a RoleBinding for a group, or for a user and a ServiceAccount that stands for the user.
"""

import base64
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from paceline.common.records import Json
from paceline.errors import InvalidValue, NotFound, did_you_mean
from paceline.job.names import dns_safe
from paceline.kube.api import Cluster
from paceline.kubeflow.api_objects import name_of
from paceline.workspace import notebooks

_SHORTEST_SECONDS, _LONGEST_SECONDS = 600, 366 * 86400
_MEMBER_LABEL = "paceline/member"
_RBAC = "rbac.authorization.k8s.io"

_READ, _CHANGE = ["get", "list", "watch"], ["create", "update", "patch", "delete"]
_WORKLOADS = {
    "": ["pods", "services", "configmaps", "persistentvolumeclaims"],
    "apps": ["deployments"],
    "batch": ["jobs"],
    "kubeflow.org": ["pytorchjobs", "pytorchjobs/scale"],
}
_READ_ONLY = [
    "namespaces",
    "pods/log",
    "events",
    "resourcequotas",
    "limitranges",
    "serviceaccounts",
]


def _rule(group: str, resources: list[str], verbs: list[str]) -> Json:
    return {"apiGroups": [group], "resources": resources, "verbs": verbs}


_VIEWER_RULES = [
    *(_rule(group, resources, _READ) for group, resources in _WORKLOADS.items()),
    _rule("", _READ_ONLY, _READ),
    _rule(_RBAC, ["rolebindings"], _READ),
]
ROLES = {
    "viewer": _VIEWER_RULES,
    "editor": [
        *_VIEWER_RULES,
        *(_rule(group, resources, _CHANGE) for group, resources in _WORKLOADS.items()),
        _rule("", ["secrets"], [*_READ, *_CHANGE]),
        _rule("", ["pods/exec", "pods/portforward"], ["get", "create"]),
    ],
}


@dataclass(frozen=True)
class Member:
    name: str
    is_group: bool
    role: str


def members_of(project: Cluster) -> list[Member]:
    firsts = (
        (each["subjects"][0], each["roleRef"]["name"].removeprefix("paceline-"))
        for each in project.find("RoleBinding", _MEMBER_LABEL)
        if each.get("subjects")
    )
    return [Member(subject["name"], subject["kind"] == "Group", role) for subject, role in firsts]


def add(project: Cluster, member: Member) -> None:
    """Add a member, or change an existing member's role."""
    if member.role not in ROLES:
        raise InvalidValue(f"--role is '{member.role}'. Give {' or '.join(ROLES)}.")
    name, labels = _object_name(member.name, member.is_group), {_MEMBER_LABEL: "true"}
    kind = "Group" if member.is_group else "User"
    subjects: list[Json] = [{"apiGroup": _RBAC, "kind": kind, "name": member.name}]
    if not member.is_group:
        account = {"apiVersion": "v1", "kind": "ServiceAccount"}
        project.apply({**account, "metadata": {"name": name, "labels": labels}})
        subjects.append({"kind": "ServiceAccount", "name": name})
    wanted = binding(name, member.role, subjects, labels)
    if (before := project.get("RoleBinding", name)) and before["roleRef"] != wanted["roleRef"]:
        project.delete("RoleBinding", name)  # its role cannot be changed
    project.apply(wanted)


def remove(project: Cluster, member: str, is_group: bool) -> list[str]:
    """Remove a member, and stop their notebooks, which have editor rights. Return those names."""
    name = _binding_of(project, member, is_group)
    project.delete("RoleBinding", name)
    project.delete("ServiceAccount", name)  # so that no old kubeconfig works if they come back
    # An editor can make a token that never expires, for any account here.
    for secret in project.find("Secret", fields="type=kubernetes.io/service-account-token"):
        project.delete("Secret", name_of(secret))
    logins = (member, f"system:serviceaccount:{project.namespace}:{name}")
    theirs = [each.name for each in notebooks.listed(project) if each.owner in logins]
    for notebook in theirs:
        notebooks.stop(project, notebook)
    return theirs


def kubeconfig(project: Cluster, member: str, hours: float) -> tuple[Json, str]:
    """Return a member's kubeconfig and its expiry, which the cluster may set earlier than asked."""
    if not _SHORTEST_SECONDS <= hours * 3600 <= _LONGEST_SECONDS:
        raise InvalidValue(f"--hours is {hours:g}. Give from 0.17, ten minutes, up to 8784.")
    account = _binding_of(project, member, is_group=False)
    request = {"kind": "TokenRequest", "spec": {"expirationSeconds": int(hours * 3600)}}
    path = f"{project.path('ServiceAccount', account)}/token"
    token = project.json("POST", path, f"issue a token for {member}", {}, request)["status"]
    own, name = project.login.configuration, project.namespace
    server: Json = {"server": own.host}
    if not own.verify_ssl:
        server["insecure-skip-tls-verify"] = True
    elif own.ssl_ca_cert:
        authority = Path(own.ssl_ca_cert).read_bytes()
        server["certificate-authority-data"] = base64.b64encode(authority).decode()
    if getattr(own, "tls_server_name", None):
        server["tls-server-name"] = own.tls_server_name
    context = {"cluster": name, "user": f"{account}@{name}", "namespace": name}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "contexts": [{"name": name, "context": context}],
        "clusters": [{"name": name, "cluster": server}],
        "users": [{"name": context["user"], "user": {"token": token["token"]}}],
    }
    return config, token["expirationTimestamp"]


def role_objects() -> list[Json]:
    own = {"apiVersion": f"{_RBAC}/v1", "kind": "Role"}
    return [
        {**own, "metadata": {"name": f"paceline-{name}"}, "rules": rules}
        for name, rules in ROLES.items()
    ]


def binding(name: str, role: str, subjects: list[Json], labels: dict[str, str]) -> Json:
    return {
        "apiVersion": f"{_RBAC}/v1",
        "kind": "RoleBinding",
        "metadata": {"name": name, "labels": labels},
        "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": f"paceline-{role}"},
        "subjects": subjects,
    }


def _object_name(member: str, is_group: bool) -> str:
    """Name a member's RoleBinding and ServiceAccount. An SSO name may hold any character."""
    if not re.fullmatch(r"\S(.{0,250}\S)?", member) or member.startswith("system:"):
        raise InvalidValue(
            f"{member!r} cannot be a member. Give the name that your login gives a user or a group."
        )
    digest = hashlib.sha256(member.encode()).hexdigest()[:8]
    return f"{'group' if is_group else 'member'}-{dns_safe(member)}-{digest}"


def _binding_of(project: Cluster, member: str, is_group: bool) -> str:
    if project.get("RoleBinding", name := _object_name(member, is_group)):
        return name
    others = members_of(project)
    hint = did_you_mean(member, (each.name for each in others if each.is_group == is_group))
    if any(each.name == member for each in others):
        hint = " That is a user." if is_group else " That is a group."
    raise NotFound(
        f"{project.namespace} has no {'group' if is_group else 'member'} '{member}'.{hint} "
        "`paceline project ls` lists the members."
    )
