"""`Loop` keeps the Trainer's promises for a loop that the user has written."""

import pytest
import torch
from support.loops import own_loop, validate_on_the_chief, with_an_average
from support.ranks import on_ranks, results_on_ranks
from support.toy import (
    Points,
    assert_close,
    bits,
    hand_written,
    network,
    rows_per_step,
    train,
    weights_of,
)
from torch.utils.data import DataLoader, DistributedSampler

from paceline.errors import UsageError
from paceline.pytorch import Batch, Loop
from paceline.store.runs import Store
from paceline.training.data.loader import as_recipe


def test_three_ranks_equal_one_process_and_see_the_trainers_rows():
    results = results_on_ranks(3, own_loop)
    assert rows_per_step(results) == train().steps
    model, _ = hand_written(rows_per_step(results))
    assert_close(results[1].weights, model)
    x, y = (torch.stack([Points(7)[row][part] for row in range(7)]) for part in (1, 2))
    expected = {"mse": torch.nn.functional.mse_loss(model(x), y).item(), "id": 3}
    assert results[2].validation[-1] == pytest.approx(expected, abs=1e-9)


def test_resuming_from_any_step_gives_the_same_bits():
    unbroken = own_loop(noisy=True)
    assert sorted(unbroken.checkpoints) == list(range(1, 13))
    for step, checkpoint in unbroken.checkpoints.items():
        resumed = own_loop(noisy=True, seed=99, resume=checkpoint)
        assert resumed.steps == unbroken.steps[step:]
        assert resumed.validation == unbroken.validation[step // 3 :]
        assert bits(resumed.weights) == bits(unbroken.weights)


def test_a_signal_saves_on_two_ranks_and_three_go_on():
    before = results_on_ranks(2, own_loop, signal_at=2)
    step = max(before[0].checkpoints)
    after = results_on_ranks(3, own_loop, resume=before[0].checkpoints[step])
    assert 2 <= step < 12
    assert_close(after[0].weights, hand_written(rows_per_step(before) + rows_per_step(after))[0])


def test_a_loader_that_was_sharded_keeps_its_batch_for_each_rank():
    rows = Points(9)
    assert as_recipe(DataLoader(rows, 4, sampler=DistributedSampler(rows, 3, 0)), 3)[1] == 12
    assert as_recipe(DataLoader(rows, 4), 3)[1] == 4


def test_breaking_out_ends_an_epoch_and_metrics_may_have_gaps(capsys):
    loop = Loop()
    optimizer = torch.optim.SGD(loop.wrap_model(network()).parameters())
    firsts = []
    for _ in loop.epochs(2, keep=[optimizer]):
        for ids, _, _ in loop.batches(DataLoader(Points(9), 2)):
            loop.log(**({"a": loop.step} if loop.step % 2 else {"b": 0.5}))
            firsts.append(int(ids[0]))
            if ids[0] == 2:
                break
    assert firsts == [0, 2, 0, 2]
    assert ": a 3.0000, b 0.5000" in capsys.readouterr().out


def test_what_could_not_resume_is_refused():
    loop = Loop()
    optimizer = torch.optim.SGD(loop.wrap_model(network()).parameters())
    with pytest.raises(UsageError, match="keep"):
        loop.epochs(1, keep=[optimizer, 3])
    with pytest.raises(UsageError, match="belongs inside"):
        loop.batches(DataLoader(Points(3)))


def small_loop(**options):
    loop = Loop(**options)
    return loop, torch.optim.SGD(loop.wrap_model(network()).parameters()), DataLoader(Points(8), 2)


def saved_steps():
    return {each.step: each.id for each in Store().loose_checkpoints.published()}


def test_the_batch_index_outlives_a_resume_and_so_does_that_of_enumerate():
    def indexes(**options):
        loop, optimizer, loader = small_loop(checkpoint_period=Batch(1), **options)
        return [
            loop.batch_index for _ in loop.epochs(2, keep=[optimizer]) for _ in loop.batches(loader)
        ]

    assert indexes() == [0, 1, 2, 3] * 2
    assert indexes(latest_checkpoint=saved_steps()[6]) == [2, 3]
    loop, optimizer, loader = small_loop(latest_checkpoint=saved_steps()[6])
    for _ in loop.epochs(2, keep=[optimizer]):
        assert [index for index, _ in enumerate(loop.batches(loader))] == [2, 3]


def test_stop_saves():
    loop, optimizer, loader = small_loop()
    for epoch in loop.epochs(5, keep=[optimizer]):
        list(loop.batches(loader))
        if epoch == 1:
            loop.stop()
    assert list(saved_steps()) == [8]
    assert list(loop.epochs(2, keep=[optimizer])) == [0, 1]


def test_a_kept_module_is_validated_in_eval_mode_and_a_wrong_metric_is_named(capsys):
    (loop, optimizer, loader), average = small_loop(metric="acuracy"), network()
    for _ in loop.epochs(1, keep=[optimizer, average]):
        assert loop.validate(loader, lambda _: {"accuracy": average.training}) == {"accuracy": 0}
    assert average.training and "Did you mean 'accuracy'?" in capsys.readouterr().err


def test_validating_on_one_rank_is_refused_at_once():
    assert "call validate on every rank" in str(on_ranks(2, validate_on_the_chief)[1])


@pytest.mark.parametrize("shard", [False, True])
def test_a_wrapped_average_of_the_weights_is_saved_and_resumed(shard):
    unbroken, saved = results_on_ranks(2, with_an_average, shard)[0]
    resumed, _ = results_on_ranks(2, with_an_average, shard, saved[2])[0]
    assert bits(resumed) == bits(unbroken) != bits(weights_of(network()))
