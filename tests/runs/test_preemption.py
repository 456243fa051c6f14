"""SIGTERM, Ctrl-C, stop, resume and scale."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from support.cli import wait_for, write
from support.runs import outcome, output_of, trainee, wait_for_mishap

import paceline


def test_a_preempted_pod_saves_and_the_job_goes_on_for_free(cli, undisturbed):
    cli(*trainee("--nodes 3 --max-restarts 0", mishaps=[("preempt", 1, 6)]))
    described = cli.json("describe", "t")
    assert (described["restarts"], described["preemptions"]) == (0, 1)
    assert [attempt["outcome"] for attempt in described["attempts"]] == ["preempted", "succeeded"]
    assert outcome() == undisturbed


@pytest.mark.thorough
def test_sigterm_to_loader_workers_and_during_validation_saves_at_one_step(cli):
    options = {"num_workers": 2, "validation_rows": 400}
    mishaps = [("preempt_group", 0, 2), ("preempt_group", 1, "validation")]
    output = cli(*trainee("--nproc 2 --max-restarts 0", mishaps=mishaps, **options))
    first, second, _ = cli.json("describe", "t")["attempts"]
    assert second["step"] == 20
    assert all(f"resuming at step {attempt['step']} " in output for attempt in (first, second))
    cli(*trainee("--nproc 2", name="calm", **options))
    assert outcome() == outcome("calm")


@pytest.mark.thorough
def test_a_save_may_take_longer_than_thirty_seconds(cli):
    words = trainee("--max-restarts 0", save_every=0, slow_save=32, mishaps=[("preempt", 0, 6)])
    assert "resuming at step 7 " in cli(*words)


@pytest.mark.thorough
def test_ctrl_c_suspends_and_resume_gives_the_same_bits(cli, undisturbed):
    command = cli.start(*trainee("--nproc 3", mishaps=[("wait", 2, 5)]))
    wait_for_mishap("wait-5")
    command.process.send_signal(signal.SIGINT)
    assert "t is Suspended at step" in command.finish(status=1)
    described = cli.json("describe", "t")
    assert (described["state"], described["checkpoint"]["step"]) == ("Suspended", described["step"])
    assert not (output_of() / "bits").exists()
    cli("wait", "t", status=1)
    cli("resume", "t")
    assert outcome() == undisturbed


def test_a_second_ctrl_c_kills(cli):
    command = cli.start(*trainee("", mishaps=[("sleep", 0, 7)]))
    wait_for_mishap("sleep-7")
    command.process.send_signal(signal.SIGINT)
    wait_for(lambda: "Ctrl-C again" in command.output)
    command.process.send_signal(signal.SIGINT)
    command.finish(status=1)
    described = cli.json("describe", "t")
    assert (described["state"], described["restarts"]) == ("Suspended", 0)


@pytest.mark.thorough
def test_a_script_that_exits_cleanly_on_sigterm_has_not_succeeded(cli):
    script = """
        import pathlib, signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        pathlib.Path("ready").touch()
        time.sleep(3600)
    """
    run = paceline.submit(write("polite.py", script))
    wait_for(Path("ready").exists)
    assert "still active" in cli("resume", "polite", status=2)
    assert "still active" in cli("rm", "polite", status=2)
    assert run.stop().state == "Suspended"


@pytest.mark.thorough
def test_a_detached_run_is_stopped_and_resumed_at_another_size_and_for_longer(cli):
    cli(*trainee("--nproc 2 --detach", noisy=False, mishaps=[("wait", 0, 5)]))
    wait_for_mishap("wait-5")
    assert "is Suspended" in cli("stop", "t")
    assert "ranks: 2 -> 3" in cli("resume", "t", "--nproc", 3)
    cli("resume", "t", "--nproc", 1, "--", '{"steps": 40, "noisy": false}')
    cli(*trainee("", name="alone", steps=40, noisy=False))
    losses, expected = ([value for _, value in outcome(name)[2]] for name in ("t", "alone"))
    assert losses == pytest.approx(expected, rel=1e-6)


@pytest.mark.thorough
def test_scale_changes_the_size_of_a_running_job_at_once(cli):
    cli(*trainee("--nodes 1:2 --max-restarts 0 --detach", steps=10**6, save_every=0))
    run = paceline.get_run("t")

    def trains_on(nodes, past):
        status = run.status()
        return status.state == "Running" and status.nodes == nodes and (status.step or 0) > past

    wait_for(lambda: trains_on(2, past=0))
    assert "started for 1 to 2 nodes" in cli("scale", "t", 3, status=2)
    for nodes in (1, 2):
        cli("scale", "t", nodes)
        wait_for(lambda n=nodes: run.status().nodes == n)
        wait_for(lambda n=nodes: trains_on(n, past=run.checkpoints()[-1].step))
    run.stop()
    attempts = cli.json("describe", "t")["attempts"]
    assert [(a["ranks"], a["outcome"]) for a in attempts[-3:]] == [
        (2, "resized"),
        (1, "resized"),
        (2, "stopped"),
    ]
    assert attempts[-1]["started"] - attempts[-2]["ended"] < 5
    steps = [report.step for report in run.metrics() if report.group == "training"]
    assert steps == list(range(4, steps[-1] + 1, 4))


@pytest.mark.thorough
def test_an_elastic_job_goes_on_without_a_node_and_takes_it_back(cli):
    cli(*trainee("--nodes 1:2 --max-restarts 0 --detach", steps=10**6, save_every=0))
    run = paceline.get_run("t")

    def second_pod(state):
        presence = run.files.presences.read(launch=1).get(1)
        return presence.pid if presence and presence.state == state else None

    os.kill(wait_for(lambda: second_pod("running")), signal.SIGTERM)
    replacement = wait_for(lambda: second_pod("warming"))
    os.kill(replacement, signal.SIGSTOP)
    wait_for(lambda: run.status().nodes == 1)
    os.kill(replacement, signal.SIGCONT)
    wait_for(lambda: run.status().nodes == 2)
    assert (run.stop().state, run.status().restarts) == ("Suspended", 0)


@pytest.mark.thorough
def test_an_elastic_job_ends_without_a_node_that_stays_frozen(cli):
    cli(*trainee("--nodes 1:2 --detach", mishaps=[("sleep", 1, 6)]))
    wait_for_mishap("sleep-6")
    run = paceline.get_run("t")
    launcher = psutil.Process(run.files.presences.read(launch=1)[1].pid)
    for process in (launcher, *launcher.children(recursive=True)):
        process.suspend()
    assert run.wait(120).state == "Succeeded"
    assert run.files.attempts.history()[0].end.cause.lost_pods == ["t-worker-1"]
    assert "lost contact with pod t-worker-1, so the ranks are stopped" in cli("logs", "t")
