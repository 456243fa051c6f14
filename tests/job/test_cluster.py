"""Settings, profiles and the objects that they give. No cluster is asked."""

import base64
import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.cli import ROOT, write
from support.experiments import experiment
from support.manifests import manifest, shell

import paceline
from paceline.client import render
from paceline.client.configure import settings_for
from paceline.errors import UsageError
from paceline.kubeflow import api_objects
from paceline.kubeflow.patch import patched

PROFILES = """
[profiles.default]
namespace = "vision"
cpu = 2
pip = ["a"]

[profiles.big]
on = "k8s"
cpu = "16"
node_selector = { zone = "a" }
[profiles.big.pod_patch.spec]
hostIPC = true
"""


def pod_of(target="t.py", **options):
    write("t.py", "")
    objects = render(target, to="job", **options).objects
    return objects[-1]["spec"]["template"]


def variables_of(pod):
    return {entry["name"]: entry.get("value") for entry in pod["spec"]["containers"][0]["env"]}


def test_flags_come_before_a_named_profile_and_that_before_the_default(monkeypatch):
    write("paceline.toml", PROFILES)
    monkeypatch.chdir(Path(write("deep/er/x", "")).parent)
    settings = settings_for({"profile": "big", "pip": "b", "kube_context": "c"})
    assert settings.given() == {
        "on": "k8s",
        "namespace": "vision",
        "cpu": "16",
        "pip": ["b"],
        "context": "c",
        "node_selector": {"zone": "a"},
        "pod_patch": {"spec": {"hostIPC": True}},
    }
    assert settings_for({}).on == "local"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[profiles.default]\n\nimmage = 'x'", ":3: unknown key 'immage'. Did you mean 'image'?"),
        ("[profiles.default]\nmemory = '16GB'", ":2: memory is '16GB'. Give a quantity"),
        ("[profiles.default]\nmemory = 16", ":2: memory is '16'. Give a quantity"),
        ("[profiles.default]\nclaims = ['data']", "Give NAME:/PATH"),
        ("[profiles.default]\nstore = 's3://k:hush@b'", "store is 's3://b'"),
        ("[profiles.default]\nstore = 'claim://c/../x'", "Give claim://NAME"),
        ("[profiles.default]\npip = 'x @ https://u:hush@h/x.whl'", "holds a password"),
        ("[profiles.default]\npod_patch = 'absent.yaml'", "absent.yaml cannot be read"),
        ("[profiles.default]\npod_patch = {containers = []}", "only metadata and spec"),
        ("image = 'x'", ":1: 'image' is outside any profile"),
        ("[profiles.default]\nimage = x", "line 2"),
        ("version = 2", "Upgrade"),
        ("a = " + "[" * 5000, "paceline.toml"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_wrong_profile_is_placed_and_explained(text, words):
    write("paceline.toml", text)
    with pytest.raises(UsageError) as raised:
        settings_for({})
    assert words in str(raised.value)
    assert "hush" not in str(raised.value)


def test_wrong_options_are_refused_before_any_cluster_is_asked(monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", "absent")

    def patch_with(name, value):
        return {"spec": {"containers": [{"env": [{"name": name, "value": value}]}]}}

    patch = patch_with("HF_TOKEN", "hush")
    for options, words in (
        ({"imgae": "x"}, "Did you mean 'image'"),
        ({"on": "kubernetes"}, "local or k8s"),
        ({"profile": "big"}, "there is no paceline.toml"),
        ({"pod_patch": patch}, "--secret HF_TOKEN"),
        ({"pod_patch": patch_with("DB", "postgres://u:hush@h")}, "--secret DB"),
        ({"store": "s3://bucket"}, "--on k8s"),
        ({"store": "s3:/bucket", "on": "k8s"}, "--store: store is 's3:/bucket'"),
        ({"pip": "absent.txt", "on": "k8s"}, "absent.txt is no file"),
        ({"args": "abc"}, "Give a list"),
        ({"storage_class": "A B"}, "--storage-class: "),
        ({"claims": "data"}, "--claim: "),
    ):
        with pytest.raises(UsageError, match=words):
            paceline.submit(write("t.py", ""), **options)


@pytest.mark.parametrize(
    ("cluster", "nproc", "ranks", "threads"),
    [
        ({}, None, "1", None),
        ({"cpu": "2"}, None, "2", "1"),
        ({"cpu": "500m"}, None, "1", "1"),
        ({"cpu": "32", "gpus": 8}, None, "8", "4"),
        ({"cpu": "8"}, 2, "2", "4"),
        (
            {"pod_patch": {"spec": {"containers": [{"resources": {"limits": {"cpu": 3}}}]}}},
            1,
            "1",
            "3",
        ),
    ],
)
def test_ranks_and_threads_come_from_the_limits(cluster, nproc, ranks, threads):
    variables = variables_of(pod_of(nproc=nproc, **cluster))
    assert (variables["PET_NPROC_PER_NODE"], variables.get("OMP_NUM_THREADS")) == (ranks, threads)


def test_a_composed_pod_has_shared_memory_no_sidecar_and_time_to_save():
    pod = pod_of()
    assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in pod["spec"]["volumes"]
    assert pod["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"
    assert pod["spec"]["terminationGracePeriodSeconds"] > 600


def test_the_registry_prefix_covers_every_image_once():
    patch = {"spec": {"initContainers": [{"name": "a", "image": "site.test/m/busybox"}]}}
    manifest = ROOT / "examples/pytorchjob/elastic.yaml"
    for target in ("t.py", manifest):
        spec = pod_of(target, registry="site.test/m/", pod_patch=patch)["spec"]
        images = [each["image"] for each in (*spec["initContainers"], *spec["containers"])]
        assert all(
            image.startswith("site.test/m/") and image.count("site") == 1 for image in images
        )


def test_a_profile_does_not_replace_a_manifests_image_and_a_flag_does():
    write("paceline.toml", "[profiles.default]\nimage = 'mine'")
    manifest = ROOT / "examples/pytorchjob/elastic.yaml"
    images = [
        pod_of(manifest, **flags)["spec"]["containers"][0]["image"]
        for flags in ({}, {"image": "i"})
    ]
    assert images == ["fashion-mnist:1", "i"]


def test_flags_reach_all_of_a_manifests_pod():
    own = shell("true", resources={"limits": {"nvidia.com/gpu": 1, "cpu": 1}})
    job = manifest(own, workers=0, pod={"initContainers": [shell("true", name="first")]})
    spec = pod_of(write("job.yaml", json.dumps(job)), gpus=0, user=1000)["spec"]
    assert list(spec["containers"][0]["resources"]["limits"]) == ["cpu"]
    assert spec["initContainers"][0]["securityContext"]["capabilities"] == {"drop": ["ALL"]}


@pytest.mark.parametrize("time", ["00:00:01.25Z", "08:00:01.250000000+08:00"])
def test_the_stamp_of_a_log_is_read_in_any_time_zone(time):
    assert api_objects.seconds(f"1970-01-01T{time}") == 1.25


def test_a_patch_merges_lists_by_name_and_removes_by_null():
    original = {"env": [{"name": "A", "valueFrom": {}}, {"name": "B"}], "args": ["x"], "gone": 1}
    patch = {"env": [{"name": "A", "value": "1"}], "args": ["y"], "gone": None}
    assert patched(original, patch) == {
        "env": [{"name": "B"}, {"name": "A", "value": "1"}],
        "args": ["y"],
    }


def test_a_script_that_would_not_be_sent_is_refused():
    write("src/.gitignore", "t.py")
    with pytest.raises(UsageError, match="an ignore file lists it"):
        pod_of(write("src/t.py", ""))
    with pytest.raises(UsageError, match="Give it as CONTEXT"):
        render("t.py", "src", to="job")


def test_the_pod_side_imports_without_anything_but_torch_numpy_and_fsspec():
    objects = render(write("t.py", ""), to="job").objects
    sent = next(each for each in objects if each["kind"] == "ConfigMap")["binaryData"]
    zipfile.ZipFile(io.BytesIO(base64.b64decode(sent["paceline.zip"]))).extractall("lib")
    program = """
        import pkgutil, sys
        sys.modules.update(dict.fromkeys(sys.argv[1:]))
        import paceline
        assert paceline.__file__.endswith("lib/paceline/__init__.py")
        for module in pkgutil.walk_packages(paceline.__path__, "paceline."):
            if not module.name.endswith("__main__"):
                __import__(module.name)
    """
    absent = (
        "kubernetes pathspec plotille psutil pydantic rich ruamel safetensors tensorboard typer"
    )
    subprocess.run([sys.executable, write("lib/check.py", program), *absent.split()], check=True)


@pytest.mark.parametrize(
    ("resources", "cluster", "size"),
    [
        ({"slots_per_trial": 16}, {"gpus": 8}, (2, "8", "8")),
        ({"slots_per_trial": 12}, {"gpus": 8}, (2, "6", "6")),
        ({"slots_per_trial": 1}, {"gpus": 8}, (1, "1", "1")),
        ({"slots_per_trial": 0}, {"gpus": 8}, (1, "1", None)),
        ({"slots_per_trial": 4}, {"cpu": "2"}, (2, "2", None)),
        ({"slots_per_trial": 4, "is_single_node": True}, {}, (1, "4", None)),
    ],
)
def test_slots_are_spread_evenly_over_as_few_nodes_as_hold_them(resources, cluster, size):
    config = experiment(resources=resources, hyperparameters={"global_batch_size": 48})
    spec = render(config, to="job", **cluster).objects[-1]["spec"]
    limits = spec["template"]["spec"]["containers"][0].get("resources", {}).get("limits", {})
    ranks = variables_of(spec["template"])["PET_NPROC_PER_NODE"]
    assert (spec["completions"], ranks, limits.get("nvidia.com/gpu")) == size


def disk_of(pod):
    resources = pod["spec"]["containers"][0].get("resources", {})
    return [resources.get(key, {}).get("ephemeral-storage") for key in ("requests", "limits")]


BUCKET = {"store": "s3://bucket", "forward_credentials": False}
URL_DATA = {"data": ["https://data.test/rows.csv:/data/rows"]}


@pytest.mark.parametrize(
    ("options", "disk"),
    [
        ({}, [None, None]),
        (BUCKET, ["2Gi", None]),
        ({**BUCKET, "gpus": 8}, ["10Gi", None]),
        ({**BUCKET, "queue": "team"}, [None, None]),
        ({**BUCKET, "queue": "team", "disk": "1Ti"}, ["1Ti", "1Ti"]),
        (URL_DATA, ["2Gi", None]),
        ({**URL_DATA, "claims": ["big:/data"]}, [None, None]),
    ],
)
def test_a_pod_asks_for_disk_where_it_stages_files_on_its_node(options, disk):
    assert disk_of(pod_of(**options)) == disk
