"""A job that stands still is told from one that is slow."""

import json
from pathlib import Path

import pytest
from support.cli import wait_for, write
from support.runs import outcome, trainee

import paceline


def test_a_sleeping_and_a_frozen_rank_are_named_and_the_job_restarts(cli, undisturbed):
    mishaps = [("freeze", 1, 6), ("sleep", 2, 13)]
    output = cli(*trainee("--nproc 3 --hang-timeout 2", mishaps=mishaps))
    assert "rank 1 (pod t-worker-0) is stopped by a signal in step 7" in output
    cause = cli.json("describe", "t")["cause"]
    assert (cause["kind"], cause["rank"], cause["step"]) == ("hang", 2, 13)
    assert cause["traceback"].endswith("in sleep_for_ever")
    assert list(cause["stacks"]) == ["0", "1", "2"]
    assert outcome() == undisturbed


@pytest.mark.thorough
def test_a_slow_first_step_and_a_long_validation_are_no_hang(cli):
    mishaps = [("dawdle", 0, 0), ("dawdle", 1, "validation")]
    cli(*trainee("--nproc 2 --hang-timeout 2 --max-restarts 0", mishaps=mishaps))
    assert cli.json("describe", "t")["cause"] is None


STEPS = """
    import os, subprocess, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    optimizer, rank = torch.optim.SGD([torch.ones(1)]), dist.get_rank()
    optimizer.step()
"""


def with_default_timeout(cli, script, seconds):
    """As if no --hang-timeout had been given, and the default were that short."""
    run = paceline.submit(write("t.py", STEPS + script), nproc=2, paused=True)
    job = json.loads((path := Path(run.path, "job.json")).read_text())
    job["plan"]["hang_timeout"] = seconds
    path.write_text(json.dumps(job))
    return cli.start("resume", "t")


def test_a_rank_that_waits_for_something_outside_is_shown_and_left_running(cli):
    script = """
    while rank == 1 and not os.path.exists("go"):
        time.sleep(0.05)
    dist.barrier()
    """
    command = with_default_timeout(cli, script, 1)
    wait_for(lambda: "stack of rank 1" in command.output)
    assert "Rank 1 has not come to the collective" in command.output
    Path("go").touch()
    command.finish()


def test_ranks_that_all_wait_for_each_other_are_ended(cli):
    script = """
    dist.recv(torch.ones(1), 1 - rank)
    """
    assert "no progress for" in with_default_timeout(cli, script, 1).finish(status=1)


def test_a_long_step_that_prints_or_computes_is_no_hang_and_a_spin_in_a_collective_is(cli):
    script = """
    for _ in range(12 * rank):
        print("evaluating")
        time.sleep(0.25)
    subprocess.run(["timeout", "3", "sh", "-c", "while :; do :; done"] if rank else "true")
    dist.barrier()
    print("both are through")
    work = dist.all_reduce(torch.ones(1), async_op=True) if rank else time.sleep(3600)
    while not work.is_completed():
        pass
    """
    flags = ("--nproc", 2, "--hang-timeout", 2)
    output = cli("run", write("t.py", STEPS + script), *flags, status=1)
    assert output.count("both are through") == 2
    assert "rank 0 (pod t-worker-0) is the odd one out" in output


@pytest.mark.thorough
def test_a_plain_script_gets_the_diagnosis_too(cli):
    script = """
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        weight = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        for step in range(10):
            if (dist.get_rank(), step) == (2, 4):
                time.sleep(3600)
            dist.all_reduce(torch.ones(1))
            optimizer.step()
    """
    flags = ("--nproc", 3, "--hang-timeout", 2, "--max-restarts", 0)
    output = cli("run", write("plain.py", script), *flags, status=1)
    assert "rank 2 (pod plain-worker-0) is the odd one out at step 4" in output
    assert 'plain.py", line 7' in output


def test_an_interpreter_that_is_slow_to_shut_down_is_no_hang(cli):
    script = """
    class Slow:
        def __del__(self, sleep=time.sleep, write=os.write):
            sleep(3)
            write(1, b"finalized\\n")
    slow = Slow()
    """
    assert "finalized" in cli("run", write("t.py", STEPS + script), "--hang-timeout", 1)
