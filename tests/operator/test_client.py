"""The Kubernetes client, against the fake API server."""

import pytest
from support.manifests import core, manifest

from paceline.errors import Unreachable
from paceline.kube.api import Refused


def test_objects_are_created_found_changed_and_deleted(kube):
    cluster = kube.cluster()
    cluster.create(core("Secret", "dry"), dry_run=True)
    cluster.apply(core("Secret", "a", stringData={"key": "x"}))
    cluster.apply(core("Secret", "b", type="other"))
    cluster.patch("Secret", "a", {"metadata": {"labels": {"app": "one"}}})
    assert [each["data"] for each in cluster.find("Secret", "app=one")] == [{"key": "eA=="}]
    assert cluster.find("Secret", "!app") == cluster.find("Secret", fields="type=other") != []
    assert cluster.within("elsewhere").find("Secret") == []
    for _ in range(2):
        cluster.delete("Secret", "a")
    assert (cluster.get("Secret", "a"), kube.names("Secret")) == (None, ["b"])


def test_a_taken_name_and_a_stale_version_are_conflicts(kube):
    cluster = kube.cluster()
    job = cluster.create(manifest())
    cluster.replace({**job, "status": {"startTime": "now"}}, "status")
    for request in (lambda: cluster.create(manifest()), lambda: cluster.replace(job)):
        with pytest.raises(Refused) as refusal:
            request()
        assert refusal.value.status == 409


def test_deleting_a_job_deletes_its_pods(kube):
    cluster = kube.cluster()
    kube.run_pod(kube.add_pod(cluster.create(manifest())))
    assert len(cluster.find("Pod", "job-name=j", "status.phase=Running")) == 1
    cluster.delete("PyTorchJob", "j")
    assert kube.all("Pod") == []


def test_the_client_knows_what_is_served_and_what_is_allowed(kube):
    kube.unserved.add("PyTorchJob")
    kube.denied.add(("list", "Namespace"))
    cluster = kube.cluster()
    assert (cluster.serves("Job"), cluster.serves("PyTorchJob")) == (True, False)
    assert (cluster.may("list", "Pod"), cluster.may("list", "Namespace")) == (True, False)
    with pytest.raises(Refused, match="Ask the cluster's admin") as refusal:
        cluster.find("Namespace")
    assert refusal.value.is_denied


def test_a_server_error_is_an_outage_and_an_expired_login_is_renewed(kube):
    cluster = kube.cluster()
    kube.fail("list", "Pod", 503)
    with pytest.raises(Unreachable, match="does not answer"):
        cluster.find("Pod")
    kube.fail("list", "Pod", 401)
    assert cluster.find("Pod") == []


def test_a_watch_brings_changes_until_its_version_expires(kube):
    cluster, since = kube.cluster(), {"resourceVersion": "1"}
    changes = cluster.watch(cluster.path("Secret"), since, 60)
    kube.add(core("Secret", "a"))
    assert next(changes)[0] == "ADDED"
    kube.remove("Secret", "a")
    assert next(changes)[0] == "DELETED"
    kube.expire_watches()
    assert list(changes) == []
    with pytest.raises(Refused, match="too old"):
        next(cluster.watch(cluster.path("Secret"), since, 60))
