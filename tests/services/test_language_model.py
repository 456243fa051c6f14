"""The fine-tuning example, with the real distilgpt2."""

import pydoc_data.topics
import runpy

import pytest
import torch
from support.cli import ROOT, wait_for

import paceline

pytestmark = [pytest.mark.usefixtures("minio"), pytest.mark.timeout(600)]
EXAMPLE = ROOT / "examples/language_model/train.py"


@pytest.mark.thorough
def test_it_stops_on_two_ranks_resumes_on_three_and_loads_with_transformers(cli, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    monkeypatch.delenv("XDG_CACHE_HOME")
    cli("run", EXAMPLE, "--nproc", 2, "--name", "lm", "-d", "--", "--tokens", 24)
    run = paceline.get_run("lm")
    wait_for(lambda: run.status().step or not run.status().state.is_active, 400, pause=0.2)
    stopped = run.stop()
    assert stopped.state == "Suspended", cli("logs", "lm")
    said = cli("resume", "lm", "--nproc", 3, "--", "--tokens", 24, "--steps", stopped.step + 1)
    assert f"resuming at step {stopped.step}" in said

    version = paceline.models.pull("distilgpt2-tuned", "tuned")
    run.remove()
    example, text = runpy.run_path(EXAMPLE), "\n\n".join(pydoc_data.topics.topics.values())
    rows = example["paragraphs"](AutoTokenizer.from_pretrained("tuned"), text, 24)
    tokens = example["padded"](rows[:7])
    assert len({len(row) for row in rows[:7]}) > 1  # so weighing by rows would give another loss
    with torch.no_grad():
        tuned, base = (
            AutoModelForCausalLM.from_pretrained(name)(
                tokens.clamp(min=0), labels=tokens
            ).loss.item()
            for name in ("tuned", example["BASE"])
        )
    assert tuned == pytest.approx(version.about["metrics"]["loss"], abs=1e-4)
    assert tuned < base - 0.01
