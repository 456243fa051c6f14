import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.cli import ROOT, write
from torch import nn

import paceline
from paceline import data, models
from paceline.errors import FormatError, NotFound, UsageError
from paceline.store.runs import Store


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5, bias=False))
    model[2].weight = model[0].weight
    return model


def pulled(reference):
    models.pull(reference, folder := reference.replace(":", "-"))
    return load_file(f"{folder}/model.safetensors")


def test_every_kind_of_tensor_is_read_back_by_the_library():
    kinds = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float64]
    state = {str(kind): (torch.randn(3, 5) * 9).to(kind).t() for kind in kinds}
    state |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 4), "é\n": torch.arange(9)[2:7]}
    models.register("m", state)
    torch.testing.assert_close(pulled("m"), state, rtol=0, atol=0)


@pytest.mark.parametrize("form", ["module", "wrapped", "file", "nested", "safetensors", "folder"])
def test_weights_come_back_under_the_models_own_keys(form):
    model = tied()
    state = {key: value.clone() for key, value in model.state_dict().items()}
    torch.save({f"module._orig_mod.{k}": v for k, v in state.items()}, "file")
    torch.save({"epoch": 3, "state_dict": state}, "nested")
    Path("folder").mkdir()
    Path("folder/config.json").write_text("{}")
    save_file(state, "folder/model.safetensors")
    own = {"module": model, "wrapped": nn.DataParallel(model)}
    models.register("m", {**own, "safetensors": "folder/model.safetensors"}.get(form, form))
    tied().load_state_dict(weights := pulled("m"), strict=True)
    torch.testing.assert_close(weights, state, rtol=0, atol=0)


def test_a_checkpoint_of_determineds_is_registered():
    version = models.register("m", ROOT / "tests/traces/checkpoint")
    assert version.about["hparams"]
    assert not any(key.startswith("module.") for key in pulled("m"))


def test_a_folder_with_one_model_file_comes_before_a_run_that_only_starts_like_it():
    paceline.submit(write("t.py", ""), name="saved-sweep", paused=True)
    write("saved/metadata.json", "{}")
    torch.save({"w": torch.ones(2)}, "saved/model.pt")
    models.register("m", "saved")
    assert pulled("m")["w"].tolist() == [1, 1]


def test_a_model_does_not_replace_the_copy_of_a_dataset_of_its_name():
    data.push("m", write("rows.csv", "1"))
    data.pull("m", "here")
    models.register("m", {"w": torch.ones(2)})
    with pytest.raises(UsageError, match="holds a copy of m:1"):
        models.pull("m", "here")


def test_what_is_no_model_is_refused_and_takes_no_number():
    torch.save(tied(), "pickled.pt")
    Path("cut.safetensors").write_bytes(b"\x08\0\0\0\0\0\0\0{")
    Path("notes.txt").write_text("hello")
    for source in ("pickled.pt", "cut.safetensors", "notes.txt", "absent", {"a": 1}, 3):
        with pytest.raises(UsageError):
            models.register("m", source)
    for name, alias in (("../m", None), ("M", None), ("m", "3"), ("m", "latest")):
        with pytest.raises(UsageError):
            models.register(name, tied(), alias=alias)
    assert models.register("m", tied()).number == 1


def test_ten_writers_at_once_get_ten_versions():
    states = [{"w": torch.tensor(float(n))} for n in range(10)]
    with ThreadPoolExecutor(10) as pool:
        versions = list(pool.map(lambda state: models.register("m", state), states))
    assert sorted(version.number for version in versions) == list(range(1, 11))
    assert [pulled(str(version)) for version in versions] == states


def test_aliases_follow_and_numbers_are_never_used_again():
    for _ in range(2):
        models.register("m", tied(), alias="production")
    assert models.describe("m:production").number == 2
    models.alias("m:v1", "old")
    models.rm("m:production")
    with pytest.raises(NotFound, match="Give one of 1, old, latest"):
        models.describe("m:production")
    with pytest.raises(UsageError, match="as in m:1"):
        models.rm("m")
    models.rm("m", every=True)
    assert models.register("m", tied()).number == 3


def test_a_damaged_version_is_not_handed_out():
    version = models.register("m", tied())
    stored = Path(Store().models.content("m", version.folder).path, "model.safetensors")
    *rest, last = stored.read_bytes()
    stored.write_bytes(bytes([*rest, last ^ 1]))
    with pytest.raises(FormatError, match="checksum"):
        models.pull("m", "out")
    assert not Path("out/model.safetensors").exists()


def test_a_model_is_the_best_checkpoint_and_outlives_its_run(cli):
    shutil.copytree(ROOT / "tests/formats/v1/store", os.environ["PACELINE_HOME"])
    best = cli.json("describe", "halving")["checkpoint"]
    saved = torch.load(f"{best['path']}/state_dict.pth")["models_state_dict"][0]
    assert "m:1 from halving.2" in cli("models", "register", "m", "--from", "halving")
    assert models.register("m", best["id"]).about == models.describe("m:1").about
    cli("rm", "halving")
    torch.testing.assert_close(pulled("m:1"), saved, rtol=0, atol=0)
    about = cli.json("models", "describe", "m:1")["about"]
    assert about == json.loads(Path("m-1/lineage.json").read_text())
    assert about["metrics"].items() <= best["validation"].items()
    assert about["metrics"] and about["hparams"] and len(about["code"]) == 64
    assert models.register("again", "m-1").about["code"] == about["code"]
    assert "halving.2" in cli("models", "ls")
