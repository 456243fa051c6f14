"""Runs whose store is a bucket that cannot serve them."""

import pytest
from support.cli import wait_for, write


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
