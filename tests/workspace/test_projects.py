"""Projects and their members, against the fake API server."""

import pytest
from support.fake_kube import FakeKube
from support.manifests import core

from paceline.backends.kubernetes.settings import Settings
from paceline.errors import ClusterError, InvalidValue, NotFound
from paceline.workspace import members, projects
from paceline.workspace.members import Member
from paceline.workspace.projects import Project

STORAGE = Settings(storage_class="shared")


@pytest.fixture
def kube(tmp_path):
    with FakeKube(tmp_path) as server:
        server.add({"kind": "StorageClass", "metadata": {"name": "shared"}, "provisioner": "nfs"})
        projects.create(server.cluster(), Project("lab", "vision", {"cpu": "8"}), STORAGE)
        yield server


def test_creating_a_project_again_changes_only_what_is_given(kube):
    projects.create(kube.cluster(), Project("lab", quota={"gpus": "2"}), STORAGE)
    (summary,) = projects.summaries(kube.cluster())
    assert (summary.namespace, summary.workspace) == ("p-lab", "vision")
    assert {name: each["allowed"] for name, each in summary.quota.items()} == {
        "cpu": "8",
        "gpus": "2",
    }


def test_a_namespace_that_is_no_project_is_neither_taken_over_nor_deleted(kube):
    other = kube.add(core("Namespace", "p-other"))
    with pytest.raises(InvalidValue, match="is no project"):
        projects.create(kube.cluster(), Project("other"), STORAGE)
    with pytest.raises(NotFound):
        projects.remove(kube.cluster(), "other")
    assert kube.get("Namespace", "p-other") == other


def test_a_member_has_one_role_and_loses_their_account_when_removed(kube):
    project, accounts = projects.administered(kube.cluster(), "lab"), kube.names("ServiceAccount")
    for role in ("viewer", "editor"):
        members.add(project, member := Member("ada@example.com", False, role))
        assert members.members_of(project) == [member]
    assert len(kube.names("ServiceAccount")) == len(accounts) + 1
    members.remove(project, member.name, is_group=False)
    assert (members.members_of(project), kube.names("ServiceAccount")) == ([], accounts)


def test_only_an_admin_manages_members(kube):
    kube.denied.add(("create", "RoleBinding"))
    with pytest.raises(ClusterError, match="only an admin"):
        projects.administered(kube.cluster(), "lab")
