"""A script written for Determined's Core API, under `paceline run`."""

import pytest
from support.cli import write

import paceline

SCRIPT = """
    import os, pathlib, signal, time
    import determined as det

    def once(name):
        marker = pathlib.Path(os.environ["PACELINE_OUTPUT"], name)
        return not marker.exists() and not marker.touch()

    info = det.get_cluster_info()
    with det.core.init() as core:
        done = total = 0
        if info.latest_checkpoint:
            with core.checkpoint.restore_path(info.latest_checkpoint) as path:
                done, total = map(int, (path / "state").read_text().split())
        for operation in core.searcher.operations():
            for step in range(done + 1, operation.length + 1):
                total += step * info.trial.hparams["by"]
                core.train.report_training_metrics(step, {"total": total})
                core.train.report_validation_metrics(step, {"error": total})
                if step == 3 and once("killed"):
                    os.kill(os.getpid(), signal.SIGKILL)
                if step == 5 and once("preempted"):
                    os.kill(os.getpid(), signal.SIGTERM)
                must_leave = core.preempt.should_preempt()
                if step % 2 == 0 or must_leave:
                    with core.checkpoint.store_path({"steps_completed": step}) as (path, _):
                        (path / "state").write_text(f"{step} {total}")
                if must_leave:
                    break
"""
CONFIG = """
    name: core
    entrypoint: python3 train.py
    hyperparameters: {by: 1}
    searcher: {name: single, metric: error, max_length: 8}
"""


def test_it_goes_through_a_kill_and_a_preemption_with_each_step_reported_once(cli):
    write("train.py", SCRIPT)
    cli("run", write("const.yaml", CONFIG))
    run = paceline.get_run("core")
    totals = [(r.step, r.metrics["total"]) for r in run.metrics() if r.group == "training"]
    assert totals == [(step, step * (step + 1) // 2) for step in range(1, 9)]
    assert (run.status().restarts, run.status().preemptions, run.status().step) == (1, 1, 8)
    assert [each.step for each in run.checkpoints()] == [2, 5, 6, 8]  # the best, and the latest


@pytest.mark.thorough
def test_a_search_stops_its_poor_trials(cli):
    write("train.py", SCRIPT.replace("not marker.exists() and", "False and"))
    search = (
        "{name: async_halving, metric: error, time_metric: batches, max_time: 8, max_trials: 5, "
    )
    search += "num_rungs: 2, divisor: 4, max_concurrent_trials: 1}"
    config = CONFIG.replace("{name: single, metric: error, max_length: 8}", search)
    cli(
        "run",
        write("c.yaml", config.replace("by: 1", "by: {type: int, minval: 1, maxval: 999}")),
        "--seed",
        1,
    )
    assert {trial["step"] for trial in cli.json("describe", "core")["ranking"]} == {2, 8}
