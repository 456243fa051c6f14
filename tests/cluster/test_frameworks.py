"""An unchanged fine-tune of the real distilgpt2, on two pods."""

import runpy
import shutil

import pytest
from support.cli import ROOT
from support.site import wait_for_line

import paceline

EXAMPLE = ROOT / "examples/frameworks/lora.py"


@pytest.mark.thorough
def test_a_lora_fine_tune_is_preempted_goes_on_and_loads_with_peft(cli, site, s3, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    import peft
    import transformers

    load = transformers.AutoModelForCausalLM.from_pretrained
    load("distilbert/distilgpt2").save_pretrained("../base")  # pods here cannot reach the Hub
    transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained("../base")
    store = s3.split()[:2]
    cli("data", "push", "distilgpt2", "../base", *store)
    shutil.copy(EXAMPLE, ".")
    flags = f"--on k8s {s3} --nodes 2 --image notebook:1 --data distilgpt2:/base --detach".split()
    cli("run", "lora.py", *flags, "--", "--model", "/base", "--steps", 40, "--tokens", 8)
    run = paceline.get_run("lora")
    wait_for_line(run, "'loss'")
    site.kubectl("delete", "pod", run.status().pods[1].name, "--wait=false")

    assert run.wait(400).state == "Succeeded"
    attempts = cli.json("describe", "lora")["attempts"]
    assert [attempt["outcome"] for attempt in attempts] == ["preempted", "succeeded"]
    assert f"resuming at step {attempts[0]['step']} from checkpoint" in cli("logs", "lora")
    assert [each.step for each in run.metrics() if "loss" in each.metrics] == list(range(2, 41, 2))
    assert max(each.size for each in run.checkpoints()) < 10 * 2**20  # the base has 330 MB

    version = paceline.models.register("tuned", run)
    paceline.models.pull("tuned", "tuned")
    model = peft.PeftModel.from_pretrained(load("../base"), "tuned")
    rows = runpy.run_path(EXAMPLE)["rows_of"](
        transformers.AutoTokenizer.from_pretrained("tuned"), 8
    )
    arguments = transformers.TrainingArguments("out", per_device_eval_batch_size=4, use_cpu=True)
    loss = transformers.Trainer(model, arguments).evaluate(rows[:8])["eval_loss"]
    assert loss == pytest.approx(version.about["metrics"]["eval_loss"], rel=1e-6)
    with model.disable_adapter():
        assert loss < transformers.Trainer(model, arguments).evaluate(rows[:8])["eval_loss"]
