"""What the members of a project may do. Kubernetes enforces it."""

import hashlib
import re

from paceline.common.records import Json
from paceline.errors import InvalidValue
from paceline.job.names import dns_safe

MEMBER_LABEL = "paceline/member"
NOTEBOOK_ACCOUNT = "paceline-notebook"
RBAC = "rbac.authorization.k8s.io"

_READ, _CHANGE = ["get", "list", "watch"], ["create", "update", "patch", "delete"]
_WORK = {
    "": ["pods", "services", "configmaps", "persistentvolumeclaims"],
    "batch": ["jobs"],
    "kubeflow.org": ["pytorchjobs", "pytorchjobs/scale"],
}
_FACTS = ["namespaces", "pods/log", "events", "resourcequotas", "limitranges", "serviceaccounts"]


def _rule(group: str, resources: list[str], verbs: list[str]) -> Json:
    return {"apiGroups": [group], "resources": resources, "verbs": verbs}


_LOOKING = [
    *(_rule(group, resources, _READ) for group, resources in _WORK.items()),
    _rule("", _FACTS, _READ),
    _rule(RBAC, ["rolebindings"], _READ),
]
ROLES = {
    "viewer": _LOOKING,
    "editor": [
        *_LOOKING,
        *(_rule(group, resources, _CHANGE) for group, resources in _WORK.items()),
        _rule("", ["secrets"], [*_READ, *_CHANGE]),
        _rule("", ["pods/exec", "pods/portforward"], ["get", "create"]),
    ],
}


def role_objects() -> list[Json]:
    own = {"apiVersion": f"{RBAC}/v1", "kind": "Role"}
    return [
        {**own, "metadata": {"name": f"paceline-{name}"}, "rules": rules}
        for name, rules in ROLES.items()
    ]


def binding(name: str, role: str, subjects: list[Json], labels: dict[str, str]) -> Json:
    return {
        "apiVersion": f"{RBAC}/v1",
        "kind": "RoleBinding",
        "metadata": {"name": name, "labels": labels},
        "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": f"paceline-{role}"},
        "subjects": subjects,
    }


def object_name(member: str, is_group: bool) -> str:
    """Of its binding and its account. An SSO name may hold any character."""
    if not re.fullmatch(r"\S(.{0,250}\S)?", member) or member.startswith("system:"):
        raise InvalidValue(
            f"{member!r} cannot be a member. Give the name that your login gives a user or a group."
        )
    digest = hashlib.sha256(member.encode()).hexdigest()[:8]
    return f"{'group' if is_group else 'member'}-{dns_safe(member)}-{digest}"
