"""A resumed `fit` gives the bits of an unbroken one."""

import shutil
from pathlib import Path

import pytest
from support import scenarios
from support.ranks import on_ranks, results_on_ranks
from support.toy import Toy, assert_close, bits, hand_written, rows_per_step, train

from paceline.errors import CheckpointError
from paceline.pytorch import Batch, Epoch, samplers
from paceline.store.checkpoints import find_damage
from paceline.store.runs import Store

EVERY_STEP = {"checkpoint_period": Batch(1)}


@pytest.mark.parametrize(
    "options",
    [
        {"noisy": True, "window": 3},
        {"noisy": True, "num_workers": 2, "persistent_workers": True},
        {"kind": scenarios.Scaled},
        {"kind": scenarios.LearnsATemperature},
        {"kind": scenarios.Streamed, "batches": [5]},
        {"kind": scenarios.Streamed, "batches": [5], "num_workers": 1},
        {"kind": scenarios.Streamed, "batches": [5], "stream": scenarios.StatefulStream},
    ],
    ids=[
        "window",
        "workers",
        "scaler",
        "temperature",
        "stream",
        "stream-workers",
        "stateful-stream",
    ],
)
def test_resuming_from_any_step_gives_the_same_bits(options):
    (unbroken,) = results_on_ranks(1, train, **options, fit=EVERY_STEP)
    for step in (1, 4, 5, 7, 10):
        fit = {"latest_checkpoint": unbroken.checkpoints[step]}
        (resumed,) = results_on_ranks(1, train, **options, seed=99, fit=fit)
        assert resumed.steps == unbroken.steps[step:]
        assert bits(resumed.weights) == bits(unbroken.weights)


def test_three_ranks_with_dropout_and_workers_resume_with_the_same_bits():
    options = {"noisy": True, "num_workers": 2, "window": 3, "batch": 7, "rows": 30}
    unbroken = results_on_ranks(3, train, **options, fit=EVERY_STEP)
    for step in (4, 5):
        fit = {"latest_checkpoint": unbroken[0].checkpoints[step]}
        resumed = results_on_ranks(3, train, **options, seed=99, fit=fit)
        assert [bits(each.weights) for each in resumed] == [bits(unbroken[0].weights)] * 3


def test_a_sampler_with_a_generator_of_its_own_resumes_in_its_order():
    def options():
        return {"sampler": samplers.ReproducibleShuffleSampler(range(23), 1), "shuffle": False}

    unbroken = train(**options(), fit=EVERY_STEP)
    assert (
        train(**options(), fit={"latest_checkpoint": unbroken.checkpoints[7]}).steps
        == unbroken.steps[7:]
    )


@pytest.mark.parametrize("step", [7, 20, 27])
def test_trained_rows_are_not_loaded_again(step):
    options = {"rows": 40, "batch": 2, "num_workers": 2}
    (unbroken,) = results_on_ranks(1, train, **options, fit={**EVERY_STEP, "max_length": Epoch(2)})
    end = Epoch(step // 20 + 1)
    fit = {"latest_checkpoint": unbroken.checkpoints[step], "max_length": end}
    (resumed,) = results_on_ranks(1, train, **options, load_log="loaded", fit=fit)
    assert resumed.steps == unbroken.steps[step : end.value * 20]
    loaded = sorted(map(int, Path("loaded").read_text().split()))
    assert loaded == sorted(row for rows in resumed.steps for row in rows)


def test_a_stream_with_a_state_is_not_read_again():
    options = {"batches": [5], "stream": scenarios.StatefulStream, "keep": ["read"]}
    unbroken = train(scenarios.Streamed, **options, fit=EVERY_STEP)
    fit = {"latest_checkpoint": unbroken.checkpoints[3], "max_length": Epoch(1)}
    assert train(scenarios.Streamed, **options, fit=fit).trial["read"] == [6, 7, 8, 9]


def test_four_then_three_then_two_ranks_train_each_row_once():
    options, steps, checkpoint = {"rows": 101, "batch": 10, "window": 3}, [], None
    for ranks, stop in ((4, Batch(4)), (3, Batch(14)), (2, Epoch(2))):
        fit = {"max_length": stop, "latest_checkpoint": checkpoint}
        results = results_on_ranks(ranks, train, **options, fit=fit)
        steps += rows_per_step(results)
        checkpoint = results[0].checkpoints[len(steps)]
    assert steps == train(**options, fit={"max_length": Epoch(2)}).steps
    assert sorted(row for rows in steps[:11] for row in rows) == list(range(101))
    assert_close(results[0].weights, hand_written(steps, window=3)[0])


@pytest.mark.parametrize("ranks_after", [3, 2])
def test_a_save_on_a_signal_carries_the_open_report(ranks_after):
    options = {"window": 2, "rows": 200}
    fit = {"max_length": Batch(30), "reporting_period": Batch(30)}
    (saved,) = results_on_ranks(3, train, **options, fit=fit, signal_at=0)[0].checkpoints.values()
    resumed = results_on_ranks(
        ranks_after, train, **options, fit={**fit, "latest_checkpoint": saved}
    )
    unbroken = results_on_ranks(3, train, **options, fit=fit)
    assert len(resumed[0].steps) == 29
    if ranks_after == 3:
        assert resumed[0].training == unbroken[0].training
    assert resumed[0].training[0][0] == pytest.approx(unbroken[0].training[0][0], abs=1e-9)


def test_a_signal_during_validation_saves_and_the_resume_validates():
    options = {"validation_rows": 500, "fit": {"validation_period": Batch(4)}}
    stopped = results_on_ranks(2, train, scenarios.SignalInValidation, **options, signal_at=-1)
    assert [(len(each.steps), each.validation) for each in stopped] == [(4, []), (4, [])]
    fit = {**options["fit"], "latest_checkpoint": stopped[0].checkpoints[4]}
    resumed = results_on_ranks(2, train, Toy, validation_rows=500, fit=fit)
    assert resumed[0].validation == results_on_ranks(2, train, Toy, **options)[0].validation


def test_a_validation_right_after_a_resume_knows_the_latest_batch():
    class Asks(Toy):
        def evaluate_batch(self, batch):
            context = self.context
            return {"batch": context.current_train_batch(), "epoch": context.current_train_epoch()}

    fit = {"max_length": Epoch(2), "checkpoint_period": Epoch(2)}
    unbroken = train(Asks, fit=fit)
    resumed = train(Asks, fit={**fit, "latest_checkpoint": unbroken.checkpoints[10]})
    assert (resumed.steps, resumed.validation) == ([], unbroken.validation)


def test_every_rank_learns_of_a_failed_save_and_older_checkpoints_stay_whole():
    errors = on_ranks(2, scenarios.train_until_the_disk_is_full)
    assert [type(error) for error in errors] == [CheckpointError] * 2
    assert "File too large" in str(errors[1])
    checkpoints = Store().loose_checkpoints
    (kept,) = checkpoints.published()
    assert (kept.step, checkpoints.folder.names()) == (4, [kept.id])
    assert find_damage(checkpoints.folder / kept.id) is None


def test_a_checkpoint_that_was_moved_still_resumes(tmp_path):
    unbroken = train(fit=EVERY_STEP)
    moved = shutil.move(Store().find_checkpoint(unbroken.checkpoints[6]).path, tmp_path / "a [b]")
    assert bits(train(fit={"latest_checkpoint": moved}).weights) == bits(unbroken.weights)
