"""Crashes: the group restarts from its checkpoint, and the cause is told."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from support.cli import wait_for, write
from support.runs import outcome, trainee, wait_for_mishap

import paceline


def test_a_killed_rank_costs_no_bit_and_no_step_is_logged_twice(cli, undisturbed):
    mishaps = [("kill", 2, 9), ("raise", 0, 14), ("kill", 1, 29)]
    output = cli(*trainee("--nproc 3", mishaps=mishaps))
    assert outcome() == undisturbed
    assert "rank 2 (pod t-worker-0) was killed by SIGKILL in step 10" in output
    assert "out of memory" not in output
    described = cli.json("describe", "t")
    assert (described["state"], described["restarts"], described["step"]) == ("Succeeded", 3, 30)
    assert (described["cause"]["rank"], described["cause"]["signal"]) == (1, "SIGKILL")
    assert 0 < described["goodput"] < 1
    assert "Goodput" in cli("describe", "t")


def test_the_group_survives_the_node_that_hosts_the_rendezvous(cli, undisturbed):
    output = cli(*trainee("--nodes 3 --max-restarts 1", mishaps=[("kill_node", 0, 12)]))
    assert "pod t-worker-0 was killed by SIGKILL" in output
    assert outcome() == undisturbed


@pytest.mark.thorough
def test_spawned_ranks_give_the_same_bits(cli, undisturbed):
    cli(*trainee("--nproc 3 --spawn"))
    assert outcome() == undisturbed


def test_the_same_exception_twice_ends_the_run_and_names_the_first_cause(cli):
    output = cli(
        *trainee("--nodes 2 --nproc 2 --no-snapshots", mishaps=[("always_raise", 3, 7)]), status=1
    )
    closing = output[output.index("t Failed") :]
    assert "the same step twice" in closing
    assert "rank 3 (pod t-worker-1) raised in step 8: ZeroDivisionError" in closing
    assert "in suffer" in closing
    described = cli.json("describe", "t")
    assert (described["state"], described["restarts"]) == ("Failed", 1)
    assert all("lost contact" in line for line in described["cause"]["consequences"])
    assert "paceline/launch" not in described["cause"]["traceback"]


@pytest.mark.thorough
def test_hyperparameters_that_one_rank_rejects_end_the_run_with_the_reason(cli):
    output = cli(*trainee("--nproc 2", mishaps=[("reject", 1, 7)]))
    assert "without finishing at step 7: the trial rejected its hyperparameters: lr too" in output
    assert cli.json("describe", "t")["restarts"] == 0


@pytest.mark.thorough
def test_the_budget_ends_a_run_and_resume_goes_on_past_damaged_checkpoints(cli, undisturbed):
    words = trainee("--nproc 3 --max-restarts 0 --keep-checkpoints 9", mishaps=[("kill", 1, 23)])
    assert "used up --max-restarts 0" in cli(*words, status=1)
    *_, older, newest = cli.json("checkpoints", "t")
    os.truncate(Path(newest["path"], "state_dict.pth"), 100)
    leftover = Path(newest["path"]).with_name("cut-off")
    write(leftover / "state_dict.pth", "half")
    output = cli("resume", "t")
    assert f"skipping the damaged checkpoint of step {newest['step']}" in output
    assert f"resuming at step {older['step']}" in output
    assert not leftover.exists()
    assert outcome() == undisturbed


def test_a_kill_in_the_middle_of_a_save_loses_only_that_save(cli):
    command = cli.start(*trainee("--nproc 1", slow_save=3600))
    wait_for_mishap("slow-save")
    assert cli.json("checkpoints", "t") == []
    ranks = wait_for(lambda: cli.json("describe", "t")["pods"][0]["ranks"])
    os.kill(ranks["0"], signal.SIGKILL)
    command.finish()
    kept = cli.json("checkpoints", "t")
    assert [checkpoint["step"] for checkpoint in kept] == [20, 25, 30]
    assert len(list(Path(kept[0]["path"]).parent.iterdir())) == 3


@pytest.mark.parametrize(
    "victim", ["command", pytest.param("controller", marks=pytest.mark.thorough)]
)
def test_no_process_outlives_a_killed_launcher_and_resume_works(victim, cli, undisturbed):
    command = cli.start(*trainee("--nproc 3", mishaps=[("sleep", 1, 12)]))
    wait_for_mishap("sleep-12")
    process = psutil.Process(command.process.pid)
    (process if victim == "command" else process.children()[0]).kill()
    command.process.wait()
    cli.wait_until_no_process_is_left()
    assert [run["state"] for run in cli.json("ls")] == ["Failed"]
    cli("resume", "t")
    assert outcome() == undisturbed


@pytest.mark.thorough
def test_a_process_that_left_its_session_does_not_outlive_the_run(cli):
    script = """
        import subprocess
        subprocess.Popen(["sleep", "3600"], start_new_session=True)
    """
    cli("run", write("daemon.py", script))
    cli.wait_until_no_process_is_left()
    assert paceline.get_run("daemon").status().state == "Succeeded"


def test_a_job_succeeds_only_if_every_rank_does(cli):
    script = """
        import os, pathlib, sys, time, psutil
        if os.environ["NODE_RANK"] == "0":
            pathlib.Path("pid.part").write_text(str(os.getpid()))
            os.rename("pid.part", "pid")
        else:
            while not os.path.exists("pid") or psutil.pid_exists(int(open("pid").read())):
                time.sleep(0.01)
            print("still writing")
            sys.exit(1)
    """
    flags = ("--name", "late", "--nodes", 2, "--max-restarts", 0)
    output = cli("run", *flags, "--", "python", write("late.py", script), status=1)
    assert "[rank 1] still writing" in output
    assert "cause: rank 1 (pod late-worker-1) exited with status 1" in output


def test_out_of_memory_is_said_when_the_kernel_says_so(small_cgroup, cli):
    words = trainee("--max-restarts 0", mishaps=[("fill_memory", 0, 3)])
    assert "was killed by SIGKILL (out of memory" in cli(*words, status=1, cgroup=small_cgroup)
