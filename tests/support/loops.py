"""The toy's training as a hand-written loop, and the toy under FSDP2."""

import copy
import os
import signal

import torch
from torch import nn
from torch.utils.data import DataLoader

from paceline import models, pytorch
from paceline.store.runs import Store
from support.toy import Points, Result, Toy, Witness, network, weights_of


class Sharded(Toy):
    def __init__(self, context, **options):
        wrap = context.wrap_model
        context.wrap_model = lambda model: wrap(model, shard=nn.Linear)
        super().__init__(context, **options)


def own_loop(*, noisy=False, seed=3, resume=None, signal_at=None, steps=12, **wrapping):
    """With `noisy`, the top and the bottom of each epoch change the state too."""
    torch.manual_seed(seed)
    loop = pytorch.Loop(checkpoint_period=pytorch.Batch(1), latest_checkpoint=resume)
    model = loop.wrap_model(network(noisy), **wrapping)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    loader = DataLoader(Points(23 + noisy * 2, noisy), 5 + noisy * 4, shuffle=True)
    result, notes = Result({}, Witness(), [], Witness()), {"scale": 1.0}

    def evaluate(batch):
        return {"mse": nn.functional.mse_loss(model(batch[1]), batch[2]), "id": batch[0].double()}

    try:
        for _ in loop.epochs(steps=steps, keep=[optimizer, scheduler, notes]):
            if noisy:
                scheduler.step()
                notes["scale"] *= 0.9
                torch.rand(1)
            for ids, x, y in loop.batches(loader):
                result.steps.append(ids.tolist() if loop._replica.has_rows else [])
                (notes["scale"] * nn.functional.mse_loss(model(x), y)).backward()
                if not noisy or loop.step % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                    scheduler.step()
                if loop.step == signal_at and loop.distributed.rank == 0:
                    os.kill(os.getpid(), signal.SIGTERM)
            result.validation.append(loop.validate(DataLoader(Points(7), 6), evaluate))
            notes["scale"] *= 1 - 0.1 * noisy
    except SystemExit as exit_request:
        assert (exit_request.code, signal_at is None) == (143, False)
    result.steps, result.validation = list(result.steps), list(result.validation)
    result.weights = weights_of(model)
    result.checkpoints = {each.step: each.id for each in Store().loose_checkpoints.published()}
    return result


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return x + self.layer(x).tanh()


def tied_blocks():
    model = nn.Sequential(nn.Embedding(5, 4), Block(), Block(), nn.Linear(4, 5, bias=False))
    model[3].weight = model[0].weight
    return model


def from_meta(steps=3, resume=None, register=None, **wrapping):
    """The weights after some steps of Adam, and the share of them that this rank holds."""
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    loop = pytorch.Loop(latest_checkpoint=resume)
    with torch.device("meta"):
        model = tied_blocks()
    model = loop.wrap_model(model, shard=True, **wrapping)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in loop.epochs(steps=steps, keep=[optimizer]):
        for tokens in loop.batches(DataLoader(torch.arange(40) % 5, 7)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(tokens), (tokens + 1) % 5).backward()
            optimizer.step()
    if register:
        models.register(register, model)
    held = sum(getattr(p, "_local_tensor", p).numel() for p in model.parameters())
    return weights_of(model), held / sum(p.numel() for p in model.parameters())


def validate_on_the_chief():
    loop = pytorch.Loop()
    optimizer = torch.optim.SGD(loop.wrap_model(network()).parameters())
    for _ in loop.epochs(1, keep=[optimizer]):
        if loop.distributed.rank == 0:
            loop.validate(DataLoader(Points(4)), lambda _: {"one": 1})


def with_an_average(shard, resume=None):
    """The recipe in the manual."""
    loop, built = (
        pytorch.Loop(checkpoint_period=pytorch.Batch(1), latest_checkpoint=resume),
        network(),
    )
    average = copy.deepcopy(built).requires_grad_(False)
    model, average = loop.wrap_model(built, shard=shard), loop.wrap_model(average, shard=shard)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in loop.epochs(1, keep=[optimizer]):
        for _, x, y in loop.batches(DataLoader(Points(16), 4)):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.lerp_(fast.detach(), 0.1)
            loop.validate(DataLoader(Points(4), 4), lambda batch: {"y": average(batch[1]).mean()})
    return weights_of(average), {
        each.step: each.id for each in Store().loose_checkpoints.published()
    }
