"""What a released format has stored opens, whole, in every later release.

`v1/store` was written by `paceline run line.py --seed 1 -- 3` in `v1/project`, by a run of
`halving.yaml`, and by `submit(double, args=[21])`. `v1-loop/store` has three runs of `own.py` on
two ranks, a dataset, a model, and a pointer that was written without a cluster.
`v1-frameworks/store` has a stopped run of `tuned.py`, written with no least size for frozen
weights. `v1-serving/store` has a run of `net.py` with its graph, and two versions of its model, the
second with `handler.py`. `v1-slurm/store` has a run that has ended on Slurm.
`v1-variables/checkpoint` is from `python counting.py 10`, with the variables of that script.
Never regenerate them: a new format gets a folder of its own.
"""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import paceline
from paceline.backends.kubernetes.pvc import Home
from paceline.backends.slurm.commands import record_of
from paceline.store.runs import Store

V1, V1_LOOP = (Path(__file__).with_name(name) for name in ("v1", "v1-loop"))
V1_FRAMEWORKS = V1.with_name("v1-frameworks")


def test_a_run_in_the_first_formats_is_read_and_resumed(cli):
    home = Path(shutil.copytree(V1 / "store", os.environ["PACELINE_HOME"]))
    shutil.copy(V1 / "project/line.py", ".")
    job = home / "runs/line/job.json"
    job.write_text(job.read_text().replace("/project", str(Path.cwd())))

    described = cli.json("describe", "line")
    assert (described["state"], described["step"], described["checkpoint"]["step"]) == (
        "Succeeded",
        3,
        3,
    )
    assert "validation at step 3" in cli("logs", "line")
    assert "resuming at step 3" in cli("resume", "line", "--", 8)
    cli("run", "line.py", "--name", "unbroken", "--seed", 1, "--", 8)
    resumed, unbroken = (cli.json("metrics", name) for name in ("line", "unbroken"))
    assert [report["step"] for report in resumed] == [3, 3, 8, 8]
    assert resumed[-1]["metrics"] == pytest.approx(unbroken[-1]["metrics"], abs=1e-12)


def test_a_search_and_a_call_in_the_first_formats_are_read_and_resumed(cli):
    home = Path(shutil.copytree(V1 / "store", os.environ["PACELINE_HOME"]))
    shutil.copy(V1 / "project/line.py", ".")
    job = home / "runs/double/job.json"
    job.write_text(job.read_text().replace("/project", str(Path.cwd())))
    ranking = cli.json("describe", "halving")["ranking"]
    assert [(trial["name"], trial["step"]) for trial in ranking] == [
        ("halving.2", 4),
        ("halving.1", 4),
    ]
    assert paceline.get_run("double").result() == paceline.get_run("double").resume().result() == 42


@pytest.fixture
def loop_store():
    home = Path(shutil.copytree(V1_LOOP / "store", os.environ["PACELINE_HOME"]))
    shutil.copy(V1_LOOP / "project/own.py", ".")
    for job in home.glob("runs/*/job.json"):
        job.write_text(job.read_text().replace("/project", str(Path.cwd())))
    return home


@pytest.mark.parametrize(
    ("name", "loss"),
    [("rows", 0.146980625934), ("stream", 0.130700083806), ("shards", 0.146980625934)],
)
def test_a_loop_that_was_stopped_inside_an_epoch_ends_as_it_would_have(cli, loop_store, name, loss):
    """The losses are those of unbroken runs under the release that wrote the store."""
    output = cli("resume", name, "--", name)
    assert "resuming at step 4" in output and "not exact" not in output
    assert float(re.search(r"0\] steps 6, last loss (\S+)", output)[1]) == pytest.approx(
        loss, abs=1e-9
    )
    reports = paceline.get_run(name).metrics()
    assert [report.step for report in reports] == [3, 6]
    assert all(math.isnan(report.metrics["odd"]) for report in reports)


def test_a_dataset_a_model_and_a_pointer_in_the_first_formats_are_read(cli, loop_store):
    cli("data", "pull", "digits:1", "digits")
    assert Path("digits/rows.csv").read_text() == "1,2\n3,4\n"
    cli("models", "pull", "line:production", "line")
    assert load_file("line/model.safetensors")["weight"].shape == (2, 2)
    home = Home(Store(loop_store).run("away").pointer.read())
    assert (home.settings.namespace, home.settings.gpus) == ("vision", 8)
    assert (home.pointer.store, home.pointer.region) == ("s3://bucket/paceline", "eu-west-1")


def test_a_stopped_fine_tune_of_a_framework_is_resumed_and_registered(cli):
    """The loss is that of an unbroken run under the release that wrote the store."""
    home = Path(shutil.copytree(V1_FRAMEWORKS / "store", os.environ["PACELINE_HOME"]))
    shutil.copy(V1_FRAMEWORKS / "project/tuned.py", ".")
    job = home / "runs/tuned/job.json"
    job.write_text(job.read_text().replace("/project", str(Path.cwd())))
    cli("models", "register", "m", "--from", "tuned")
    cli("models", "pull", "m", "pulled")
    assert Path("pulled/config.json").exists()
    assert load_file("pulled/model.safetensors")["transformer.h.0.ln_1.weight"].shape == (4,)

    Path("logs/lightning_logs/version_7").mkdir(parents=True)
    output = cli("resume", "tuned")
    assert "resuming at step 3" in output and "not exact" not in output
    reports = paceline.get_run("tuned").metrics()
    assert [report.step for report in reports] == list(range(1, 9))
    assert reports[-1].metrics["loss"] == pytest.approx(0.0657598749, rel=1e-5)
    assert len(Path("logs/lightning_logs/version_0/metrics.csv").read_text().splitlines()) == 1 + 8


def test_a_captured_graph_and_a_stored_handler_are_served():
    shutil.copytree(V1.with_name("v1-serving") / "store", os.environ["PACELINE_HOME"])
    paceline.models.register("again", "net")
    paceline.models.pull("net:1", "pulled")
    weights, rows = load_file("pulled/model.safetensors"), np.eye(2, 3, dtype="float32")
    expected = np.tanh(rows @ weights["0.weight"].T + weights["0.bias"])
    for reference, factor in (("again", 1), ("net:1", 1), ("net:2", 2)):
        assert paceline.models.load(reference)(rows) == pytest.approx(factor * expected)


def test_a_run_on_slurm_is_read_without_slurm():
    shutil.copytree(V1.with_name("v1-slurm") / "store", os.environ["PACELINE_HOME"])
    run = paceline.get_run("hello")
    assert (run.status().state, run.status().cluster) == ("Succeeded", "slurm")
    assert (record_of(run.files).read().id, run.files.pointer.read().settings["time"]) == ("1", "5")
    assert "on a node" in [line.text for line in run.logs()]


def test_a_scripts_variables_come_back_from_their_first_format():
    folder = V1.with_name("v1-variables")

    def printed(*args):
        script = [sys.executable, folder / "checkpoint/code/counting.py", "15", *args]
        return json.loads(subprocess.check_output(script).splitlines()[-1])

    assert printed(shutil.copytree(folder / "checkpoint", "saved")) == pytest.approx(printed())
