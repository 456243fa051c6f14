"""A model that was trained on the cluster, served there on a stock image."""

import contextlib
import signal

import pytest
import torch
from support import faults
from support.accuracy import images_in
from support.cli import ROOT, wait_for, write
from support.serving import address_in, infer, kserve_accuracies, output_of, tensor, triton_accuracy
from support.site import IMAGE

from paceline import models

# Clients that keep their connections and never try twice. They print each version that they meet.
LOAD = """
import http.client, json, os, threading
headers, seen = {"Authorization": "Bearer " + os.environ["PACELINE_SERVE_TOKEN"]}, set()
tensor = {"name": "input", "datatype": "FP32", "shape": [1, 1, 28, 28], "data": [0] * 784}
body = json.dumps({"inputs": [tensor]})

def call():
    connection = http.client.HTTPConnection("model-fashion-production", 8000, timeout=60)
    while True:
        try:
            connection.request("POST", "/v2/models/fashion/infer", body, headers)
            said = "version " + json.load(connection.getresponse())["model_version"]
        except Exception as error:
            said = f"FAILED {error!r}"
            connection.close()
        if said not in seen:
            seen.add(said)
            print(said, flush=True)
        threading.Event().wait(0.02)

for _ in range(8):
    threading.Thread(target=call).start()
"""


@contextlib.contextmanager
def connected(cli, name):
    command = cli.start("deployment", "connect", name)
    try:
        yield address_in(command)
    finally:
        command.process.send_signal(signal.SIGINT)
    command.finish()


@pytest.mark.parametrize("is_whole", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_the_example_is_served_through_a_moved_alias_and_a_deleted_replica(cli, site, is_whole):
    faults.copy_example()
    short = ["--env", "FASHION_MNIST_DIR=sample", "--config", "searcher.max_length={batches: 20}"]
    cli("run", "example/const.yaml", "example", *short, "--on", "k8s")
    assert "--on k8s` fills" in cli("serve", "fashion", "--on", "k8s", status=2)
    register = ["models", "register", "fashion", "--from", "fashion-mnist", "--on", "k8s"]
    cli(*register, "--alias", "production")
    cli(*register, "--metric", "again=1")
    site.profile(image="absent:1", helper_image=IMAGE)  # the run's own comes first
    cli("serve", "fashion:production", "--on", "k8s", "--replicas", 2)
    (listed,) = cli.json("deployment", "ls")
    assert (listed["model"], listed["ready"], listed["image"]) == ("fashion:production", 2, IMAGE)

    token = cli("deployment", "token", "fashion:production").strip()
    images, labels = (each.numpy() for each in images_in(ROOT / "examples/fashion_mnist/sample"))
    headers = {"Authorization": f"Bearer {token}"}
    with connected(cli, "fashion-production") as url:
        assert infer(url).status == 401
        found = [triton_accuracy(url, images, labels, binary=True, headers=headers)]
        if is_whole:
            found += [triton_accuracy(url, images, labels, binary=False, headers=headers)]
            found += kserve_accuracies(url, images, labels, token)
    accuracy = models.describe("fashion:1", on="k8s").about["metrics"]["accuracy"]
    assert found == [pytest.approx(accuracy)] * len(found)

    secret = [{"secretRef": {"name": "model-fashion-production"}}]
    client = {"name": "load", "image": IMAGE, "command": ["python3", "-c", LOAD], "envFrom": secret}
    site.create("Pod", "load", spec={"containers": [client]})
    site.kubectl("wait", "pod/load", "--for=condition=Ready", "--timeout=120s")
    wait_for(lambda: site.kubectl("logs", "load"), pause=0.2)
    logs = ["logs", "-l", "paceline/deployment", "--tail=-1"]
    for count, number in enumerate([2, 1] * 10 if is_whole else [2], 1):
        models.alias(f"fashion:{number}", "production", on="k8s")
        wait_for(lambda n=count: site.kubectl(*logs).count("now serving") == 2 * n, pause=0.2)
    site.kubectl("delete", "pod", site.names("pods", "paceline/deployment")[0])
    site.kubectl("rollout", "status", "deployment/model-fashion-production")
    assert sorted(site.kubectl("logs", "load").splitlines()) == ["version 1", "version 2"]

    assert "now serving fashion:2" in cli("deployment", "logs", "fashion-production")
    cli("deployment", "stop", "fashion-production")
    assert not site.names("deployments,services,configmaps,secrets,pods", "paceline/deployment")


@pytest.mark.thorough
def test_a_model_in_a_bucket_is_served_and_a_failed_update_is_undone(cli, site, s3):
    model, flags = torch.nn.Linear(1, 1), ["m", "--on", "k8s", *s3.split(), "--no-token"]
    models.register("m", model, example=torch.ones(2, 1), store="s3://runs/team")
    broken = ["--handler", write("h.py", "import nowhere")]
    assert "No module named 'nowhere'" in cli("serve", *flags, *broken, status=1)
    assert not site.names("deployments,configmaps,secrets", "paceline/deployment")
    cli("serve", *flags)
    before = site.names("pods", "paceline/deployment")
    assert "m stays as it was" in cli("serve", *flags, *broken, status=1)
    cli("serve", *flags)
    wait_for(lambda: site.names("pods", "paceline/deployment") == before, pause=0.5)
    with connected(cli, "m") as url:
        answer = output_of(infer(url, tensor("input", [[0.0]])))
    assert answer.item() == pytest.approx(model.bias.item())

    said = cli("serve", *flags, "--render", "deployment", "--name", "other")
    objects = "".join(line for line in said.splitlines(True) if not line.startswith("paceline:"))
    site.kubectl("create", "--dry-run=server", "-f", "-", input=objects)
    assert "dummy/secret" not in said
