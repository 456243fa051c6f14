"""Unchanged scripts of Transformers' Trainer, held to that Trainer without paceline."""

import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import trainer_scripts as script
from support.frameworks import Job, assert_exact

from paceline import models

BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
BY_EPOCH = dict.fromkeys(("eval_strategy", "save_strategy", "logging_strategy"), "epoch")
WORKERS = {"dataloader_num_workers": 2}
PERSISTENT = WORKERS | {"dataloader_persistent_workers": True}
UNEVEN = {"ddp_find_unused_parameters": False, "gradient_accumulation_steps": 3}
IDIOMS = {
    "usual": ({"arguments": {"eval_on_start": True, "disable_tqdm": False}}, 1),
    "by epoch": ({"arguments": BY_EPOCH | BEST | {"gradient_accumulation_steps": 5}}, 1),
    "accumulation on three ranks": ({"arguments": UNEVEN | {"num_train_epochs": 4}}, 3),
    "workers": ({"arguments": WORKERS}, 2),
    "persistent workers": ({"arguments": PERSISTENT}, 1),
    "a stream that runs out": ({"stream": True, "arguments": {"max_steps": 27}}, 1),
    "a stream on two ranks": (
        {
            "stream": True,
            "arguments": WORKERS
            | {"max_steps": 14, "dataloader_drop_last": True, "per_device_eval_batch_size": 2},
        },
        2,
    ),
    "a loader of its own": ({"own_loader": True, "arguments": WORKERS}, 1),
    "cut epochs": ({"cuts_epochs": True, "init": True, "arguments": {"num_train_epochs": 3}}, 1),
    "early stopping": ({"stops": True, "arguments": BEST | {"num_train_epochs": 9}}, 1),
    "a plateau": ({"arguments": BEST | {"lr_scheduler_type": "reduce_lr_on_plateau"}}, 1),
    "a frozen part": ({"model": "frozen", "arguments": {"report_to": "tensorboard"}}, 1),
    "LoRA": ({"model": "lora", "arguments": {"neftune_noise_alpha": 5}}, 1),
}


RARE = ("workers", "a loader of its own", "a plateau", "a frozen part", "a stream on two ranks")


@pytest.mark.parametrize("idiom", [name for name in IDIOMS if name not in RARE])
def test_preemptions_change_nothing(idiom):
    assert_exact(script, *IDIOMS[idiom], stops=(4, 12, 14))


@pytest.mark.thorough
@pytest.mark.parametrize("idiom", IDIOMS)
def test_a_preemption_at_every_step_changes_nothing(idiom):
    assert_exact(script, *IDIOMS[idiom], stops=range(1, 40))


def test_a_script_that_looks_for_its_last_checkpoint_does_not_get_half_of_one():
    expected = Job("plain", script, {}, is_run=False).attempt().results
    job = Job("t", script, {"start": "last"})
    Path("t/out").mkdir()
    for kill_at, stop_at in ((7, None), (None, 3), (12, None)):
        job.attempt(stop_at, kill_at)
        Path("t/out/checkpoint-99").mkdir(exist_ok=True)
    assert job.attempt().results == expected


def test_a_given_checkpoint_is_where_the_run_starts_once():
    Job("first", script, {}, is_run=False).attempt()
    options = {"start": str(Path("first/out/checkpoint-5").absolute()), "arguments": WORKERS}
    job = assert_exact(script, options, 1, stops=(7, 9, 15), allowed="the run has its own state")
    assert job.history()[0][1] == 6


def test_a_finished_training_is_not_trained_again_unless_it_is_made_longer():
    job = Job("t", script, {"arguments": {"max_steps": 7}})
    (first,), history = job.attempt().results, job.history()
    assert (job.attempt().results, job.history()) == ([first], history)
    for steps in (12, 15):
        ending = job.resume_with({"arguments": {"max_steps": steps}})
        assert ending.results[0]["step"] == steps and len(ending.notices) == 2
        assert re.search(f"num_training_steps: \\d+ -> {steps}", ending.notices[1])
    rates = {step: each["learning_rate"] for _, step, each in job.history() if "loss" in each}
    assert rates[9] == pytest.approx(0.02 * (1 - 8 / 12))


def test_the_next_trial_of_a_search_does_not_go_on_from_the_last():
    expected = Job("plain", script, {"rates": [0.01]}, is_run=False).attempt().results
    ending = Job("t", script, {"rates": [0.02, 0.01]}).through_stops([2])
    assert ending.results == expected
    assert ["a new training begins" in each for each in ending.notices] == [True]


def test_another_world_size_goes_on_at_the_same_share_of_the_epochs():
    job = Job("t", script, {"arguments": {"logging_steps": 1, "num_train_epochs": 1}})
    job.attempt(stop_at=8)
    job.ranks = 2
    assert job.attempt().results[0]["step"] == 6
    rates = {step: each["learning_rate"] for _, step, each in job.history() if "loss" in each}
    assert list(rates) == list(range(1, 11))
    assert (rates[8], rates[9]) == pytest.approx((0.02 * 5 / 12, 0.02 * 2 / 6))


def test_the_best_weights_outlive_the_folder_of_their_pod():
    options = {"arguments": BEST | {"greater_is_better": True}}
    (expected,) = Job("plain", script, options, is_run=False).attempt().results
    job = Job("t", script, options)
    job.attempt(stop_at=22)
    shutil.rmtree("t/out")
    assert job.attempt().results[0]["bits"] == expected["bits"]


@pytest.mark.parametrize("kind", ["whole", "frozen", "lora"])
def test_a_registered_model_loads_with_from_pretrained(kind):
    job = Job("t", script, {"model": kind, "arguments": {"max_steps": 4}})
    (result,) = job.through_stops([2]).results
    assert (job.run.checkpoints()[-1].size < 2 * 10**6) == (kind != "whole")
    assert Path(job.run.path, "frozen").exists() == (kind == "frozen")
    assert models.register("m", job.run).about["metrics"]["eval_loss"] == result["evaluation"]
    models.pull("m", "pulled")
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = (
        peft.PeftModel.from_pretrained(load("t/base"), "pulled")
        if kind == "lora"
        else load("pulled")
    )
    assert script.bits(model) == result["bits"]


def test_a_model_in_memory_is_registered_with_its_config():
    model = script.language_model({"model": "whole"})
    models.register("m", model)
    models.pull("m", "pulled")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("pulled")
    assert script.bits(loaded) == script.bits(model)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight


def test_an_adapter_over_a_base_from_a_config_is_registered_with_that_base():
    job = Job("t", script, {"model": "lora from a config", "arguments": {"max_steps": 2}})
    (result,) = job.attempt().results
    models.register("m", job.run)
    models.pull("m", "pulled")
    whole = transformers.AutoModelForCausalLM.from_pretrained("pulled")
    assert any(value.any() for name, value in whole.named_parameters() if "lora_B" in name)
    base = transformers.GPT2LMHeadModel(transformers.AutoConfig.from_pretrained("pulled"))
    base.load_state_dict(load_file("pulled/model.safetensors"))
    assert script.bits(peft.PeftModel.from_pretrained(base, "pulled")) == result["bits"]
    assert script.bits(whole) == result["bits"]


def test_an_adapter_does_not_go_on_over_another_base(monkeypatch):
    job = Job("t", script, {"model": "lora"})
    job.attempt(stop_at=2)
    monkeypatch.setattr(transformers, "set_seed", lambda _: torch.manual_seed(1))
    assert "frozen weights, such as" in str(job.attempt().results[0])
