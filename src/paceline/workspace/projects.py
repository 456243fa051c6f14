"""Make, list and delete projects. A project is a namespace: paceline keeps no list of its own."""

from dataclasses import dataclass

from paceline.backends.kubernetes import pvc
from paceline.backends.kubernetes.settings import Settings
from paceline.common.records import Json
from paceline.errors import ClusterError, InvalidValue, NotFound
from paceline.kube.api import Cluster, Refused
from paceline.kubeflow.api_objects import is_leaving, name_of
from paceline.workspace import project_objects as own
from paceline.workspace.members import Member, members_of
from paceline.workspace.project_objects import Project, namespace_of


@dataclass(frozen=True)
class Summary:
    name: str
    workspace: str
    namespace: str
    members: list[Member]
    quota: dict[str, dict[str, str]]
    """What is `used`, and what is `allowed`."""


def create(cluster: Cluster, project: Project, storage: Settings) -> str | None:
    """Again, it changes what is given. Returns why there is no store claim, if there is none."""
    inside = cluster.within(name := namespace_of(project.name))
    before = cluster.get("Namespace", name)
    if before and not _is_project(before):
        raise InvalidValue(f"the namespace {name} exists, and is no project. Choose another name.")
    if before and is_leaving(before):
        raise InvalidValue(f"{name} is still being deleted. Try again when it has gone.")
    has_secret = inside.get("Secret", own.PULL_SECRET) is not None
    contents = project.contents(inside.get("ResourceQuota", own.QUOTA), has_secret)
    obstacle = pvc.class_that_cannot_share(inside, storage)
    cluster.apply(project.namespace(before))
    claim = pvc.claim_for(pvc.project_store(storage), pvc.SHARED)
    if not obstacle and not inside.get(claim["kind"], name_of(claim)):
        inside.create(claim)  # first: a new quota refuses everything until it has been counted
    for each in contents:
        inside.apply(each)
    return obstacle


def within(cluster: Cluster, project: str) -> Cluster:
    found = cluster.get("Namespace", namespace_of(project))
    if found is None or not _is_project(found):
        raise NotFound(f"there is no project '{project}'. `paceline project ls` lists them.")
    return cluster.within(name_of(found))


def administered(cluster: Cluster, project: str) -> Cluster:
    """As `within`, for someone who may change its members."""
    if not (inside := within(cluster, project)).may("create", "RoleBinding"):
        raise ClusterError(f"only an admin of the cluster manages {project}'s members. Ask one.")
    return inside


def summaries(cluster: Cluster) -> list[Summary]:
    """For someone who may not list namespaces, the one of their context."""
    try:
        spaces = cluster.find("Namespace", own.PROJECT_LABEL)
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
    quota = inside.get("ResourceQuota", own.QUOTA) or {}
    hard, used = quota.get("spec", {}).get("hard", {}), quota.get("status", {}).get("used", {})
    return Summary(
        labels[own.PROJECT_LABEL],
        labels.get(own.WORKSPACE_LABEL, ""),
        name_of(namespace),
        members_of(inside),
        {
            name: {"used": used.get(key, "0"), "allowed": hard[key]}
            for name, key in own.QUOTA_KEYS.items()
            if key in hard
        },
    )


def _is_project(namespace: Json) -> bool:
    return own.PROJECT_LABEL in namespace["metadata"].get("labels", {})
