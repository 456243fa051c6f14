import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.backend_contract import check_contract
from support.cli import PACELINE, wait_for, write
from support.runs import outcome, trainee, wait_for_mishap
from support.site import wait_for_line
from support.slurm import SOON

import paceline

thorough = pytest.mark.thorough
WHERE = """
    import os, sys
    print("rank", os.environ["RANK"], "on", os.environ["SLURMD_NODENAME"], sys.argv[1:])
    print("task", os.getenv("SLURM_PROCID"), "module", os.getenv("LOADED"))
"""


def test_the_slurm_backend_keeps_the_contract():
    check_contract("slurm")


def test_a_run_moves_to_slurm_and_back_and_a_cancellation_shows_as_one(cli, slurm):
    mishaps = [["wait", 0, 8], ["wait", 0, 16]]
    cli(*trainee("--nodes 2", "undisturbed"))
    cli(*trainee("--nodes 2 -d", mishaps=mishaps))
    wait_for_mishap("wait-8")
    cli("stop", "t")
    cli("resume", "t", "--on", "slurm", "-d")
    wait_for_mishap("wait-16")
    assert re.search(r"^t +2 +Running .* slurm$", cli("ls"), re.MULTILINE)
    slurm("scancel", "--name", "t")
    said = cli("wait", "t", status=1)
    (step,) = re.findall(r"is Suspended at step (\d+): its job was cancelled from outside", said)
    assert int(step) > 16 and f"resuming at step {step}" in cli("resume", "t", "--on", "local")
    assert outcome() == outcome("undisturbed")


def test_a_waiting_job_says_why_asks_slurm_seldom_and_runs_the_code_that_was_submitted(
    cli, slurm, monkeypatch, tmp_path
):
    spy = write(
        tmp_path / "bin/scontrol",
        f'#!/bin/sh\necho >>{tmp_path}/asked\nexec {shutil.which("scontrol")} "$@"',
    )
    spy.chmod(0o755)
    monkeypatch.setenv("SBATCH_EXPORT", "NONE")
    text = "a b 'c' \"d\" $(touch made) `x` # \\ %j"
    monkeypatch.setenv("MINE", "dummy-secret")
    setup = ["--setup", "export LOADED=yes", "--setup", "echo got $MINE", "--secret", "MINE"]
    flags = ["--on", "slurm", "--nodes", 2, *setup, "--sbatch=--hold"]
    cli("run", write("t.py", WHERE), *flags, f"--sbatch=--comment={text}", "-d", "--", text)
    write("t.py", "raise SystemExit('edited')")
    run, job = paceline.get_run("t"), slurm("squeue", "-h", "-o", "%i")
    assert slurm("squeue", "-h", "-o", "%k") == text
    assert f"it is on hold (JobHeldUser). `scontrol release {job}`" in cli("describe", "t")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{spy.parent}:{os.environ['PATH']}")
        assert {run.status().state for _ in range(50)} == {"Created"}
    assert not (tmp_path / "asked").exists() or len((tmp_path / "asked").read_text()) < 10
    slurm("scontrol", "release", job)
    assert run.wait().state == "Succeeded"
    said = cli("logs", "t")
    assert f"rank 1 on n2 {[text]}" in said and said.count("task None module yes") == 2
    assert run.files.folder.read("slurm.log") == b"got ********\n"


def test_what_keeps_a_job_from_starting_is_named(cli, slurm):
    run = ["run", write("t.py", ""), "--on", "slurm"]
    assert "`sinfo` lists the partitions" in cli(*run, "--partition", "absent", status=2)
    assert cli.json("ls") == []
    assert "module: command not found" in cli(*run, "--setup", "module load x && :", status=1)
    cli(*run, "--name", "held", "--sbatch=--hold", "-d")
    assert "held is Suspended" in cli("stop", "held") and not slurm("squeue", "-h", "-n", "held")
    cli("resume", "held", "-d")
    slurm("scancel", "--name", "held")
    assert "cancelled from outside" in cli("wait", "held", status=1)


def test_in_an_allocation_a_run_uses_its_nodes(cli):
    command = [*PACELINE, "run", write("t.py", WHERE)]
    said = subprocess.check_output(["salloc", "-N3", *command], text=True)
    assert sorted(re.findall(r"rank (\d) on (n\d)", said)) == [
        ("0", "n1"),
        ("1", "n2"),
        ("2", "n3"),
    ]


@thorough
def test_a_rendered_script_makes_its_run(cli, slurm):
    words = ["render", write("t.py", WHERE), "--to", "sbatch", "--nodes", "2", "--", "JOB\nx"]
    Path("job.sh").write_bytes(subprocess.check_output([*PACELINE, *words]))
    slurm("sbatch", "--wait", "job.sh")
    assert cli.json("describe", "t")["state"] == "Succeeded"
    assert r"rank 1 on n2 ['JOB\nx']" in cli("logs", "t")


@thorough
def test_a_search_runs_as_one_job_on_the_nodes_that_it_gets(cli, slurm):
    config = {
        "entrypoint": f"{sys.executable} t.py {{rate}}",
        "hyperparameters": {"rate": {"type": "categorical", "vals": [1, 2, 3, 4, 5]}},
        "searcher": {"name": "grid", "metric": "loss"},
    }
    write(
        "t.py", "import os; print('on', os.environ['SLURMD_NODENAME'], os.environ['SLURM_JOB_ID'])"
    )
    cli("run", write("grid.yaml", json.dumps(config)), ".", "--name", "grid", "--on", "slurm")
    trials = paceline.get_run("grid").trials()
    places = [
        line.text.split() for trial in trials for line in trial.logs() if line.text[:3] == "on "
    ]
    assert (len(places), len({job for _, _, job in places})) == (5, 1)
    assert len({node for _, node, _ in places}) > 1


@thorough
def test_a_script_that_cannot_resume_is_never_started_again_and_gets_all_its_time(cli, slurm):
    script = write("t.py", "import time; print('asleep', flush=True); time.sleep(999)")
    cli("run", script, "--on", "slurm", "--time", 1, "-d")
    cli("run", script, "--on", "slurm", "--name", "cancelled", "-d")
    wait_for_line(paceline.get_run("cancelled"), "asleep")
    slurm("scancel", "--name", "cancelled")
    assert "cancelled from outside" in cli("wait", "cancelled", status=1)
    wait_for(lambda: not paceline.get_run("t").status().state.is_active, 200, pause=0.5)
    status = paceline.get_run("t").status()
    assert (status.state, status.cause.message) == ("Failed", "its job has reached its time limit")
    assert status.wall_seconds > 55 and cli("logs", "t").count("asleep") == 1


def test_a_job_whose_steps_are_refused_is_requeued_once_and_then_suspended(
    cli, slurm, monkeypatch, tmp_path
):
    refusal = "srun: error: Unable to create step for job 1: Requested node configuration"
    write(tmp_path / "bin/srun", f"#!/bin/sh\necho '{refusal}' >&2\nexit 1").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    cli("run", write("t.py", WHERE), "--on", "slurm", "-d")
    wait_for(lambda: "is requeued" in cli("logs", "t"), pause=0.2)
    wait_for(lambda: slurm("squeue", "-h", "-o", "%T") == "PENDING", pause=0.2)
    slurm("scontrol", "update", f"JobId={slurm('squeue', '-h', '-o', '%i')}", SOON)
    assert "srun cannot start it on its nodes" in cli("wait", "t", status=1)
    assert paceline.get_run("t").status().state == "Suspended"
    assert cli("logs", "t").count(refusal) == 2
