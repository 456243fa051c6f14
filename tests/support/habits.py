"""Loops that keep state where people do, with nothing listed in `keep`.

Each takes a `Loop`, its model and a loader of four batches, and returns what it reports at the end.
"""

import collections
import copy
import functools
import random
import time
import types
import warnings

import numpy as np
import torch
from torch import nn, optim
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset, Subset, WeightedRandomSampler
from tqdm import tqdm

from paceline.pytorch import Batch, Loop
from support.toy import Points, network

HABITS = {}
UPDATES = 0


def habit(function):
    HABITS[function.__name__] = function
    return function


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[1]), batch[2])


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def score(model):
    return loss_of(model, next(iter(DataLoader(Points(5), 5, generator=torch.Generator())))).item()


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def add(self, value):
        self.total, self.count = self.total + value, self.count + 1


@habit
def warm_up_by_a_counter(loop, model, loader):
    optimizer, step, began = optim.SGD(model.parameters(), 0.1), 0, time.time()
    for epoch in loop.epochs(3):  # noqa: B007
        for batch in loop.batches(loader):
            step += 1
            optimizer.param_groups[0]["lr"] = 0.01 * step
            descend(optimizer, loss_of(model, batch))
    return step, epoch, time.time() >= began


@habit
def a_global_counter(loop, model, loader):
    def update(batch):
        global UPDATES
        UPDATES += 1
        descend(optimizer, loss_of(model, batch) / UPDATES)

    global UPDATES
    optimizer, UPDATES = optim.SGD(model.parameters(), 0.1), 0
    for _ in loop.epochs(3):
        for batch in loop.batches(loader):
            update(batch)
    return UPDATES


@habit
def accumulation_by_enumerate(loop, model, loader):
    optimizer = optim.Adam(model.parameters())
    for epoch in loop.epochs(3):
        around = tqdm if epoch == 1 else iter
        for index, batch in enumerate(around(loop.batches(loader)), start=1):
            loss_of(model, batch).backward()
            if index % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()


@habit
def the_best_weights_and_patience(loop, model, loader):
    optimizer, history = optim.SGD(model.parameters(), 0.9), collections.defaultdict(list)
    best, best_weights, waited = float("inf"), copy.deepcopy(model.state_dict()), 0
    for _ in loop.epochs(3):
        running = 0.0
        for batch in loop.batches(loader):
            descend(optimizer, loss := loss_of(model, batch))
            running += loss.item()
        history["loss"].append(running / 4)
        if best == float("inf"):
            best, best_weights = score(model), copy.deepcopy(model.state_dict())
        else:
            waited += 1
    model.load_state_dict(best_weights)
    return best, waited, dict(history)


@habit
def a_sum_of_losses_with_their_graphs_beside_a_bar(loop, model, loader):
    optimizer, own = optim.SGD(model.parameters(), 0.1), types.SimpleNamespace(total=0, token="")
    for _ in loop.epochs(3):
        own.bar = tqdm(loop.batches(loader))
        for batch in own.bar:
            descend(optimizer, loss := loss_of(model, batch))
            own.total += loss
            own.token = own.token or f"tok_{loop.step}"
    return own.total.item(), own.token


@habit
def best_weights_that_are_no_copy(loop, model, loader):
    optimizer = optim.SGD(model.parameters(), 0.1)
    for epoch in loop.epochs(3):
        for batch in loop.batches(loader):
            descend(optimizer, loss_of(model, batch))
        if epoch == 0:
            best_weights = model.state_dict()
    model.load_state_dict(best_weights)


@habit
def an_epoch_in_a_function(loop, model, loader):
    def train(optimizer, meter):
        own, last = Meter(), 0.0
        for batch in loop.batches(loader):
            descend(optimizer, loss := loss_of(model, batch) * (1 + last))
            meter.add(last := loss.item())
            own.add(1)
        return own.count

    optimizer, means = optim.SGD(model.parameters(), 0.05), []
    for _ in loop.epochs(3):
        meter = Meter()
        means.append((train(optimizer, meter), meter.total / meter.count))
    return means


