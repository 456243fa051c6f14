"""The Fashion-MNIST example across two nodes, through every fault that Slurm brings."""

import os
import shutil
import signal

import pytest
from support import faults
from support.cli import wait_for
from support.slurm import SOON

import paceline

pytestmark = pytest.mark.timeout(900)


def test_the_example_keeps_its_bits_through_a_limit_a_kill_a_preemption_and_a_lost_node(cli, slurm):
    faults.copy_example()
    cli(*faults.EXAMPLE, "--name", "undisturbed")
    undisturbed = paceline.get_run("undisturbed")
    assert undisturbed.wait().state == "Succeeded"
    expected = faults.result_of(undisturbed)
    shutil.rmtree("copy")

    # It saves 10 s after its start, until its limit is raised.
    cli(*faults.EXAMPLE, "--on", "slurm", "--time", 30, "--save-seconds", 1790)
    run, job = paceline.get_run("fashion-mnist"), slurm("squeue", "-h", "-o", "%i")

    def training():
        """The presences of a later attempt than any so far, once it has made a step."""

        def look():
            assert (status := run.status()).state.is_active, (status, cli("logs", run.name))
            history, pods = run.files.attempts.history(), run.files.presences.read(1).values()
            busy = [p for p in pods if p.attempt == len(history) and p.vitals and p.vitals.step]
            is_new = len(history) > len(seen) and history[-1].end is None and len(busy) == 2
            return is_new and sorted(busy, key=lambda presence: presence.member.index)

        found = wait_for(look, 240, pause=0.05)
        seen[:] = run.files.attempts.history()
        return found

    def requeued(*changes):
        wait_for(lambda: slurm("squeue", "-h", "-j", job, "-o", "%T") == "PENDING", pause=0.2)
        seen[:] = run.files.attempts.history()
        slurm("scontrol", "update", f"JobId={job}", SOON, *changes)

    seen = []
    wait_for(lambda: "has reached its time limit" in cli("logs", run.name), 240, pause=0.2)
    requeued("TimeLimit=600")
    os.kill(training()[1].rank_pids["1"], signal.SIGKILL)

    training()
    slurm("sbatch", "-phigh", "-N3", "--exclusive", "-o/dev/null", "--wrap=:")
    requeued()

    node = training()[1].member.node
    try:
        slurm("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
        requeued()
        assert run.wait(400).state == "Succeeded"
    finally:
        slurm("scontrol", "update", f"NodeName={node}", "State=RESUME")

    described, said = cli.json("describe", run.name), cli("logs", run.name)
    *early, killed, preempted, lost, _ = described["attempts"]
    assert {attempt["outcome"] for attempt in (*early, preempted)} == {"preempted"}
    assert "SIGKILL" in killed["cause"] and f"node {node} was lost" in lost["cause"]
    assert described["restarts"] == 2
    assert "has been preempted" in said
    assert f"resuming at step {preempted['step']} from checkpoint" in said
    assert faults.result_of(run) == expected
