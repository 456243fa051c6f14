"""Installing, leading, gang scheduling and uninstalling."""

import json
import signal
import subprocess

import pytest
import yaml
from support.cli import PACELINE
from support.manifests import UPSTREAM, upstream_manifests
from support.operated import apply, job, pods_of, status_of, until, until_state
from support.site import CONTEXT, OPERATOR_IMAGE

OWN_PODS = "app.kubernetes.io/name=paceline-operator"


def leader(site):
    return site.kubectl(
        "get", "lease", "paceline-operator", "-o", "jsonpath={.spec.holderIdentity}"
    )


@pytest.mark.xdist_group("crds")
def test_from_a_printed_install_to_an_uninstall_that_leaves_jobs_alone(no_operator, cli, site):
    here = ["-n", site.namespace, "--context", CONTEXT]
    install = ["operator", "install", "--image", OPERATOR_IMAGE, *here]
    site.kubectl("create", "deployment", "training-operator", "--image=busybox:stable")
    for words in (install, ["operator", "run", *here]):
        assert "Kubeflow's operator runs here" in cli(*words, status=1)
    site.kubectl("delete", "deployment", "training-operator")

    printed = subprocess.check_output(
        [*PACELINE, *install, "--print", "--replicas", "2"], text=True
    )
    site.kubectl("apply", "-f", "-", input=printed)
    site.kubectl("rollout", "status", "deployment/paceline-operator", "--timeout=120s")
    account = f"--as=system:serviceaccount:{site.namespace}:paceline-operator"
    for right in (
        "get secrets",
        "create pods --subresource=exec",
        "update pytorchjobs",
        "list deployments",
    ):
        assert (
            subprocess.run(site.command("auth", "can-i", *right.split(), account)).returncode == 1
        )
    assert "already watches all namespaces" in cli(*install, "-n", "default", status=2)
    for name in (name for name, accepted in upstream_manifests().items() if accepted == "yes"):
        documents = filter(None, yaml.safe_load_all((UPSTREAM / "manifests" / name).read_text()))
        for each in (each for each in documents if each["kind"] == "PyTorchJob"):
            each["metadata"]["namespace"] = site.namespace
            site.kubectl("create", "--dry-run=server", "-f", "-", input=json.dumps(each))

    first = until(lambda: leader(site))
    site.kubectl("delete", "pod", first)
    until(lambda: leader(site) not in ("", first))
    apply(site, job("j", workers=0))
    until_state(site, "j", "Running")
    uid = pods_of(site, "j")["j-master-0"]["metadata"]["uid"]

    assert "The CRD stays" in cli("operator", "uninstall", *here)
    assert not site.items(
        "deployments,pods,configmaps,roles,clusterroles,clusterrolebindings", OWN_PODS
    )
    assert pods_of(site, "j")["j-master-0"]["metadata"]["uid"] == uid

    running = cli.start("operator", "run", "--watch", site.namespace, "--context", CONTEXT)
    apply(site, job("k", "true", workers=0))
    until_state(site, "k", "Succeeded")
    running.process.send_signal(signal.SIGINT)
    running.finish()
    assert pods_of(site, "j")["j-master-0"]["metadata"]["uid"] == uid


def pod_group_crd(group, version):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "schema": schema}
    names = {"kind": "PodGroup", "plural": "podgroups"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"podgroups.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved"},
        },
        "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": [served]},
    }


@pytest.mark.parametrize(
    "scheduler", ["volcano", pytest.param("coscheduler", marks=pytest.mark.thorough)]
)
@pytest.mark.thorough
def test_a_gang_gets_a_pod_group(scheduler, operator, cli, site):
    """The test plays the scheduler."""
    is_volcano = scheduler == "volcano"
    group, version = (
        ("scheduling.volcano.sh", "v1beta1") if is_volcano else ("scheduling.x-k8s.io", "v1alpha1")
    )
    kind = f"podgroups.{group}"
    apply(site, pod_group_crd(group, version))
    site.kubectl("wait", f"crd/{kind}", "--for=condition=Established")
    site.install_operator(cli, "--gang-scheduler", scheduler)
    until(lambda: len(site.items("pods", OWN_PODS)) == 1)
    resources = {"resources": {"requests": {"cpu": "250m"}, "limits": {"memory": "1Ki"}}}
    policy = {"schedulingPolicy": {"queue": "team", "scheduleTimeoutSeconds": 9}}
    apply(site, job("j", container=resources, workers=2, runPolicy=policy))

    (made,) = until(lambda: site.items(kind))
    own = {"queue": "team"} if is_volcano else {"scheduleTimeoutSeconds": 9}
    assert made["spec"] == {
        "minMember": 3,
        "minResources": {"cpu": "750m", "memory": "3072"},
        **own,
    }
    if is_volcano:
        held = status_of(site, "j")
        assert ("lastReconcileTime" in held, "startTime" in held, pods_of(site, "j")) == (
            True,
            False,
            {},
        )
        site.kubectl("patch", kind, "j", "--type=merge", "-p", '{"status": {"phase": "Inqueue"}}')
    pod = until(lambda: pods_of(site, "j").get("j-worker-1"))
    section, key = (
        ("annotations", "scheduling.k8s.io/group-name")
        if is_volcano
        else ("labels", f"{group}/pod-group")
    )
    assert (pod["spec"]["schedulerName"], pod["metadata"][section][key]) == (scheduler, "j")
    site.kubectl("scale", "pytorchjob", "j", "--replicas=1")
    until(lambda: site.items(kind)[0]["spec"]["minMember"] == 2)
    site.kubectl(
        "patch",
        "pytorchjob",
        "j",
        "--type=merge",
        "-p",
        '{"spec": {"runPolicy": {"activeDeadlineSeconds": 1}}}',
    )
    until(lambda: not site.items(kind) and not pods_of(site, "j"))
