"""The habits and the config keys of Determined's users."""

import re
import signal
import subprocess
import sys
import urllib.request
import zipfile
from pathlib import Path

import nbformat
import pytest
import torch
from support.cli import wait_for, write
from support.experiments import check_tutorial, check_variations, experiment, files_in

import paceline
from paceline.backends.host.sandbox import bubblewrap

TORCHRUN = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=4"]


@pytest.mark.parametrize("launcher", ["torch_distributed", "horovod"])
def test_the_tutorial_by_e_create(launcher, cli):
    check_tutorial(cli, launcher)


@pytest.mark.parametrize(
    ("words", "ranks"), [(["python"], 1), (TORCHRUN, 4)], ids=["python", "torchrun"]
)
@pytest.mark.thorough
def test_the_tutorial_from_a_shell(words, ranks, cli, monkeypatch):
    monkeypatch.chdir(Path(experiment()).parent)
    check_variations(cli("exec", "--", *words, "train.py"), ranks)


@pytest.mark.thorough
def test_the_tutorial_in_a_notebook(cli, monkeypatch):
    monkeypatch.chdir(Path(experiment()).parent)
    cells = [nbformat.v4.new_code_cell(Path("train.py").read_text())]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "tutorial.ipynb")
    cli("exec", "--", "jupyter", "execute", "--kernel_name=python3", "--inplace", "tutorial.ipynb")
    (cell,) = nbformat.read("tutorial.ipynb", as_version=4).cells
    check_variations("".join(output.get("text", "") for output in cell.outputs), ranks=1)


def test_a_hand_written_loop_obeys_its_config_and_may_reject_its_hyperparameters(cli):
    config = experiment(entrypoint="python3 loop.py")
    program = "import paceline.pytorch as p; p.Loop(metric='f1'); import paceline as pl"
    write("project/loop.py", f"{program}; raise pl.InvalidHP('too large')")
    output = cli("run", config)
    assert "the config's searcher, not metric='f1', ranks" in output
    assert "rejected its hyperparameters: too large" in output
    assert cli.json("describe", "exp")["restarts"] == 0


def test_the_verbs_of_an_experiments_life(cli):
    config = experiment({"max_length": {"batches": 10**6}}, data={"pause": 0.01})
    assert cli("e", "create", config, "project", "--paused") == "Created experiment 1\n"
    assert cli.json("e", "wait", "1", status=1)["state"] == "Suspended"
    cli("e", "activate", 1)
    wait_for(lambda: paceline.get_run(1).status().step)
    assert "Suspended at step" in cli("e", "pause", 1)
    length = f"searcher.max_length.batches={cli.json('e', 'lc', '1')[-1]['step'] + 2}"
    assert "Succeeded" in cli("e", "continue", 1, "--config", length, "-f")
    assert "validation at step" in cli("e", "logs", 1)
    assert "metric: error" in cli("e", "config", 1)
    assert re.search(r"exp +1 +Succeeded", cli("experiment", "list"))
    best = cli.json("e", "describe", "1")["checkpoint"]["id"]
    assert cli("t", "download", 1) == cli("checkpoint", "download", best) == f"checkpoints/{best}\n"
    assert torch.load(f"checkpoints/{best}/state_dict.pth")["models_state_dict"]

    board = cli.start("tensorboard", "start", 1, "--port", 0)
    url = wait_for(lambda: re.search(r"http://127\.0\.0\.1:[0-9]+", board.output))[0]
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    wait_for(
        lambda: b"Determined/loss" in fetch(f"{url}/data/plugin/scalars/tags").read(), pause=0.2
    )
    board.process.send_signal(signal.SIGINT)
    board.finish()
    cli("e", "delete", 1, "--yes")
    assert cli.json("e", "ls") == []


@pytest.mark.thorough
def test_a_hook_runs_once_and_its_exports_and_packages_stay_in_the_pod(cli):
    config = experiment(entrypoint="python3 look.py")
    with zipfile.ZipFile("project/hooked-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("hooked.py", "")
        wheel.writestr(
            "hooked-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: hooked\nVersion: 1"
        )
        wheel.writestr("hooked-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("hooked-1.dist-info/RECORD", "")
    hook = (
        "apt-get install unzip; pip install --no-index *.whl; echo >> count; export A='b c'; exit"
    )
    write("project/startup-hook.sh", hook)
    write("project/look.py", "import os, hooked, extra; print('A is', os.environ['A']); exit(1)")
    output = cli(
        "run", config, "-i", write("elsewhere/extra.py", ""), "--max-restarts", 1, status=1
    )
    assert (output.count("A is b c\n"), Path("project/count").read_text()) == (2, "\n")
    assert subprocess.run([sys.executable, "-c", "import hooked"]).returncode == 1

    write("project/startup-hook.sh", "\r\nfalse\r\necho not reached")
    failure = cli("resume", "exp", status=1)
    assert "startup-hook.sh exited with status 1" in failure
    assert "has failed at: false\n" in failure
    assert "not reached" not in failure


@pytest.mark.skipif(not bubblewrap(), reason="bubblewrap is not available")
def test_bind_mounts_are_made_where_they_can_be_and_named_where_not(cli):
    data = Path(write("data/file", "mounted")).parent.absolute()
    mounts = [
        {"host_path": str(data), "container_path": "/paceline-data", "read_only": True},
        {"host_path": str(data), "container_path": "relative"},
        {"host_path": "/paceline-absent", "container_path": "/x"},
    ]
    script = "cat /paceline-data/file relative/file; touch kept /paceline-data/new || echo refused"
    output = cli(
        "run", experiment(entrypoint=script, bind_mounts=mounts, environment={"image": "i"})
    )
    assert "mountedmounted" in output
    assert "refused" in output
    assert Path("project/kept").exists()
    assert (
        "no effect here: environment.image, bind_mounts[2] (there is no /paceline-absent)."
        in output
    )


@pytest.mark.thorough
def test_retention_storage_and_warm_starts(cli):
    storage = {"type": "shared_fs", "host_path": str(Path.cwd()), "storage_path": "saved"}
    options = {"checkpoint_storage": {**storage, "save_trial_latest": 2, "save_trial_best": 0}}
    cli("run", experiment(min_checkpoint_period={"batches": 1}, **options))
    kept = cli.json("checkpoints", "exp")
    assert [each["step"] for each in kept] == [15, 16]
    assert files_in("saved") == sorted(each["id"] for each in kept)

    def bias_in(checkpoint):
        return torch.load(f"saved/{checkpoint['id']}/state_dict.pth")["models_state_dict"][0][
            "bias"
        ].item()

    assert f"first bias {bias_in(kept[1])}\n" in cli("run", experiment({"source_trial_id": 1}))
    cli("rm", "exp")  # so that only the storage has it
    searcher = {"name": "random", "max_trials": 1, "source_checkpoint_uuid": kept[0]["id"]}
    cli("run", experiment(searcher, checkpoint_storage=storage))
    assert f"first bias {bias_in(kept[0])}\n" in cli("logs", "exp.1")
    assert "no run has a checkpoint" in cli(
        "run", experiment({"source_checkpoint_uuid": "x"}), status=2
    )
