"""Real pretrained models, real clients and a real bucket."""

from pathlib import Path

import numpy as np
import pytest
import torch
import urllib3
from support.accuracy import images_in
from support.cli import ROOT, wait_for
from support.serving import (
    infer,
    kserve_accuracies,
    metric,
    output_of,
    served,
    tensor,
    triton_accuracy,
)

from paceline import models
from paceline.errors import UsageError

pytestmark = [pytest.mark.usefixtures("minio"), pytest.mark.timeout(600)]
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = ["A warm, funny, engaging film.", "Dull. " * 900, "naïve ☃"]


@pytest.fixture
def user_profile():
    """None, so that runs capture their graphs."""


def test_a_distilbert_classifier_answers_raw_text_as_its_pipeline_does(cli, monkeypatch):
    from transformers import pipeline

    monkeypatch.delenv("XDG_CACHE_HOME")
    (oracle := pipeline("text-classification", CLASSIFIER)).save_pretrained("saved")
    expected = oracle(TEXTS, truncation=True)
    assert "it takes text BYTES [-1]" in cli("models", "register", "mood", "--from", "./saved")
    assert models.describe("mood").about["signature"]["batches"]
    with served(cli, "mood") as server:
        url = f"{server.root}/v1/models/mood:predict"
        found = urllib3.request("POST", url, json={"instances": TEXTS}).json()["predictions"]
        assert output_of(infer(server.url, tensor("text", TEXTS[:1], "BYTES"))) == ["POSITIVE"]
    for own, other in zip(found, expected, strict=True):
        assert (own["label"], own["score"]) == (other["label"], pytest.approx(other["score"], 1e-4))


@pytest.mark.thorough
def test_a_peft_classifier_gets_its_base_and_a_generator_gets_a_recipe(monkeypatch):
    import peft
    import transformers

    monkeypatch.delenv("XDG_CACHE_HOME")
    name = "distilbert/distilbert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=3)
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin"], init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval()
    for part in (model, tokenizer):
        part.save_pretrained("adapter")
    models.register("tuned", "./adapter")
    expected = model(**tokenizer(TEXTS[0], return_tensors="pt")).logits.detach()
    assert np.allclose(models.load("tuned")(TEXTS[:1])["logits"], expected, atol=1e-4)

    small = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)
    models.register("writer", transformers.GPT2LMHeadModel(small))
    with pytest.raises(UsageError, match="vllm serve"):
        models.load("writer")


@pytest.mark.thorough
def test_the_example_gives_its_own_accuracy_through_tritons_and_kserves_clients(cli):
    data, example = Path("/usr/share/datasets/fashion-mnist"), ROOT / "examples/fashion_mnist"
    data = data if data.exists() else example / "sample"
    flags = ["--env", f"FASHION_MNIST_DIR={data}", "--config", "searcher.max_length={batches: 200}"]
    cli("run", example / "const.yaml", example, *flags)
    cli("models", "register", "fashion", "--from", "fashion-mnist", "--alias", "production")
    images, labels = (each.numpy() for each in images_in(data))
    with served(cli, "fashion:production") as server:
        found = [triton_accuracy(server.url, images, labels, binary=each) for each in (True, False)]
        found += kserve_accuracies(server.url, images, labels)
    assert found == [pytest.approx(models.describe("fashion").about["metrics"]["accuracy"])] * 5


@pytest.mark.thorough
def test_an_alias_in_a_bucket_is_followed(cli, bucket):
    where = {"store": f"s3://{bucket}/team", "alias": "production", "example": torch.ones(2, 1)}
    models.register("m", torch.nn.Linear(1, 1), **where)
    with served(cli, "m:production", "--store", where["store"]) as server:
        models.register("m", second := torch.nn.Linear(1, 1), **where)
        wait_for(lambda: metric(server.root, "version") == 2)
        answer = output_of(infer(server.url, tensor("input", [[0.0]])))
    assert answer.item() == pytest.approx(second.bias.item())
