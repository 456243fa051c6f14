"""Scripts as users write them train what they say, and come back from a checkpoint as they were."""

import copy
import dataclasses
import functools
import math
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from support import as_written
from support.ranks import on_ranks, results_on_ranks
from support.toy import Points, Toy, Witness, bits, network, train, weights_of
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import paceline
from paceline import errors
from paceline.pytorch import Batch, Epoch, Loop
from paceline.store.runs import Store
from paceline.training.checkpoint.in_place import InPlace

EVERY_STEP = {"checkpoint_period": Batch(1)}


def saved():
    return {each.step: each for each in Store().loose_checkpoints.published()}


def step(model, optimizer, batch):
    optimizer.zero_grad()
    (loss := nn.functional.mse_loss(model(batch[1]), batch[2])).backward()
    optimizer.step()
    return loss


def small(resume=None, lr=0.1, model=None, **options):
    loop = Loop(latest_checkpoint=resume and saved()[resume].id, **options)
    model = loop.wrap_model(model or network())
    return loop, model, optim.SGD(model.parameters(), lr, momentum=0.5), DataLoader(Points(8), 2)


def test_dropout_draws_what_it_draws_in_plain_pytorch():
    def weights(epochs, batches, model, optimizer, loader):
        torch.manual_seed(0)
        for _ in epochs:
            for batch in batches(loader):
                step(model, optimizer, batch)
        return bits(weights_of(model))

    _, *plain = small(model=network(noisy=True))
    loop, *parts = small(model=network(noisy=True))
    assert weights(loop.epochs(2), loop.batches, *parts) == weights(range(2), iter, *plain)


def test_a_loop_leaves_modes_alone_and_a_resume_restores_those_that_have_changed():
    def modes(resume=None):
        loop, model, optimizer, loader = small(resume, model=network(noisy=True), **EVERY_STEP)
        model[1].eval()
        for _ in loop.epochs(1):
            model[2].train()
            for batch in loop.batches(loader):
                if loop.step == 2:
                    model[2].eval()
                    model[0].requires_grad_(False)
                step(model, optimizer, batch)
        return model[1].training, model[2].training, model[0].weight.requires_grad

    assert modes() == modes(resume=3) == (False, False, False)


class Holder:
    """Holds what it iterates, as tqdm does."""

    def __init__(self, iterable):
        self.iterable = iterable

    def __iter__(self):
        for item in self.iterable:  # noqa: UP028
            yield item


@pytest.mark.parametrize("wrap", [lambda each: each, Holder])
@pytest.mark.parametrize(("how", "steps"), [("break", [6]), ("return", [6]), ("raise", [])])
def test_break_and_return_save_the_last_step_and_an_exception_does_not(how, steps, wrap, capsys):
    loop, model, optimizer, loader = small()

    def script():
        for _ in (held := wrap(loop.epochs(5))):  # noqa: F841
            for batch in (also_held := wrap(loop.batches(loader))):  # noqa: F841
                step(model, optimizer, batch)
                loop.log(at=loop.step)
                if loop.step == 6 and how == "return":
                    return
                if loop.step == 6 and how == "raise":
                    raise KeyError
                if loop.step == 6:
                    break
            if loop.step == 6:
                break

    try:
        script()
    except KeyError:
        assert how == "raise"
    assert list(saved()) == steps
    assert ("at 5.5" in capsys.readouterr().out) == bool(steps)


def test_a_save_that_fails_after_a_break_raises_in_the_script():
    loop, model, _, loader = small()
    with pytest.raises(errors.Diverged):
        for _ in loop.epochs(5):
            list(loop.batches(loader))
            model[0].bias.data.fill_(math.nan)
            break
        pytest.fail("the script went on")


def test_batches_takes_any_iterable_and_an_iterator_loses_none_to_a_break():
    loop, numbers, seen = small()[0], iter(range(9)), []
    for epoch in loop.epochs(3):
        for number in loop.batches(numbers if epoch else range(2)):
            seen.append(number)
            if epoch == 1 and number == 3:
                break
    assert seen == [0, 1, *range(9)]


