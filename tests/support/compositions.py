"""Training scripts composed at random from ordinary parts, and the oracles that they must equal."""

import dataclasses
import itertools
import os
import random
import tempfile

import numpy as np
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils import data

from paceline import pytorch
from paceline.store.runs import Store
from support.toy import Points, Witness, bits, collate, weights_of

ROWS, EPOCHS = 23, 3


class Stream(data.IterableDataset):
    def __init__(self, rows, shuffles=False):
        self.rows, self.shuffles = rows, shuffles

    def __iter__(self):
        order = random.sample(self.rows, len(self.rows)) if self.shuffles else self.rows
        return (Points(ROWS)[row] for row in order)


class CountsItsPasses(Stream):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(Stream(random.Random(self.passes).sample(self.rows, len(self.rows))))


class ForgetsItsBuffer(Stream):
    """Its state is the place in its source, which is ahead of what it has given."""

    read = start = 0

    def __iter__(self):
        start, self.start, buffer = self.start, 0, []
        for self.read in range(start + 1, len(self.rows) + 1):  # noqa: B020
            buffer.append(Points(ROWS)[self.rows[self.read - 1]])
            if len(buffer) > 4:
                yield buffer.pop(0)
        yield from buffer

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.start = state["read"]


class Buckets:
    def __iter__(self):
        order = random.sample(range(ROWS), ROWS)
        while order:
            size = random.randint(1, 6)
            yield order[:size]
            order = order[size:]


class Estimated(Buckets):
    def __len__(self):
        return 3


class OwnSampler(data.DistributedSampler):
    pass


class Reversing(data.DataLoader):
    def __iter__(self):
        return ([part.flip(0) for part in batch] for batch in super().__iter__())


def _own(rank, size):
    """Of unequal lengths."""
    return [row for row in range(ROWS) if min(row % (size + 1), size - 1) == rank]


ALL = list(range(ROWS))
LOADERS = {
    "in order": lambda r, n: data.DataLoader(Points(ROWS), 5),
    "shuffled": lambda r, n: data.DataLoader(Points(ROWS), 4, shuffle=True),
    "a list": lambda r, n: data.DataLoader([Points(ROWS)[row] for row in ALL], 7, shuffle=True),
    "distributed": lambda r, n: data.DataLoader(
        Points(ROWS), 2, sampler=data.DistributedSampler(ALL, n, r)
    ),
    "a distributed subclass": lambda r, n: data.DataLoader(
        Points(ROWS), 2, sampler=OwnSampler(ALL, n, r)
    ),
    "distributed batches": lambda r, n: data.DataLoader(
        Points(ROWS), batch_sampler=data.BatchSampler(data.DistributedSampler(ALL, n, r), 3, False)
    ),
    "indexes by rank": lambda r, n: data.DataLoader(Points(ROWS), 3, sampler=_own(r, n)),
    "a subset by rank": lambda r, n: data.DataLoader(
        data.Subset(Points(ROWS), _own(r, n)), 3, shuffle=True
    ),
    "a dataset by rank": lambda r, n: data.DataLoader([Points(ROWS)[i] for i in _own(r, n)], 3),
    "buckets": lambda r, n: data.DataLoader(Points(ROWS), batch_sampler=Buckets()),
    "estimated buckets": lambda r, n: data.DataLoader(Points(ROWS), batch_sampler=Estimated()),
    "whole batches": lambda r, n: data.DataLoader(
        data.TensorDataset(*collate(ALL)),
        batch_size=None,
        sampler=data.BatchSampler(data.RandomSampler(ALL), 4, False),
    ),
    "a loader subclass": lambda r, n: Reversing(Points(ROWS), 4, shuffle=True),
    "a list of batches": lambda r, n: [collate(ALL[i : i + 4]) for i in range(0, ROWS, 4)],
    "a stream": lambda r, n: data.DataLoader(Stream(ALL, shuffles=True), 3),
    "a stream by rank": lambda r, n: data.DataLoader(Stream(_own(r, n), shuffles=True), 2),
    "a stream that counts": lambda r, n: data.DataLoader(CountsItsPasses(ALL), 3),
    "a stream with a buffer": lambda r, n: data.DataLoader(ForgetsItsBuffer(ALL), 2),
}
PADDED = ("a distributed subclass", "distributed batches")
OPTIMIZERS = {
    "SGD": lambda parameters: optim.SGD(parameters, 0.05, momentum=0.8),
    "AdamW": lambda parameters: optim.AdamW(parameters, 0.01, eps=1e-3),
    "RMSprop": lambda parameters: optim.RMSprop(parameters, 0.005, eps=1e-3),
}
SCHEDULERS = {
    "none": lambda o: None,
    "step": lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 40),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.2, 1, 2), lr_scheduler.ExponentialLR(o, 0.8)], [2]
    ),
}


