"""Idioms from well-known training code: each resumes to the bits of an unbroken run."""

import functools
import itertools
import random

import pytest
import torch
from support.ranks import results_on_ranks
from support.toy import Points, bits, network, weights_of
from torch import nn, optim
from torch.utils.data import DataLoader
from tqdm import tqdm

from paceline import errors
from paceline.pytorch import Batch, Loop
from paceline.store.runs import Store


class Wrapper(optim.Optimizer):
    """Shares its groups with the optimizer that does the work, as SAM does."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.base = optim.SGD(self.param_groups, 0.1, momentum=0.9)
        self.param_groups = self.base.param_groups

    def step(self):
        self.base.step()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base.param_groups = self.param_groups


def start(resume):
    saved = {each.step: each.id for each in Store().loose_checkpoints.published()}
    loop = Loop(checkpoint_period=Batch(1), latest_checkpoint=resume and saved[resume])
    return loop, loop.wrap_model(network()), DataLoader(Points(8), 2)


def backward(model, batch):
    nn.functional.mse_loss(model(batch[1]), batch[2]).backward()


def wrapped(resume, is_listed):
    loop, model, loader = start(resume)
    scheduler = optim.lr_scheduler.StepLR(optimizer := Wrapper(model.parameters()), 1, 0.5)
    for _ in loop.epochs(3, keep=[optimizer, scheduler] * is_listed):
        for batch in loop.batches(loader):
            optimizer.zero_grad()
            backward(model, batch)
            optimizer.base.step()
        scheduler.step()
    return model


def accumulating(resume):
    loop, model, loader = start(resume)
    optimizer = optim.Adam(model.parameters())
    for epoch in loop.epochs(3):
        optimizer.zero_grad(set_to_none=epoch == 0)
        batches = loop.batches(loader)
        assert len(batches) == 4
        for batch in batches:
            backward(model, batch)
            if loop.step % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
    return model


def unfreezing(resume, makes_a_new_one=False):
    loop, model, loader = start(resume)
    optimizer = optim.Adam(model[-1].parameters())
    for epoch in loop.epochs(3):
        if epoch == 1 and makes_a_new_one:
            optimizer = optim.Adam(model.parameters())
            _scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.9**epoch)  # noqa: B023
        elif epoch == 1:
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})
        for batch in loop.batches(loader):
            model.zero_grad()
            backward(model, batch)
            optimizer.step()
    return model


@pytest.mark.parametrize(
    "script",
    [*(functools.partial(wrapped, is_listed=each) for each in (0, 1)), accumulating, unfreezing],
)
def test_a_resume_inside_an_epoch_has_the_same_bits(script):
    expected = bits(weights_of(script(None)))
    assert [bits(weights_of(script(step))) for step in (5, 10)] == [expected] * 2


@pytest.mark.parametrize("step", [8, 10])
def test_an_optimizer_that_can_be_neither_saved_nor_made_again_ends_the_run(step):
    unfreezing(None, makes_a_new_one=True)
    with pytest.raises(errors.Changed, match="made a new Adam in epoch 1"):
        unfreezing(step, makes_a_new_one=True)


def test_what_counts_beside_the_batches_is_named(capsys, monkeypatch):
    monkeypatch.setattr("paceline.training.console._shown", set())

    def one_epoch(batches, other):
        for _ in itertools.islice(batches, 3):
            next(other)

    for resume in (None, 2):
        loop, _, loader = start(resume)
        for _ in loop.epochs(1):
            one_epoch(loop.batches(loader), iter(loader))
    said = capsys.readouterr().err
    assert "islice(loop.batches(...)) counts from 0 again" in said
    assert "a second loader" in said


def test_a_resume_names_a_zip_around_the_batches_also_through_tqdm(capsys, monkeypatch):
    def warns(around):
        monkeypatch.setattr("paceline.training.console._shown", set())
        loop, _, loader = start(2)
        for _ in loop.epochs(1):
            for _ in around(loop.batches(loader)):
                pass
        return "a second loader" in capsys.readouterr().err

    loop, _, loader = start(None)
    for _ in loop.epochs(1):
        list(loop.batches(loader))
    assert not warns(iter) and not warns(tqdm)
    assert warns(lambda batches: zip(batches, range(99), strict=False))
    assert warns(lambda batches: zip(tqdm(batches), range(99), strict=False))


def seeded_and_past_ddp():
    random.seed(0), torch.manual_seed(0)
    loop = Loop()
    model, coins = loop.wrap_model(network()), []
    optimizer = optim.SGD(model.parameters(), 0.1)
    for _ in loop.epochs(2):
        for batch in loop.batches(DataLoader(Points(8), 4)):
            optimizer.zero_grad()
            backward(model.module, batch)
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            coins.append(random.random())
    return (
        coins,
        torch.rand(1).item(),
        torch.cat([p.flatten() for p in model.parameters()]).tolist(),
    )


def test_ranks_keep_the_scripts_seed_and_clip_the_gradients_of_all():
    coins, after, weights = seeded_and_past_ddp()
    for found in results_on_ranks(2, seeded_and_past_ddp):
        assert found == (coins, after, pytest.approx(weights, abs=1e-7))