def test_a_stream_that_does_not_repeat_is_never_called_exact(capsys):
    def run(resume=None):
        loop = small(resume, **EVERY_STEP)[0]
        for _ in loop.epochs(1):
            list(loop.batches(torch.tensor(np.random.default_rng().random((5, 2)))))
        return capsys.readouterr().err

    assert "not exact" not in run() and "this resume is not exact" in run(resume=2)


def test_a_batch_of_unequal_tensors_weighs_by_its_rows():
    clips = [(torch.zeros(length), label) for length, label in [(90, 1), (5, 1), *[(5, 0)] * 4]]
    stream = type("S", (torch.utils.data.IterableDataset,), {"__iter__": lambda _: iter(clips)})()
    loader = DataLoader(stream, 2, collate_fn=lambda rows: list(zip(*rows, strict=True)))
    means = small()[0].validate(loader, lambda batch: {"share": np.mean(batch[1])})
    assert means["share"] == pytest.approx(1 / 3)


def test_a_second_validation_does_not_erase_the_score_of_the_first():
    loop, _, _, loader = small(metric="dev")
    for _ in loop.epochs(1):
        list(loop.batches(loader))
        loop.validate(loader, lambda _: {"dev": 2.0})
        loop.validate(loader, lambda _: {"other": 1.0})
    assert (saved()[4].score, saved()[4].validation["other"]) == (2.0, 1.0)


class Meter:
    total = 0.0


def test_objects_are_restored_in_place_and_aliases_are_not_written_through():
    def state(seed):
        generators = torch.Generator().manual_seed(seed), np.random.default_rng(seed)
        (meter := Meter()).total = seed
        return [*generators, random.Random(seed), meter, torch.full((2,), seed), [seed] * seed]

    live, weight, zero = state(1), torch.ones(1), torch.zeros(1)
    held = list(live)
    restored = InPlace([weight]).restored(live, state(2))
    assert all(now is before for now, before in zip(restored, held, strict=True))
    assert [each.random() for each in held[1:3]] == [each.random() for each in state(2)[1:3]]
    assert held[3].total == 2
    assert held[0].initial_seed() == 2 and held[4].tolist() == held[5] == [2, 2]
    aliases = InPlace([weight]).restored(
        [weight.detach(), zero, zero], list(torch.arange(3.0)[:, None])
    )
    assert torch.cat(aliases).tolist() == [0, 1, 2] and weight == 1


class WarmThen(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.later = lr_scheduler.ExponentialLR(optimizer, 0.5)
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 2:
            self.later.step()


@pytest.mark.parametrize("kind", ["nested", "plateau", "second optimizer", "new in each epoch"])
@pytest.mark.parametrize("resume", [4, 6])
def test_optimizers_and_schedulers_come_back_without_being_listed(kind, resume):
    def weights(resume=None):
        loop, model, optimizer, loader = small(resume, **EVERY_STEP)
        second = optim.Adam(model[0].parameters())
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=5)
        nested = WarmThen(optimizer)
        for _ in loop.epochs(3, keep=[]):
            if kind == "new in each epoch":
                second = optim.Adam(model[0].parameters())
            for batch in loop.batches(loader):
                step(model, optimizer, batch)
                {"nested": nested.step, "plateau": lambda: plateau.step(1)}.get(kind, second.step)()
        return bits(weights_of(model))

    assert weights() == weights(resume)


