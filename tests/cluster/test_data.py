"""Data into jobs on the cluster, and models out of them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.accuracy import accuracy_of
from support.cli import ROOT, write
from support.site import s3_client
from support.trees import make_tree, tree

import paceline
from paceline.client.stores import folder_at


@pytest.mark.thorough
def test_a_dataset_goes_from_s3_into_a_job_and_the_model_comes_back(cli, site, s3):
    shutil.copytree(ROOT / "examples/fashion_mnist", "code", ignore=lambda *_: ["sample"])
    with Path("code/train.py").open("a") as script:
        script.write("    paceline.models.register('inside')\n")
    subprocess.check_call([sys.executable, ROOT / "tools/testcluster/few_images.py", "../few"])
    for name, content in tree("../few").items():
        s3_client(os.environ["AWS_ENDPOINT_URL"]).put_object(
            Bucket="runs", Key=f"fashion/{name}", Body=content
        )
    site.claim("shared")
    said = cli(
        *("run", "code/const.yaml", "code", "--on", "k8s", "--claim", "shared:/data"),
        *("--data", "s3://runs/fashion:/data/set", "--env", "FASHION_MNIST_DIR=/data/set"),
        *("--env", "AWS_ENDPOINT_URL=http://s3:9000", "--config", "searcher.max_length.epochs=1"),
    )
    assert (said.count("/data/set holds s3"), said.count("/data/set already holds")) in {
        (1, 1),
        (1, 0),
    }
    trained = paceline.get_run("fashion-mnist").metrics()[-1].metrics["accuracy"]
    cli("models", "register", "outside", "--from", "fashion-mnist")
    cli("rm", "fashion-mnist")
    for name, where in (("inside", {"on": "k8s"}), ("outside", {})):
        about = paceline.models.pull(name, name, **where).about
        assert [used["source"] for used in about["data"]] == ["s3://runs/fashion"]
        assert about["metrics"]["accuracy"] == trained > 0.2
        assert accuracy_of(name, Path("../few")) == pytest.approx(trained, abs=1e-9)


@pytest.mark.thorough
def test_a_named_dataset_follows_a_run_to_the_cluster_and_into_each_pod(cli, site):
    paceline.data.push("d", make_tree("../src", {"sub/a": b"one"}))
    script = write("t.py", "print('has', open('/data/sub/a').read())")
    said = cli("run", script, "--on", "k8s", "--nodes", 2, "--user", 1000, "--data", "d:/data")
    assert (said.count("/data holds d:1"), said.count("has one")) == (2, 2)
    assert cli.json("data", "ls", "--on", "k8s")[0]["digest"] == paceline.data.ls()[0].digest


@pytest.mark.thorough
def test_a_pull_from_a_claim_sees_a_change_that_keeps_the_size(site):
    site.claim("shared")
    for content in (b"one", b"two"):
        folder_at("claim://shared/set", {}).write("a", content)
        paceline.data.pull("claim://shared/set", "copy")
        assert tree("copy") == {"a": content}
