"""Any number of real ranks equals a hand-written loop in one process."""

import pytest
import torch
from support import scenarios
from support.ranks import results_on_ranks
from support.toy import assert_close, collate, hand_written, rows_per_step, train

from paceline.pytorch import Batch, Epoch


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_rows_weights_and_metrics_equal_one_process(ranks, window):
    # 22 rows in steps of 5 divide by nothing, and leave the third rank without rows in the last.
    options = {"rows": 22, "window": window, "fit": {"max_length": Epoch(3)}}
    results = results_on_ranks(ranks, train, **options)
    steps = rows_per_step(results)
    assert steps == train(**options).steps
    assert [len(rows) for rows in steps] == [5, 5, 5, 5, 2] * 3

    model, losses = hand_written(steps, window)
    _, x, y = collate(range(10))
    mse = torch.nn.functional.mse_loss(model(x), y).item()
    for result in results:
        assert_close(result.weights, model)
        ((means, per_step),) = result.training
        assert [step["loss"] for step in per_step] == pytest.approx(losses, abs=1e-9)
        assert means["loss"] == pytest.approx(sum(losses) / 15, abs=1e-9)
        assert means["sum_of_ids"] == 3 * sum(range(22))
        assert result.validation == [pytest.approx({"mse": mse, "accuracy": 0.9, "sum_of_ids": 45})]


def test_a_step_is_split_as_evenly_as_possible():
    results = results_on_ranks(3, train, rows=200, batch=128, fit={"max_length": Batch(1)})
    assert [len(result.steps[0]) for result in results] == [43, 43, 42]


@pytest.mark.parametrize(("rows", "accuracy"), [(10, 0.9), (2, 0.5)])
def test_validation_counts_each_row_once_on_three_ranks(rows, accuracy):
    for result in results_on_ranks(3, train, validation_rows=rows, batch=7):
        assert result.validation[0]["accuracy"] == pytest.approx(accuracy, abs=1e-12)


def test_each_epoch_has_its_own_order_which_depends_on_the_seed_alone():
    def epochs(**options):
        rows = [row for step in train(**options).steps for row in step]
        return rows[:23], rows[23:46]

    first, second = epochs()
    assert sorted(first) == sorted(second) == list(range(23))
    assert first != second
    assert epochs(noisy=True, batch=4, fit={"validation_period": Batch(1)}) == (first, second)
    assert epochs(seed=4) != (first, second)


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        (scenarios.Tokens, scenarios.token_loss),
        (scenarios.GradientPenalty, scenarios.penalised_loss),
        (scenarios.BypassesDdp, None),
    ],
)
def test_unusual_backward_passes_equal_one_process(kind, loss):
    results = results_on_ranks(3, train, kind, rows=22, window=2)
    model, losses = hand_written(rows_per_step(results), window=2, loss=loss)
    for result in results:
        assert_close(result.weights, model)
        assert [step["loss"] for step in result.training[0][1]] == pytest.approx(losses)


@pytest.mark.parametrize(
    "kind",
    [
        scenarios.Unfreezes,
        scenarios.LearnsATemperature,
        scenarios.StepsByHand,
        scenarios.ClipsAndStepsByHand,
    ],
)
def test_gradients_that_ddp_does_not_see_are_averaged_too(kind):
    expected = train(kind, rows=22).weights
    for result in results_on_ranks(3, train, kind, rows=22):
        for name, value in expected.items():
            assert result.weights[name] == pytest.approx(value, abs=1e-9)


def test_one_token_on_one_rank_and_nine_on_the_other():
    options = {"batch": 2, "shuffle": False, "sampler": [0, 2]}
    results = results_on_ranks(2, train, scenarios.Tokens, **options)
    assert_close(results[1].weights, hand_written([[0, 2]] * 12, loss=scenarios.token_loss)[0])


def test_gradients_are_reduced_once_for_each_window():
    results = results_on_ranks(3, train, scenarios.CountsAllReduces, window=4, keep=["all_reduces"])
    assert results[0].trial["all_reduces"] == [3, 7, 11]