@pytest.mark.parametrize(
    ("schedule", "rate"),
    [
        (lambda optimizer, epochs: None, 0.001),
        (lambda optimizer, epochs: lr_scheduler.StepLR(optimizer, 1, 0.5), 0.0005),
        (lambda optimizer, epochs: lr_scheduler.LambdaLR(optimizer, lambda n: n / 4), 0.00025),
        (lambda optimizer, epochs: lr_scheduler.CosineAnnealingLR(optimizer, epochs), 0.0005),
    ],
)
def test_a_changed_learning_rate_takes_effect_and_is_named_once(schedule, rate, capsys):
    def rates(lr, epochs, resume=None):
        loop, model, optimizer, loader = small(resume, lr, **EVERY_STEP)
        scheduler, used = schedule(optimizer, epochs), Witness()
        for _ in loop.epochs(epochs):
            for batch in loop.batches(loader):
                used.append(optimizer.param_groups[0]["lr"])
                step(model, optimizer, batch)
            scheduler and scheduler.step()
        return list(used)

    rates(0.1, 1)
    assert rates(0.001, 2, resume=4) == pytest.approx([rate] * 4)
    assert capsys.readouterr().err.count("SGD's lr: 0.1 -> 0.001") == 1
    assert rates(0.001, 2, resume=6) == pytest.approx([rate] * 2)
    assert "changed" not in capsys.readouterr().err


def warm_up_and_cosine(optimizer, steps, warm_up):
    return [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=warm_up),
        lr_scheduler.CosineAnnealingLR(optimizer, steps),
    ]


def decay(step, steps):
    return 1 - step / steps


def halving(step):
    return 0.5**step


def constant(step):
    return 1


@dataclasses.dataclass
class Decay:
    steps: int

    def __call__(self, step):
        return decay(step, self.steps)


SCHEDULES = {
    "sequence": lambda o, n, w: lr_scheduler.SequentialLR(o, warm_up_and_cosine(o, n, w), [w]),
    "chain": lambda o, n, w: lr_scheduler.ChainedScheduler(warm_up_and_cosine(o, n, w)),
    "one cycle": lambda o, n, w: lr_scheduler.OneCycleLR(o, w / 10, n),
    "cyclic": lambda o, n, w: lr_scheduler.CyclicLR(o, 0.01, w / 10, n),
    "a lambda": lambda o, n, w: lr_scheduler.LambdaLR(o, lambda step: (n - step) / n / w),
    "a partial": lambda o, n, w: lr_scheduler.LambdaLR(o, functools.partial(decay, steps=n)),
    "an object": lambda o, n, w: lr_scheduler.LambdaLR(o, Decay(n)),
    "another function": lambda o, n, w: lr_scheduler.LambdaLR(o, halving if n > 4 else constant),
    "another mode": lambda o, n, w: lr_scheduler.CyclicLR(
        o, 0.01, 0.1, 3, mode="exp_range" if n > 4 else "triangular", gamma=1 / w
    ),
}


@pytest.mark.parametrize("warm_up", [2, 5])
@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_longer_schedule_goes_on_as_if_it_had_always_been(kind, warm_up):
    def rates(epochs, warm_up, resume=None):
        loop, model, optimizer, loader = small(resume, 0.1, **EVERY_STEP)
        scheduler, used = SCHEDULES[kind](optimizer, 4 * epochs, warm_up), Witness()
        for _ in loop.epochs(epochs):
            for batch in loop.batches(loader):
                used += [optimizer.param_groups[0][key] for key in ("lr", "momentum")]
                step(model, optimizer, batch)
                scheduler.step()
        return list(used)

    rates(1, 2)
    assert rates(3, warm_up, resume=4) == pytest.approx(rates(3, warm_up)[8:])


class Slower(Toy):
    def __init__(self, context):
        wrap = context.wrap_optimizer
        context.wrap_optimizer = lambda it: wrap(it.param_groups[0].update(lr=0.01) or it)
        super().__init__(context)


def test_a_trial_takes_a_changed_rate_and_starts_an_epoch_of_changed_data_afresh(capsys):
    start = {"latest_checkpoint": train(fit=EVERY_STEP).checkpoints[2], "max_length": Epoch(1)}
    optimizer = train(Slower, fit=start, keep=["optimizer"]).trial["optimizer"]
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.01 * 0.99**5)
    assert sorted(row for rows in train(rows=24, fit=start).steps for row in rows) == [*range(24)]
    assert "the dataset's rows: 23 -> 24. Epoch 1 starts afresh" in capsys.readouterr().err