@habit
def a_class_that_trains(loop, model, loader):
    class Stopper:
        best, bad = None, 0

    class Trainer:
        def __init__(self):
            self.optimizer, self.stopper, self.log = optim.Adam(model.parameters()), Stopper(), []

        def batches(self):
            for _ in loop.epochs(3):
                yield from loop.batches(loader)
                self.stopper.bad += 1
                self.log.append(Stopper())

    trainer, seen = Trainer(), 0
    for batch in trainer.batches():
        seen += 1
        descend(trainer.optimizer, loss_of(model, batch) * (seen + trainer.stopper.bad))
    return seen, len(trainer.log)


@habit
def averages_of_the_weights(loop, model, loader):
    optimizer, swa = optim.SGD(model.parameters(), 0.1), optim.swa_utils.AveragedModel(model.module)
    shadow = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    twin = copy.deepcopy(model.module)
    for _ in loop.epochs(3):
        for batch in loop.batches(loader):
            descend(optimizer, loss_of(model, batch))
            for (name, weight), mean in zip(
                model.named_parameters(), twin.parameters(), strict=True
            ):
                shadow[name] = 0.9 * shadow[name] + 0.1 * weight.detach()
                mean.data.lerp_(weight.data, 0.1)
        swa.update_parameters(model.module)
    return score(swa), score(twin), [each.tolist() for each in shadow.values()]


@habit
def a_hidden_state(loop, model, loader):
    optimizer = optim.SGD(model.parameters(), 0.1)
    hidden = zeros = torch.zeros(1, dtype=torch.float64)
    for _ in loop.epochs(3):
        hidden = zeros
        for batch in loop.batches(loader):
            hidden = (model(batch[1]).mean(0) + hidden.detach()).tanh()
            descend(optimizer, (hidden - batch[2]).square().mean())
    return zeros.item(), hidden.item()


