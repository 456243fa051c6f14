"""Scripts of Lightning and of Hugging Face's Trainer, unchanged. They need the extra `peers`."""

import importlib.util
import json
import os
import signal
from pathlib import Path

import pytest
from support.cli import ROOT, wait_for


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("script", "needs", "saved", "ending"),
    [
        ("with_lightning.py", "lightning", "last.ckpt", "slope 3.00 on 2 ranks"),
        ("with_transformers.py", "accelerate", "checkpoint-20/trainer_state.json", "step 200 on 2"),
    ],
)
def test_it_is_restarted_and_finds_its_own_checkpoint(cli, script, needs, saved, ending):
    if not importlib.util.find_spec(needs):
        pytest.skip(f"{needs} is not installed")
    running = cli.start(
        "run",
        ROOT / "examples/frameworks" / script,
        "--nproc",
        2,
        "--name",
        "t",
        "--max-restarts",
        1,
    )
    run = Path(os.environ["PACELINE_HOME"], "runs/t")
    wait_for((run / "output/checkpoints" / saved).exists, pause=0.005)
    os.kill(json.loads((run / "pods/0.json").read_text())["rank_pids"]["1"], signal.SIGKILL)
    assert ending in running.finish()
    assert cli.json("describe", "t")["restarts"] == 1