def test_a_scaler_changes_nothing_but_the_scale():
    results = results_on_ranks(2, train, scenarios.Scaled, rows=20)
    assert_close(results[0].weights, hand_written(rows_per_step(results))[0])
    assert results[0].training[0][1][-1]["scale"] == 4.0 * 2**4


def test_another_batch_size_is_per_rank():
    steps = rows_per_step(results_on_ranks(2, train, batch_size=4, fit={"max_length": Epoch(1)}))
    assert [len(rows) for rows in steps] == [8, 8, 7]


def test_drop_last_drops_the_same_rows_at_any_size():
    options = {"drop_last": True, "fit": {"max_length": Epoch(1)}}
    steps = rows_per_step(results_on_ranks(3, train, **options))
    assert steps == train(**options).steps
    assert [len(rows) for rows in steps] == [5] * 4


def test_a_batch_samplers_batches_stay_whole():
    batches = [[0, 1, 2], [3], [4, 5], [6, 7, 8, 9], [10]]
    options = {"batch_sampler": batches, "shuffle": False, "fit": {"max_length": Epoch(1)}}
    results = results_on_ranks(2, train, **options)
    assert [result.steps for result in results] == [batches[::2], [*batches[1::2], []]]
    assert_close(results[1].weights, hand_written(rows_per_step(results))[0])


@pytest.mark.parametrize(
    "sampler", [scenarios.UnseededSampler(), torch.utils.data.DistributedSampler(range(23), 2, 0)]
)
def test_a_samplers_rows_are_each_trained_once(sampler):
    results = results_on_ranks(
        2, train, sampler=sampler, shuffle=False, fit={"max_length": Epoch(2)}
    )
    rows = [row for step in rows_per_step(results) for row in step]
    assert sorted(rows[:23]) == sorted(rows[23:]) == list(range(23))
    assert rows[:23] != rows[23:]


def test_batch_norm_never_gets_a_single_row_from_the_split():
    results = results_on_ranks(3, train, noisy=True, rows=9, batch=6, fit={"max_length": Epoch(1)})
    assert [len(result.steps[1]) for result in results] == [3, 0, 0]


@pytest.mark.parametrize("batches", [(5, 6), (0, 3)])
def test_uneven_streams_train_every_batch(batches):
    options = {"batches": batches, "fit": {"max_length": Epoch(2)}}
    results = results_on_ranks(2, train, scenarios.Streamed, **options)
    steps = rows_per_step(results)
    assert len(steps) == 2 * max(batches)
    assert sorted(row for step in steps for row in step) == sorted([*range(2 * sum(batches))] * 2)
    assert results[0].training[0][0]["sum_of_ids"] == 2 * sum(range(2 * sum(batches)))


def test_unseeded_ranks_build_alike_and_then_draw_apart():
    first, second = results_on_ranks(2, scenarios.draws_without_a_seed)
    assert first[0] == second[0]
    assert first[1] != second[1]


def test_ranks_with_one_seed_do_not_repeat_each_others_dropout():
    first, second = results_on_ranks(2, train, scenarios.RecordsDraws, keep=["draws"])
    assert not set(first.trial["draws"][1:]) & set(second.trial["draws"][1:])


def test_a_stop_on_one_rank_stops_all_at_the_next_boundary():
    results = results_on_ranks(
        2, train, scenarios.LastRankStops, fit={"reporting_period": Batch(5)}
    )
    assert [len(result.steps) for result in results] == [5, 5]
    assert list(results[0].checkpoints) == [5]


def test_the_chief_validates_the_full_dataset_and_every_rank_learns_the_result():
    for result in results_on_ranks(2, train, scenarios.FullDataset):
        assert result.validation == [{"rows": 10, "sum_of_ids": 45}]


def test_collectives_span_the_job_or_the_node():
    results = results_on_ranks(4, scenarios.collectives, nodes=2)
    assert [result["gather"] for result in results] == [[0, 1, 2, 3], None, None, None]
    assert [result["gather_local"] for result in results] == [[0, 1], None, [2, 3], None]
    assert [result["broadcast_local"] for result in results] == [0, 0, 2, 2]
    assert results[3]["allgather"] == [0, 1, 2, 3]
    assert results[3]["allgather_local"] == [2, 3]
    assert results[3]["broadcast"] == 0
