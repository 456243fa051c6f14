"""Hugging Face, and a real MLflow server."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from paceline import data, models
from paceline.errors import NotFound

pytestmark = pytest.mark.usefixtures("minio")  # which is there only under `make test-services`


def test_a_file_of_a_repository_is_pulled_and_a_large_one_is_read_in_place():
    data.pull("hf://distilbert/distilgpt2/config.json", "out")
    assert json.loads(Path("out/config.json").read_text())["n_layer"] == 6
    (weights,) = data.files("hf://distilbert/distilgpt2@main/model.safetensors")
    with weights.open() as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    assert header["transformer.wte.weight"]["shape"] == [50257, 768]
    with pytest.raises(NotFound, match="no files at"):
        data.pull("hf://distilbert/distilgpt2/absent", "none")


def test_a_version_arrives_in_mlflow_once(cli, mlflow_server):
    from mlflow import MlflowClient

    state, facts = {"w": torch.randn(3)}, {"metrics": {"top@1": 0.9}, "hparams": {"a": {"b": 2}}}
    version = models.register("m", state, alias="production", **facts)
    assert "models:/m/1" in cli("models", "export", "m", "--to", mlflow_server)
    assert models.export("m:1", mlflow_server) == "models:/m/1"

    client = MlflowClient(mlflow_server, mlflow_server)
    there = client.get_model_version_by_alias("m", "production")
    run = client.get_run(there.run_id).data
    assert (run.metrics, run.params) == ({"top_1": 0.9}, {"a.b": "2"})
    assert there.tags["paceline.digest"] == version.digest
    folder = client.download_artifacts(there.run_id, "model", ".")
    torch.testing.assert_close(load_file(f"{folder}/model.safetensors"), state)