@habit
def attributes_of_modules(loop, model, loader):
    class Queued(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("queue", torch.zeros(3, dtype=torch.float64))
            self.place, self.weight = 0, nn.Parameter(torch.ones(()))

        def forward(self, loss):
            self.queue[self.place], self.place = loss.detach(), (self.place + 1) % 3
            return loss * self.weight * (1 + self.queue.sum())

    criterion, args = Queued(), types.SimpleNamespace(scale=1.0)
    optimizer = optim.SGD([*model.parameters(), criterion.weight], 0.01)
    model.module.temperature = 1.0
    for _ in loop.epochs(3):
        args.scale *= 0.9
        for batch in loop.batches(loader):
            descend(
                optimizer, criterion(loss_of(model, batch)) * args.scale / model.module.temperature
            )
        model.module.temperature *= 2


@habit
def own_generators(loop, model, loader):
    optimizer, rng, coin = (
        optim.SGD(model.parameters(), 0.1),
        np.random.default_rng(0),
        random.Random(0),
    )
    noise, rows = torch.Generator().manual_seed(0), list(DataLoader(Points(8), 2))
    for _ in loop.epochs(3):
        coin.shuffle(rows)
        for batch in loop.batches([rows[index] for index in rng.permutation(4)]):
            descend(
                optimizer, loss_of(model, batch) * rng.random() * torch.rand((), generator=noise)
            )
    return rng.random(), coin.random()


@habit
def batches_from_a_generator_function(loop, model, loader):
    def batches():
        for index in rng.permutation(4):
            yield rows[index][0], rows[index][1] + rng.random(), rows[index][2]

    optimizer, rng, rows = (
        optim.SGD(model.parameters(), 0.1),
        np.random.RandomState(0),
        list(loader),
    )
    for _ in loop.epochs(3):
        for batch in loop.batches(batches()):
            descend(optimizer, loss_of(model, batch))


class Augmented(Dataset):
    def __init__(self):
        self.rows, self.rng, self.strength = Points(8), np.random.default_rng(0), 0.1

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        index, x, y = self.rows[index]
        return index, x + self.strength * self.rng.random(), y


@habit
def a_curriculum(loop, model, loader):
    optimizer, rows = optim.SGD(model.parameters(), 0.1), Augmented()
    loader = DataLoader(Subset(rows, range(4)), 1)
    for epoch in loop.epochs(3):
        if epoch == 1:
            rows.strength, loader = 0.5, DataLoader(rows, 2, shuffle=True)
        for batch in loop.batches(loader):
            descend(optimizer, loss_of(model, batch))


class Sharded(Dataset):
    """Its number says which shard it has loaded."""

    def __init__(self):
        self.number, self.shard = None, None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if self.number != index // 4:
            self.number = index // 4
            self.shard = [Points(8)[self.number * 4 + each] for each in range(4)]
        return self.shard[index % 4]


@habit
def a_dataset_with_a_cache(loop, model, loader):
    optimizer, loader = optim.SGD(model.parameters(), 0.1), DataLoader(Sharded(), 2)
    for _ in loop.epochs(3):
        for batch in loop.batches(loader):
            descend(optimizer, loss_of(model, batch))


class Buckets:
    def __init__(self, rng):
        self.rng, self.passes = rng, 0

    def __iter__(self):
        self.passes += 1
        return iter(np.roll(self.rng.permutation(8), self.passes).reshape(4, 2).tolist())


@habit
def a_sampler_that_counts_its_passes(loop, model, loader):
    optimizer, sampler = optim.SGD(model.parameters(), 0.1), Buckets(np.random.default_rng(0))
    loader = DataLoader(Points(8), batch_sampler=sampler)
    for _ in loop.epochs(3):
        for batch in loop.batches(loader):
            descend(optimizer, loss_of(model, batch) * sampler.passes)


@habit
def mining_hard_rows(loop, model, loader):
    optimizer, sampler = optim.SGD(model.parameters(), 0.1), WeightedRandomSampler([1.0] * 8, 8)
    loader = DataLoader(Points(8), 2, sampler=sampler)
    for epoch in loop.epochs(3):
        for batch in loop.batches(loader):
            descend(optimizer, loss_of(model, batch))
        sampler.weights = torch.arange(8.0).roll(epoch) ** 4


@habit
def a_teacher_from_the_top_of_the_epoch(loop, model, loader):
    optimizer, scores = optim.SGD(model.parameters(), 0.1), []
    for _ in loop.epochs(3):
        teacher, before = copy.deepcopy(model.module).requires_grad_(False), score(model.module)
        scores.append(before)
        for batch in loop.batches(loader):
            descend(optimizer, loss_of(model, (0, batch[1], batch[2] + teacher(batch[1]))) * before)
    return scores


@habit
def a_warm_up_in_the_first_epoch(loop, model, loader):
    optimizer = optim.SGD(model.parameters(), 0.1)
    for epoch in loop.epochs(3):
        if epoch <= 1:
            kind = optim.lr_scheduler.CosineAnnealingLR if epoch else optim.lr_scheduler.LinearLR
            scheduler = kind(optimizer, 8 if epoch else 0.01)
        for batch in loop.batches(loader):
            descend(optimizer, loss_of(model, batch))
            scheduler.step()


@habit
def optimizers_that_step_late_or_once_an_epoch(loop, model, loader):
    head = optim.Adam(model.module[-1].parameters())
    body, multiplier = optim.Adam(model.module[0].parameters()), torch.ones((), requires_grad=True)
    dual, scheduler = optim.Adam([multiplier], 0.1), optim.lr_scheduler.StepLR(head, 1, 0.5)
    for epoch in loop.epochs(3):
        for batch in loop.batches(loader):
            (loss_of(model, batch) * multiplier.detach()).backward()
            if epoch == 2:
                head.step()
        body.step()
        descend(dual, multiplier * score(model.module))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped
            scheduler.step()


@habit
def kept_objects_that_hold_the_model_and_the_optimizer(loop, model, loader):
    optimizer, holder = optim.SGD(model.parameters(), 0.1), types.SimpleNamespace(model=model)
    kept = {"holder": holder, "scheduler": optim.lr_scheduler.StepLR(optimizer, 1, 0.9)}
    for epoch in loop.epochs(3, keep=[kept]):
        for batch in loop.batches(loader):
            descend(optimizer, loss_of(holder.model, batch))
            kept["scheduler"].step()
        if epoch == 0:
            kept["scheduler"] = optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)


class Labelled(Points):
    def __getitem__(self, index):
        return *super().__getitem__(index)[:2], self.labels[index]