def test_other_content_of_the_same_size_is_named(capsys):
    for resume, values in ((None, torch.zeros(4)), (2, torch.ones(4))):
        loop = small(resume, **EVERY_STEP)[0]
        for _ in loop.epochs(1):
            assert len(list(loop.batches(DataLoader(TensorDataset(values))))) == 4
    assert "the dataset's content" in capsys.readouterr().err


def test_weights_that_are_not_finite_are_never_stored_and_masks_are_no_fault():
    masked = network()
    masked.register_buffer("mask", torch.tensor([-math.inf, math.inf]))
    masked.register_buffer("unset", torch.tensor(math.nan))
    loop, model, optimizer, loader = small(model=masked, checkpoint_period=Batch(4))
    message = "'0.weight' is not finite at step 8, and 'loss' has not been since step 6"
    with pytest.raises(errors.Diverged, match=message):
        for _ in loop.epochs(9):
            for ids, x, y in loop.batches(loader):
                loop.log(loss=step(model, optimizer, (ids, x * (loop.step != 6 or math.nan), y)))
    assert list(saved()) == [4]
    with pytest.raises(errors.InvalidValue, match="holds NaN"):
        paceline.models.register("bad", model)
    assert paceline.models.ls() == []
    assert paceline.models.register("meant", model, allow_nan=True).number == 1


def test_one_rank_has_the_module_and_no_sync_of_several():
    model = small(model=(inner := network()))[1]
    with model.no_sync():
        assert model.module is inner and not hasattr(inner, "module")
    assert (
        isinstance(model, nn.Sequential) and model.state_dict().keys() == inner.state_dict().keys()
    )
    assert not model.eval().module.training
    assert type(pickle.loads(pickle.dumps(model))) is nn.Sequential
    assert copy.deepcopy(model[:2])[0].weight is not inner[0].weight


def test_gradients_that_the_script_will_discard_are_not_stored():
    loop, model, optimizer, loader = small()
    for _ in loop.epochs(1):
        for batch in loop.batches(loader):
            step(model, optimizer, batch)
    ranks = torch.load(Path(Store().loose_checkpoints.folder.path, saved()[4].id, "ranks.pth"))
    assert ranks["ranks"][0]["gradients"] == [None] * 4


def test_overlapping_splits_of_the_ranks_are_refused():
    assert all("overlap" in str(error) for error in on_ranks(2, as_written.split_by_each_rank))


def test_a_trials_loader_that_shards_by_rank_is_not_sharded_again():
    ranks = results_on_ranks(2, train, as_written.ShardsItself, fit={"max_length": Epoch(1)})
    assert sorted(row for rank in ranks for rows in rank.steps for row in rows) == [*range(23)]
    assert ranks[0].validation[0]["sum_of_ids"] == sum(range(23))


@pytest.mark.parametrize("kind", ["ZeRO", "own buffers", "own tensors"])
def test_what_each_rank_holds_comes_back_to_it(kind):
    for unbroken, resumed, size in results_on_ranks(2, as_written.unbroken_and_resumed, kind):
        assert unbroken == resumed
        assert size < as_written.SHARED_BYTES  # what is alike on the ranks is stored once


def test_lbfgs_on_two_ranks_equals_one_process():
    (alone,) = results_on_ranks(1, as_written.with_lbfgs)
    for weights in results_on_ranks(2, as_written.with_lbfgs):
        np.testing.assert_allclose(weights["0.weight"], alone["0.weight"], rtol=0, atol=1e-9)


def test_a_static_graph_may_aggregate():
    (alone,) = results_on_ranks(1, train, window=2)
    weights = results_on_ranks(2, train, as_written.Static, window=2)[0].weights
    np.testing.assert_allclose(weights["0.weight"], alone.weights["0.weight"], rtol=0, atol=1e-9)


def test_replicas_that_drift_apart_are_noticed_by_the_next_save():
    said = results_on_ranks(2, as_written.drift)[0]
    assert "copies of '0.bias' have drifted apart" in said and "not wrapped" not in said