@dataclasses.dataclass(frozen=True)
class Composition:
    seed: int
    ranks: int
    loader: str
    optimizer: str
    scheduler: str
    schedules: str
    lists_its_parts: bool
    frozen: str
    has_loose_scale: bool
    clips: bool
    accumulates: int
    zeroes: str
    leaves: str
    has_noise: bool


def compose(seed):
    pick = random.Random(seed).choice
    composition = Composition(
        seed,
        ranks=1 + seed % 3,
        loader=list(LOADERS)[seed // 3 % len(LOADERS)],
        optimizer=pick(list(OPTIMIZERS)),
        scheduler=pick(list(SCHEDULERS)),
        schedules=pick(["each step", "after an epoch", "before an epoch"]),
        lists_its_parts=pick([True, False]),
        frozen=pick(["nothing", "a layer", "until epoch 1", "from step 4"]),
        has_loose_scale=pick([True, False]),
        clips=pick([True, False]),
        accumulates=pick([1, 1, 2, 3]),
        zeroes=pick(["after", "before", "before, to zeros"]),
        leaves=pick(
            ["at the end", "at the end", "an epoch early", "each epoch early", "at step 8"]
        ),
        has_noise=pick([True, False]),
    )
    if composition.frozen == "until epoch 1":  # torch's schedulers cannot take a new group
        return dataclasses.replace(composition, scheduler="none")
    return composition


class Script:
    """The same lines run under plain PyTorch and in a Loop."""

    def __init__(self, c, wrap):
        torch.manual_seed(c.seed)
        self.c = c
        layers = nn.Linear(4, 6), nn.BatchNorm1d(6).eval(), nn.Tanh(), nn.Linear(6, 1)
        self.network = nn.Sequential(*layers).double()
        self.network[0].requires_grad_(c.frozen in ("nothing", "from step 4"))
        self.model = wrap(self.network)
        self.scale = nn.Parameter(torch.ones((), dtype=torch.float64), c.has_loose_scale)
        trained = [p for p in (*self.network.parameters(), self.scale) if p.requires_grad]
        self.optimizer = OPTIMIZERS[c.optimizer](trained)
        self.scheduler = SCHEDULERS[c.scheduler](self.optimizer)
        self.noise = np.random.default_rng(c.seed)
        self.notes = {"noise": self.noise, "own loss": torch.zeros((), dtype=torch.float64)}
        self.own_loss = self.notes["own loss"]

    def schedule(self, moment):
        if self.scheduler and self.c.schedules == moment:
            self.scheduler.step()

    def start_epoch(self, epoch):
        self.schedule("before an epoch")
        if (
            self.c.frozen == "until epoch 1"
            and epoch == 1
            and len(self.optimizer.param_groups) == 1
        ):
            self.network[0].requires_grad_(True)
            self.optimizer.add_param_group({"params": self.network[0].parameters(), "lr": 0.003})

    def step(self, number, x, y):
        c = self.c
        if c.frozen == "from step 4" and number == 4:
            self.network[0].requires_grad_(False)
        if c.zeroes != "after" and (number - 1) % c.accumulates == 0:
            self.optimizer.zero_grad(set_to_none=c.zeroes == "before")
        shift = self.noise.normal() * 0.1 if c.has_noise else 0
        loss = nn.functional.mse_loss(self.model(x + shift) * self.scale, y)
        loss.backward()
        self.own_loss += loss.detach()
        if number % c.accumulates == 0:
            if c.clips:
                nn.utils.clip_grad_norm_([*self.network.parameters(), self.scale], 0.5)
            self.optimizer.step()
            if c.zeroes == "after":
                self.optimizer.zero_grad()
            self.schedule("each step")

    def weights(self):
        return {**weights_of(self.network), "scale": self.scale.detach().numpy().copy()}


def in_a_loop(c, resume=None):
    loop = pytorch.Loop(checkpoint_period=pytorch.Batch(1), latest_checkpoint=resume)
    unused = c.frozen == "from step 4"
    script = Script(c, lambda model: loop.wrap_model(model, find_unused_parameters=unused))
    loader = LOADERS[c.loader](loop.distributed.rank, loop.distributed.size)
    listed = [script.optimizer, script.scheduler, script.notes] if c.lists_its_parts else []
    steps = Witness()
    for epoch in loop.epochs(EPOCHS, keep=[*filter(None, listed)]):
        script.start_epoch(epoch)
        for ids, x, y in loop.batches(loader):
            steps.append((epoch, ids.tolist() if loop._replica.has_rows else []))
            script.step(loop.step, x, y)
            if c.leaves == "each epoch early" and loop.batch_index == 1:
                break
            if c.leaves == "at step 8" and loop.step == 8:
                break
        if c.leaves == "at step 8" and loop.step == 8:
            break
        script.schedule("after an epoch")
        if c.leaves == "an epoch early" and epoch == 1:
            break
    return script, steps, loop.distributed


def plainly(c, steps):
    script = Script(c, lambda model: model)
    for epoch, of_epoch in itertools.groupby(enumerate(steps, start=1), lambda step: step[1][0]):
        script.start_epoch(epoch)
        for number, (_, rows) in of_epoch:
            script.step(number, *collate(rows)[1:])
        script.schedule("after an epoch")
    return script.weights()


def faults_of(c):
    """On each of the composition's ranks. How it differs from its oracles."""
    script, own_steps, distributed = in_a_loop(c)
    steps = [
        (shares[0][0], [row for _, rows in shares for row in rows])
        for shares in zip(*distributed.allgather(own_steps), strict=True)
    ]
    weights, faults = script.weights(), []
    expected = plainly(c, steps)
    if (gap := max(np.abs(weights[name] - expected[name]).max() for name in weights)) > 1e-9:
        faults.append(f"it ends {gap:.1g} from plain PyTorch")
    if c.leaves in ("at the end", "an epoch early"):
        for epoch in range(EPOCHS if c.leaves == "at the end" else 2):
            rows = sorted(row for of, rows in steps if of == epoch for row in rows)
            if (sorted(set(rows)) if c.loader in PADDED else rows) != ALL:
                faults.append(f"epoch {epoch} has the rows {rows}")
    saved = distributed.broadcast({m.step: m.id for m in Store().loose_checkpoints.published()})
    if max(saved) != len(steps):
        faults.append(f"the last of its {len(steps)} steps is not saved")
    for step in random.Random(c.seed).sample(sorted(saved)[:-1], 2):
        resumed, later, _ = in_a_loop(c, saved[step])
        is_same = bits(resumed.weights()) == bits(weights) and later == own_steps[step:]
        if not is_same or resumed.own_loss != script.own_loss:
            faults.append(f"a resume at step {step} differs")
    return faults


def check_all(seeds):
    """On each rank: the faults of each composition that has any."""
    found, distributed = {}, pytorch.Loop().distributed
    with tempfile.TemporaryDirectory() as folder:
        folder = distributed.broadcast(folder)
        for seed in seeds:
            os.environ["PACELINE_HOME"] = f"{folder}/{seed}"
            if faults := faults_of(composition := compose(seed)):
                found[composition] = faults
        distributed.allgather(None)
    return found