@habit
def pseudo_labels(loop, model, loader):
    optimizer, rows = optim.SGD(model.parameters(), 0.1), Labelled(8)
    inputs, loader = next(iter(DataLoader(Points(8), 8)))[1], DataLoader(rows, 2)
    for _ in loop.epochs(3):
        rows.labels = 2 * model.module(inputs).detach()
        for batch in loop.batches(loader):
            descend(optimizer, loss_of(model, batch))


@habit
def pruning(loop, model, loader):
    optimizer = optim.Adam(model.parameters())
    for epoch in loop.epochs(3):
        if epoch:
            prune.l1_unstructured(model.module[0], "weight", 0.3)
        for batch in loop.batches(loader):
            descend(optimizer, loss_of(model, batch))


@habit
def a_dataset_that_draws_in_workers(loop, model, loader):
    optimizer = optim.SGD(model.parameters(), 0.1)
    loader = DataLoader(Augmented(), 2, num_workers=2, persistent_workers=True)
    for _ in loop.epochs(3):
        for batch in loop.batches(loader):
            descend(optimizer, loss_of(model, batch))


def fine_tuning(loop, model, loader, when):
    def unfrozen():
        made = optim.Adam(model.parameters(), 0.01)
        return made, optim.lr_scheduler.StepLR(made, 1, 0.9)

    optimizer = optim.SGD(model.module[-1].parameters(), 0.1, momentum=0.9)
    scheduler, is_unfrozen, decay = optim.lr_scheduler.StepLR(optimizer, 1, 0.5), False, 0.9
    for epoch in loop.epochs(4):
        if (when == "at_the_top" and epoch == 1) or when == "each_epoch":
            optimizer, scheduler = unfrozen()
        if when == "with_a_lambda" and epoch == 1:
            optimizer = optim.Adam(model.parameters(), 0.01)
            scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: decay**step)
        if when == "that_is_lost" and epoch >= 1 and not is_unfrozen:
            optimizer, is_unfrozen = optim.Adam(model.parameters(), 0.01), True
            scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.9**epoch)  # noqa: B023
        for batch in loop.batches(loader):
            if when == "inside_an_epoch" and loop.step == 6:
                optimizer, scheduler = unfrozen()
            model.zero_grad()
            descend(optimizer, loss_of(model, batch))
            scheduler.step()
        if when == "twice" and epoch == 1:
            optimizer = optim.RMSprop(model.parameters())
            scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        elif when in ("at_the_end", "twice") and epoch == 0:
            optimizer, scheduler = unfrozen()


for when in (
    *("at_the_top", "at_the_end", "inside_an_epoch", "each_epoch", "twice"),
    *("with_a_lambda", "that_is_lost"),
):
    HABITS[f"a_new_optimizer_{when}"] = functools.partial(fine_tuning, when=when)


def carrying_rows(checkpoint):
    loop = Loop(checkpoint_period=Batch(1), latest_checkpoint=checkpoint)
    model, steps = loop.wrap_model(network()), 0
    for _ in loop.epochs(2):
        hidden = None
        for batch in loop.batches(DataLoader(Points(8), 4)):
            outputs = model(batch[1])
            hidden = outputs if hidden is None else outputs + hidden.detach()
            hidden.sum().backward()
            steps += 1
    return steps, list(hidden.shape)


def with_a_bar():
    loop, inner = Loop(), network()
    inner.temperature = 2.0
    model, bar = loop.wrap_model(inner), tqdm(DataLoader(Points(8), 4))
    for _ in loop.epochs(2):
        for batch in loop.batches(bar):
            loss_of(model, batch).backward()
        model.temperature /= 2
    return loop.step, inner.temperature


def copying_the_wrapper(checkpoint):
    loop = Loop(checkpoint_period=Batch(1), latest_checkpoint=checkpoint)
    model = loop.wrap_model(network())
    optimizer, average = optim.SGD(model.parameters(), 0.1), optim.swa_utils.AveragedModel(model)
    for epoch in loop.epochs(3):
        for batch in loop.batches(DataLoader(Points(8), 2)):
            descend(optimizer, loss_of(model, batch))
            average.update_parameters(model)
        if epoch == 0:
            best = copy.deepcopy(model)
    return score(average.module.module), score(best.module)
