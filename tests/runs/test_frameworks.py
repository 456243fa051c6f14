"""The examples for Lightning and Transformers under the real command, through a killed rank."""

import contextlib
import re

import psutil
import pytest
from support.cli import ROOT, marked_processes, wait_for, write

import paceline

EXAMPLES = ROOT / "examples/frameworks"


def outcome(name, output):
    history = [(each.group, each.step, each.metrics) for each in paceline.get_run(name).metrics()]
    return re.findall(r"final weights: \S+", output), history


def kill_last_rank(name):
    def has_saved():
        with contextlib.suppress(paceline.errors.UsageError):
            return paceline.get_run(name).checkpoints()

    def is_last_rank(process):
        with contextlib.suppress(psutil.Error):
            return process.environ().get("LOCAL_RANK") == "1"

    wait_for(has_saved, pause=0.005)
    pod = paceline.get_run(name).files.presences.read(1)[0]
    own = [each.pid for each in marked_processes() if is_last_rank(each)]
    psutil.Process(pod.rank_pids.get("1") or own[0]).kill()


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("with_lightning.py", []),  # which then starts its own ranks
        pytest.param("with_lightning.py", ["--nproc", 2], marks=pytest.mark.thorough),
        pytest.param("with_transformers.py", ["--nproc", 2], marks=pytest.mark.thorough),
    ],
)
def test_a_killed_rank_changes_nothing(cli, script, flags):
    words = ["run", EXAMPLES / script, EXAMPLES, "--checkpoint-minutes", 0.002, *flags]
    expected = outcome("calm", cli(*words, "--name", "calm"))
    running = cli.start(*words, "--name", "t")
    kill_last_rank("t")
    assert "resuming at step" in (output := running.finish())
    assert outcome("t", output) == expected and all(expected)
    status = cli.json("describe", "t")
    assert (status["restarts"], status["step"], status["total_steps"]) == (1, 400, 400)


@pytest.mark.thorough
def test_a_search_stops_the_worse_trials_of_a_trainer(cli):
    config = f"""
        entrypoint: python {EXAMPLES}/with_transformers.py --lr {{lr}}
        hyperparameters: {{lr: {{type: log, base: 10, minval: -6, maxval: -2}}}}
        reproducibility: {{experiment_seed: 1}}
        searcher: {{name: async_halving, metric: eval_loss, time_metric: batches, max_time: 400,
                   num_rungs: 2, max_trials: 4, max_concurrent_trials: 1}}
    """
    assert "is stopped at rung 1, at step 100: eval_loss" in cli(
        "run", write("s.yaml", config), "."
    )


def test_processes_that_share_a_ranks_output_print_whole_lines(cli):
    script = """
        import subprocess, sys
        class Interrupted:
            def __str__(self):
                subprocess.run([sys.executable, "-c", "print('the', 'other')"])
                return "own"
        print("its", Interrupted())
    """
    lines = re.findall(r"(?m)(its .*|the .*)$", cli("run", write("a.py", script), "--no-adapters"))
    assert lines[:2] == ["the other", "its own"]


def test_ranks_that_never_meet_are_told_so(cli):
    script = "import torch; torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()"
    output = cli("run", write("a.py", script), "--nproc", 2)
    assert "the 2 ranks never joined a process" in output and "devices=2." in output
    meets = "\nd = torch.distributed; d.init_process_group('gloo'); d.barrier()"
    meets += "; d.destroy_process_group()"
    assert "never joined" not in cli("run", write("b.py", script + meets), "--nproc", 2)
