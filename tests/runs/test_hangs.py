"""A job that stands still is told from one that is slow."""

import pytest
from support.cli import write
from support.runs import outcome, trainee


def test_a_sleeping_and_a_frozen_rank_are_named_and_the_job_restarts(cli, undisturbed):
    mishaps = [("freeze", 1, 6), ("sleep", 2, 13)]
    output = cli(*trainee("--nproc 3 --hang-timeout 2", mishaps=mishaps))
    assert "rank 1 (pod t-worker-0) is stopped by a signal at step 6" in output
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
