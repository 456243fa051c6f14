"""The objects that install the operator, and the code that they ship."""

import base64
import contextlib
import importlib.metadata
import json
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from support.manifests import manifest

from paceline.errors import ClusterError, InvalidValue
from paceline.operator.installation import Installation, install, uninstall
from paceline.operator.scheduling import Gang
from paceline.operator.service import NAME, check_can_serve

CRD = "CustomResourceDefinition"


def objects_by_kind(**options):
    objects = Installation("image", "default", None, **options).objects()
    return {each["kind"]: each for each in objects}


def link_distribution(name, folder):
    """Put an installed distribution in `folder`, with all that it requires."""
    distribution = importlib.metadata.distribution(name)
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (folder / top).exists():
            (folder / top).symlink_to(distribution.locate_file(top))
    for required in map(Requirement, distribution.requires or ()):
        if not required.marker or required.marker.evaluate({"extra": ""}):
            link_distribution(required.name, folder)


def test_the_shipped_code_runs_a_job_with_only_pydantic_and_kubernetes(kube, tmp_path):
    """If this fails on an import, add the package to `_SHIPPED` in operator/installation.py."""
    code, image = tmp_path / "operator.zip", tmp_path / "image"
    code.write_bytes(base64.b64decode(objects_by_kind()["ConfigMap"]["binaryData"][code.name]))
    image.mkdir()
    for name in ("pydantic", "kubernetes"):
        link_distribution(name, image)
    kube.add(manifest(workers=0))

    def wait_until(condition):
        while not condition():
            assert process.poll() is None, process.stderr.read()
            with contextlib.suppress(AssertionError):
                kube.wait_until(condition, timeout=0.1)

    # -S hides the environment that the tests run in, with its copy of paceline.
    argv = [sys.executable, "-S", "-m", "paceline.operator", "--identity=pod"]
    env = {"PYTHONPATH": f"{code}:{image}", "KUBECONFIG": str(kube.kubeconfig)}
    with subprocess.Popen(argv, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: kube.names("Service"))
            assert kube.get("Lease", NAME)["spec"]["holderIdentity"] == "pod"
            kube.end_pod("j-master-0", 0)
            wait_until(lambda: "PyTorchJobSucceeded" in [e["reason"] for e in kube.all("Event")])
        finally:
            process.terminate()
    assert (process.returncode, kube.get("Lease", NAME)["spec"]["holderIdentity"]) == (0, "")


def test_each_object_fits_the_annotation_that_kubectl_apply_adds():
    for each in objects_by_kind().values():
        assert len(json.dumps(each)) < 256 * 1024


def test_it_refuses_to_run_beside_kubeflows_operator_unless_that_is_scaled_to_zero(kube):
    template = {"spec": {"containers": [{"image": "kubeflow/training-operator:v1"}]}}
    kube.add({"kind": "Deployment", "metadata": {"name": "any"}, "spec": {"template": template}})
    with pytest.raises(ClusterError, match="Kubeflow's operator runs here"):
        check_can_serve(kube.cluster(), None)
    kube.change("Deployment", "any", {"spec": {"replicas": 0}})
    kube.unserved.add("PodGroup")
    with pytest.raises(ClusterError, match="serves no PodGroup"):
        check_can_serve(kube.cluster(), Gang("volcano"))


@pytest.fixture
def installed(kube):
    """An operator for all namespaces, with the statuses that Kubernetes would have set."""
    established = {"conditions": [{"type": "Established", "status": "True"}]}
    ready = dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas", "observedGeneration"), 1)
    objects = objects_by_kind()
    kube.add({**objects[CRD], "status": established})
    kube.add({**objects["Deployment"], "status": ready})
    install(kube.cluster(), Installation("image", "default", None))


def test_installing_again_for_one_namespace_drops_the_right_to_all_jobs(installed, kube):
    jobs = f"{NAME}-default-jobs"
    assert jobs in kube.names("ClusterRoleBinding")
    with pytest.raises(InvalidValue, match="already watches all namespaces"):
        install(kube.cluster(), Installation("image", "team", "team"))
    install(kube.cluster(), Installation("image", "default", "team"))
    assert kube.get("RoleBinding", jobs, "team")
    assert jobs not in (*kube.names("ClusterRole"), *kube.names("ClusterRoleBinding"))


@pytest.mark.parametrize("has_job", [True, False])
def test_uninstalling_leaves_nothing_but_jobs_and_their_crd(has_job, installed, kube):
    if has_job:
        kube.add(manifest())
    assert ("The CRD stays" in uninstall(kube.cluster(), "default")) == has_job
    assert [kind for kind in objects_by_kind() if kube.all(kind)] == [CRD] * has_job
