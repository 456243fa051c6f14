"""The Trainer's contract on one rank, and its errors."""

import collections
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from support.toy import Points, Toy, bits, network, train

import paceline
from paceline import errors, pytorch
from paceline.pytorch import Batch, Epoch, LRScheduler, Reducer, samplers
from paceline.store.runs import Store
from paceline.training.metrics import Weighted, reduce_validation


@pytest.mark.parametrize(
    ("fit", "error", "message"),
    [
        ({"max_length": None}, ValueError, "fit needs max_length"),
        ({"max_length": 5}, TypeError, r"Give Batch\(n\) or Epoch\(n\)"),
        ({"max_length": Batch([5])}, TypeError, "with one number"),
        ({"validation_period": 100}, TypeError, "validation_period is 100"),
        ({"validation_period": pytorch.Minutes(1)}, TypeError, "validation_period"),
        ({"checkpoint_policy": "bset"}, ValueError, "Did you mean 'best'"),
    ],
)
def test_wrong_arguments_of_fit_are_named(fit, error, message):
    with pytest.raises(error, match=message):
        train(fit=fit)


def variant(**members):
    return type("Variant", (Toy,), members)


@pytest.mark.parametrize(
    ("members", "error", "message"),
    [
        (
            {"train_batch": pytorch.PyTorchTrial.train_batch},
            TypeError,
            "Variant has no train_batch",
        ),
        (
            {"evaluate_full_dataset": lambda self, data_loader: {}},
            errors.InvalidExperimentException,
            "has both",
        ),
        ({"train_batch": lambda self, **_: None}, RuntimeError, "train_batch returned NoneType"),
        (
            {"train_batch": lambda self, batch_idx, **_: {f"m{batch_idx}": 1}},
            RuntimeError,
            "Return the same names",
        ),
        (
            {"evaluate_batch": lambda self, batch: 0.5},
            RuntimeError,
            "evaluate_batch returned float",
        ),
        ({"evaluation_reducer": lambda self: {"mse": Reducer.AVG}}, RuntimeError, "exactly one"),
        (
            {"build_training_data_loader": lambda self: torch.utils.data.DataLoader(Points(4))},
            RuntimeError,
            "Return a paceline.pytorch.DataLoader",
        ),
        (
            {"build_training_data_loader": lambda self: pytorch.DataLoader(Points(0))},
            ValueError,
            "gives no batch",
        ),
    ],
)
def test_a_wrong_trial_is_told_what_to_change(members, error, message):
    with pytest.raises(error, match=message):
        train(variant(**members))


def test_the_context_explains_what_it_lacks():
    with pytorch.init(hparams={"learning_rate": 1}) as context:
        with pytest.raises(ValueError, match="Did you mean 'learning_rate'"):
            context.get_hparam("learning_rat")
        with pytest.raises(ValueError, match="global_batch_size"):
            context.get_per_slot_batch_size()
        with pytest.raises(RuntimeError, match="before the first batch"):
            context.current_train_batch()
        with pytest.raises(RuntimeError, match="experiment config"):
            context.get_trial_seed()
        optimizer = torch.optim.SGD(network().parameters(), 0.1)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        with pytest.raises(errors.InvalidExperimentException, match="not wrapped"):
            context.wrap_lr_scheduler(plateau, LRScheduler.StepMode.MANUAL_STEP)
        context.wrap_optimizer(optimizer)
        with pytest.raises(errors.InvalidExperimentException, match="MANUAL_STEP"):
            context.wrap_lr_scheduler(plateau, LRScheduler.StepMode.STEP_EVERY_EPOCH)
    assert paceline.get_cluster_info() is None


def test_a_length_of_zero_does_nothing_and_a_period_of_zero_is_never():
    nothing = train(fit={"max_length": Batch(0)})
    assert (nothing.steps, nothing.validation, nothing.checkpoints) == ([], [], {})
    never = train(fit={"validation_period": Batch(0), "checkpoint_period": Batch(0)})
    assert (len(never.validation), list(never.checkpoints)) == (1, [12])


@pytest.mark.parametrize(
    ("mode", "frequency", "window", "stepped_after"),
    [
        ("STEP_EVERY_OPTIMIZER_STEP", 2, 2, [3, 7, 11]),
        ("STEP_EVERY_BATCH", 3, 2, [3, 5, 9, 11]),
        ("STEP_EVERY_EPOCH", 1, 1, [4, 9]),
        ("STEP_EVERY_EPOCH", 1, 3, [2, 8]),
        ("STEP_EVERY_EPOCH", 2, 1, [9]),
        ("MANUAL_STEP", 1, 1, []),
    ],
)
def test_schedulers_step_when_their_mode_says(mode, frequency, window, stepped_after):
    steps = []

    class Scheduled(Toy):
        def __init__(self, context):
            super().__init__(context)
            methods = {"step": lambda _: steps.append(context.current_train_batch())}
            scheduler = type("Scheduler", (), {**methods, "state_dict": lambda _: {}})()
            context.wrap_lr_scheduler(scheduler, LRScheduler.StepMode[mode], frequency)

    train(Scheduled, window=window)
    assert steps == stepped_after


