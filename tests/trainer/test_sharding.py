"""FSDP2 on real gloo ranks."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support.loops import Block, Sharded, from_meta, own_loop, tied_blocks
from support.ranks import results_on_ranks
from support.toy import Toy, assert_close, bits, hand_written, rows_per_step, train

from paceline import models, pytorch
from paceline.pytorch import Batch
from paceline.store.checkpoints import find_damage
from paceline.store.runs import Store
from paceline.training.sharding import units_of

EVERY_STEP = {"checkpoint_period": Batch(1), "max_length": Batch(6)}


def test_three_sharded_ranks_equal_one_process_and_resume_at_any_size():
    options = {"window": 2, "rows": 22, "validation_rows": 7}  # some ranks run out of rows
    results = results_on_ranks(3, train, Sharded, **options, fit=EVERY_STEP)
    model, _ = hand_written(rows_per_step(results), window=2)
    assert_close(results[1].weights, model)
    fit = {"latest_checkpoint": results[0].checkpoints[3], "max_length": Batch(6)}
    alone = train(**options, fit=fit)
    assert_close(alone.weights, model)
    assert results[2].validation[-1] == pytest.approx(alone.validation[-1], abs=1e-9)
    assert_close(results_on_ranks(2, train, Sharded, **options, fit=fit)[0].weights, model)
    folder = Store().loose_checkpoints.folder / results[0].checkpoints[6]
    loaded = pytorch.load_trial_from_checkpoint_path(folder.path, trial_class=Toy)
    assert_close(results[0].weights, loaded.model)


def test_a_checkpoint_of_ddp_goes_on_sharded():
    unsharded = train(window=2, fit=EVERY_STEP)
    fit = {"latest_checkpoint": unsharded.checkpoints[3], "max_length": Batch(6)}
    resumed = results_on_ranks(2, train, Sharded, window=2, fit=fit)
    assert_close(resumed[0].weights, hand_written(unsharded.steps, window=2)[0])


def test_a_sharded_loop_resumes_with_the_same_bits_before_its_first_optimizer_step():
    options = {"noisy": True, "shard": torch.nn.Linear, "steps": 5}
    unbroken = results_on_ranks(3, own_loop, **options)[0]
    resumed = results_on_ranks(3, own_loop, **options, seed=99, resume=unbroken.checkpoints[1])
    assert [bits(each.weights) for each in resumed] == [bits(unbroken.weights)] * 3


def test_a_model_from_the_meta_device_is_held_in_parts_and_registers_whole():
    (weights, share), (_, other_share) = results_on_ranks(2, from_meta, register="live")
    assert (share + other_share, share < 0.6) == (1, True)
    for name, value in from_meta()[0].items():
        np.testing.assert_allclose(weights[name], value, atol=1e-5)
    sharded = Store().loose_checkpoints.published()[0]
    assert {"shards/__0_0.distcp", "shards/__1_0.distcp"} <= {file.path for file in sharded.files}
    models.register("stored", sharded.id)
    for name in ("live", "stored"):
        models.pull(name, name)
        assert bits(load_file(f"{name}/model.safetensors")) == bits(weights)
    (folder := Store().loose_checkpoints.folder / sharded.id).delete("shards/__1_0.distcp")
    assert "is missing" in find_damage(folder)


def test_blocks_are_found_and_tied_weights_are_left_to_the_root():
    model = tied_blocks()
    assert units_of(model, True) == [model[1], model[2]]
    assert units_of(model, [torch.nn.Embedding, Block]) == [model[2], model[1]]


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)]
)
def test_bfloat16_and_compile_train_alike_when_sharded(backend):
    options = {"precision": "bfloat16", "compile": {"backend": backend}}
    weights, plain = results_on_ranks(2, from_meta, **options)[0][0], from_meta()[0]
    assert bits(weights) != bits(plain)
    for name, value in plain.items():
        assert weights[name].dtype == np.float32
        np.testing.assert_allclose(weights[name], value, atol=0.02)
