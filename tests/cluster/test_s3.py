"""Runs whose store is a bucket that cannot serve them."""

import json

import pytest
from support.cli import wait_for, write

import paceline


def test_a_store_that_cannot_work_is_refused(cli, site, s3, monkeypatch):
    run = ["run", write("t.py", ""), "--on", "k8s"]
    assert "NoSuchBucket" in cli(*run, *s3.replace("runs/", "absent/").split(), status=1)
    assert "pods cannot reach S3" in cli(*run, "--store", "s3://runs", status=2)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-dummy")
    assert "SignatureDoesNotMatch" in cli(*run, *s3.split(), status=1)
    assert cli.json("ls") == site.items("jobs") == []


@pytest.mark.thorough
def test_pods_that_cannot_reach_the_store_say_so(cli, s3):
    cli(
        "run", write("t.py", ""), "--on", "k8s", "-d", *s3.replace("s3:9000", "absent:9000").split()
    )
    assert wait_for(lambda: "AWS_ENDPOINT_URL=URL" in cli("describe", "t"))


@pytest.mark.thorough
def test_rm_spares_a_run_that_may_be_on_another_cluster(cli, site, s3, monkeypatch, tmp_path):
    cli("run", write("t.py", "import time; time.sleep(600)"), "--on", "k8s", "-d", *s3.split())
    store = paceline.get_run("t").path.removesuffix("/runs/t")
    site.kubectl("delete", "job", "t", "--cascade=foreground")  # so it looks from elsewhere
    config = json.loads(site.kubectl("config", "view", "--minify", "--flatten", "-o", "json"))
    config["contexts"][0]["name"] = config["current-context"] = "other"
    with monkeypatch.context() as colleague:
        colleague.setenv("PACELINE_HOME", str(tmp_path / "colleague"))
        colleague.chdir(tmp_path)  # away from the profile
        colleague.setenv("KUBECONFIG", write("other.conf", json.dumps(config)))
        assert "on another cluster" in cli("rm", "t", "--store", store, status=2)
        cli("rm", "t", "--store", store, "--force")