def test_a_stop_at_the_last_step_still_validates():
    def loss(self, batch):
        self.context.set_stop_requested(self.context.current_train_batch() == 11)
        return Toy.loss(self, batch)

    assert len(train(variant(loss=loss)).validation) == 1


def test_ctrl_c_saves_and_raises():
    def loss(self, batch):
        if self.context.current_train_batch() == 3:
            signal.raise_signal(signal.SIGINT)
        return Toy.loss(self, batch)

    with pytest.raises(KeyboardInterrupt):
        train(variant(loss=loss))
    assert [manifest.step for manifest in Store().loose_checkpoints.published()] == [4]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_invalid_hyperparameters_save_and_exit_with_status_zero():
    def loss(self, batch):
        if self.context.current_train_batch() == 3:
            raise paceline.InvalidHP("diverged")
        return Toy.loss(self, batch)

    with (
        pytest.raises(SystemExit) as raised,
        pytorch.init(hparams={"global_batch_size": 5}) as context,
    ):
        pytorch.Trainer(variant(loss=loss)(context), context).fit(max_length=Batch(9))
    assert raised.value.code == 0
    assert [manifest.step for manifest in Store().loose_checkpoints.published()] == [3]


@pytest.mark.parametrize("repeats", [False, True])
def test_a_plain_loader_goes_on_past_its_end(repeats):
    def build(self):
        self.context.experimental.disable_dataset_reproducibility_checks()
        sampler = samplers.RepeatSampler(range(5)) if repeats else range(5)
        return torch.utils.data.DataLoader(Points(5), batch_size=2, sampler=sampler)

    steps = train(variant(build_training_data_loader=build), fit={"max_length": Epoch(2)}).steps
    expected = (
        [[0, 1], [2, 3], [4, 0], [1, 2], [3, 4], [0, 1]] if repeats else [[0, 1], [2, 3], [4]] * 2
    )
    assert steps == expected


def test_amp_has_no_effect_on_the_cpu():
    class WithAmp(Toy):
        def __init__(self, context):
            context.experimental.use_amp()
            super().__init__(context)

    assert bits(train(WithAmp).weights) == bits(train().weights)


def test_the_profiler_leaves_a_trace():
    class Profiled(Toy):
        def __init__(self, context):
            super().__init__(context)
            context.set_profiler(
                schedule=torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1)
            )

    train(Profiled)
    assert len(list(Path("runs").glob("*.pt.trace.json"))) == 1


def test_training_metrics_skip_none_and_collapse_arrays():
    def train_batch(self, batch_idx, **_):
        return {
            "some": batch_idx if batch_idx % 2 else None,
            "array": torch.tensor([1, 2]),
            "text": "a",
        }

    ((means, _),) = train(variant(train_batch=train_batch), fit={"max_length": Batch(4)}).training
    assert means == {
        "some": 2,
        "array": 1.5,
        "text": None,
        "sum_of_ids": 0,
        "batches": 4,
        "epochs": 0,
    }


@pytest.mark.parametrize(
    ("values", "reducer", "expected"),
    [
        ((1.0, 0.0), Reducer.AVG, 0.75),
        ((np.array([1, 1, 1]), np.array([0])), Reducer.AVG, 0.75),
        ((np.ones(9), np.zeros(1)), Reducer.AVG, 0.9),
        ((np.array([2, 3]), 4), Reducer.SUM, 9),
        ((None, 4), Reducer.MIN, 4),
    ],
)
def test_validation_reducers_count_rows_or_elements(values, reducer, expected):
    batches = [Weighted({"m": value}, rows) for value, rows in zip(values, (3, 1), strict=True)]
    assert reduce_validation(batches, reducer) == {"m": expected}


def test_batches_keep_their_types_on_the_way_to_the_device():
    pair = collections.namedtuple("Pair", "x name")
    batch = collections.UserDict(pair=pair(np.arange(3)[::-1], "a"), words=np.array(["b"]))
    moved = pytorch.to_device(batch, torch.device("meta"))
    assert (type(moved), type(moved["pair"])) == (collections.UserDict, pair)
    assert (moved["pair"].x.device.type, moved["words"].tolist()) == ("meta", ["b"])
    assert isinstance(batch["pair"].x, np.ndarray)
    assert pytorch.data_length(batch) == 3


def test_a_loader_is_also_a_recipe_for_torch_loaders():
    recipe = pytorch.DataLoader(range(10), batch_size=2)
    assert (len(recipe), recipe.batch_size, len(list(recipe))) == (5, 2, 5)
    batches = iter(recipe.get_data_loader(repeat=True, skip=1, num_replicas=2, rank=1))
    assert [next(batches).tolist() for _ in range(2)] == [[6, 7], [0, 1]]
    with pytest.raises(ValueError, match="mutually exclusive"):
        pytorch.DataLoader(range(10), shuffle=True, sampler=[0])


def test_off_a_terminal_progress_is_plain_lines(capsys):
    train(fit={"reporting_period": Batch(6)})
    output = capsys.readouterr().out
    assert "\r" not in output
    assert [line.split(":")[0] for line in output.splitlines()] == [
        "step 6/12",
        "step 12/12",
        "validation at step 12",
        "checkpoint of step 12",
    ]
