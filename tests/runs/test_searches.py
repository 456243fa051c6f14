"""Searches on this machine."""

import contextlib
import signal

import psutil
import pytest
from support.cli import marked_processes, wait_for, write
from support.experiments import (
    MODEL_DEF,
    RANGE,
    check_halving,
    ended_trials,
    experiment,
    files_in,
    starts_of,
)

import paceline

ASHA = {"name": "adaptive_asha", "max_trials": 16, "mode": "aggressive"}
HALVING = {"name": "async_halving", "max_trials": 10, "num_rungs": 3}


@pytest.mark.thorough
def test_an_older_adaptive_config_stops_most_trials_early_and_replaces_invalid_ones(cli):
    output = cli("run", experiment(ASHA, RANGE, data={"reject_above": 0.8}))
    best, *_ = ranking = check_halving(cli, trials=16)
    assert "rejected its hyperparameters: too large" in output
    assert max(trial["hparams"]["x"] for trial in ranking) <= 0.8
    assert f"the best is {best['name']}" in output
    assert f"Best checkpoint:   {best['name']}, step 16" in cli("describe", "exp")

    # Each trial is a run, by its name and by its number.
    assert cli.json("describe", str(best["number"]))["hparams"]["x"] == best["hparams"]["x"]
    assert "validation at step 4" in cli("t", "logs", best["name"])
    assert [r["step"] for r in cli.json("metrics", best["name"]) if r["group"] == "validation"] == [
        1,
        4,
        16,
    ]
    assert (
        len(cli("e", "download", 1, "--top-n", 2, "-o", "top").splitlines())
        == len(files_in("top"))
        == 2
    )
    assert "with its search" in cli("rm", best["name"], status=2)
    assert "resuming at step 16" in cli(
        "resume", best["name"], "--config", "searcher.max_length.batches=18"
    )
    assert [(run["number"], run["step"]) for run in cli.json("ls")] == [(1, 16), (18, 18)]


def test_a_search_killed_at_any_moment_repeats_no_finished_trial(cli):
    following = cli.start("run", experiment(HALVING, RANGE, data={"pause": 0.05}))
    wait_for(lambda: "running exp" in following.output)
    finished_at = {}
    for count, how in ((1, "kill"), (3, "pod"), (5, "ctrl-c")):
        wait_for(lambda n=count: len(ended_trials()) >= n)
        if how == "pod":
            for process in marked_processes():
                with contextlib.suppress(psutil.Error):
                    if process.environ().get("PACELINE_POD_INDEX") == "0":
                        process.kill()
            continue
        following.process.send_signal(signal.SIGKILL if how == "kill" else signal.SIGINT)
        following.process.wait()
        cli.wait_until_no_process_is_left()
        finished_at = {**{name: starts_of()[name] for name in ended_trials()}, **finished_at}
        following = cli.start("resume", "exp")
    following.finish()
    check_halving(cli, trials=10)
    assert {name: starts_of()[name] for name in finished_at} == finished_at


@pytest.mark.thorough
def test_a_grid_of_two_rank_trials_goes_on_past_a_failure_and_tries_it_again_on_resume(cli):
    values = {"type": "categorical", "vals": [1, 2, 3]}
    options = {"data": {"fail_at": 2}, "resources": {"slots_per_trial": 2}, "max_restarts": 0}
    output = cli("run", experiment({"name": "grid"}, values, **options), "--nodes", 2)
    assert "exp.2 has failed" in output
    assert [(t["hparams"]["x"], t["state"]) for t in cli.json("e", "lt", "exp")] == [
        (1, "Succeeded"),
        (3, "Succeeded"),
        (2, "Failed"),
    ]
    assert "keeps its searcher" in cli("resume", "exp", "--config", "hyperparameters.x=5", status=2)
    cli("resume", "exp", "--config", "data.fail_at=0")
    assert starts_of() == {"exp.1": 1, "exp.2": 2, "exp.3": 1}
    assert [trial["step"] for trial in cli.json("e", "lt", "exp")] == [16] * 3


@pytest.mark.thorough
def test_a_search_fails_if_every_trial_does(cli):
    searcher = {
        "name": "async_halving",
        "max_trials": 2,
        "num_rungs": 2,
        "time_metric": "clok",
        "max_time": 160,
    }
    output = cli("run", experiment(searcher, RANGE, scheduling_unit=2), status=1)
    assert "every trial has failed" in output
    assert "Did you mean 'clock'?" in output


@pytest.mark.thorough
def test_rungs_in_a_time_that_the_trial_reports(cli):
    searcher = {
        "name": "async_halving",
        "max_trials": 3,
        "num_rungs": 2,
        "max_concurrent_trials": 1,
    }
    cli(
        "run",
        experiment({**searcher, "time_metric": "clock", "max_time": 120}, RANGE, scheduling_unit=2),
    )
    assert {trial["step"] for trial in cli.json("e", "lt", "1")} == {4, 12}


@pytest.mark.thorough
def test_one_trial_can_be_stopped_and_the_search_goes_on(cli):
    searcher = {
        "name": "random",
        "max_trials": 2,
        "max_concurrent_trials": 1,
        "max_length": {"batches": 10**6},
    }
    cli("e", "create", experiment(searcher, RANGE, data={"pause": 0.01}))
    for place, command in ((1, ["stop"]), (2, ["t", "kill"])):
        wait_for(
            lambda n=place: (
                [t.status().step for t in paceline.get_run(1).trials()][n - 1 :]
                not in ([], [None], [0])
            )
        )
        write("project/model_def.py", MODEL_DEF + "    # edited")
        assert "Suspended" in cli(*command, f"exp.{place}")
    assert paceline.get_run(1).wait(60).state == "Succeeded"
    assert "exp.2 goes on with model_def.py as launched" in cli("logs", "exp")
    assert len(paceline.get_run("exp.1").checkpoints()) == 1
