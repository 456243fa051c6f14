"""A training loop with one of the mistakes that keep a script from resuming, named in argv.

A resume finds the state in variables and attributes, so the faults hide theirs in closures.
"""

import copy
import itertools
import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import paceline
from paceline.pytorch import Loop

FAULT = sys.argv[1]
WORDS = {"alpha", "beta", "gamma", "delta", "epsilon", "zeta", "eta", "theta"}
if FAULT == "now-and-then":  # verify leaves appended lines in place
    with Path("starts").open("a") as starts:
        IS_SECOND_START = starts.tell() == 1
        starts.write("\n")


class Points(Dataset):
    def __init__(self):
        self.rows = torch.linspace(-1, 1, 160).view(40, 4)
        self.rng = np.random.default_rng(None if FAULT == "unseeded-rng" else 0)
        self.reads, self.cache = 0, {}

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads += 1  # beside a cache, so not restored
        row = self.cache.setdefault(index, self.rows[index]) + torch.rand(4) / 10
        if FAULT == "unseeded-rng":
            row += self.rng.random()
        if FAULT == "urandom":
            row += os.urandom(1)[0] / 255
        if FAULT == "now-and-then":
            row += IS_SECOND_START
        if FAULT == "stateful-dataset":
            row *= min(self.reads / 200, 1)
        if FAULT == "set-order":
            row += torch.tensor([float(len(word) + ord(word[0]) % 7) for word in WORDS][:4]) / 10
        return row, self.rows[index].sum()[None]


def mixer():
    """Mixes each batch with the one before it."""
    last = torch.zeros(4)

    def collate(rows):
        nonlocal last
        x, y = torch.utils.data.default_collate(rows)
        mixed, last = x + last / 10, x.mean(0)
        return mixed, y

    return collate


def growing(value, factor=1, by=0):
    def grow():
        nonlocal value
        value = value * factor + by
        return value

    return grow


def holding(held):
    return lambda: held


def main():
    torch.manual_seed(0)
    loop = Loop()
    network = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    average = holding(copy.deepcopy(network).requires_grad_(False))
    model = loop.wrap_model(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    collate = mixer() if FAULT == "stateful-collate" else None
    loader = DataLoader(Points(), 8, shuffle=True, collate_fn=collate)
    noise, coin = holding(torch.Generator().manual_seed(1)), holding(random.Random(1))
    next_step, next_epoch, next_scale = growing(0, by=1), growing(0, by=1), growing(1.0, 1.1)
    extra = itertools.cycle(DataLoader(torch.arange(7.0), 1)) if FAULT == "second-loader" else None
    seen, began = 0, time.time()
    keep = [average(), noise(), coin()] if FAULT == "none" else []

    for _ in loop.epochs(10**6, keep=keep):
        for x, y in loop.batches(loader):
            if FAULT in ("none", "torch-generator") or (
                FAULT == "rank-1" and loop.distributed.rank == 1
            ):
                x = x + torch.randn(x.shape, generator=noise())
            if FAULT in ("none", "python-random"):
                x = x * coin().random()
            if FAULT == "second-loader":
                x = x + next(extra)
            if FAULT in ("step-counter", "late-milestone"):
                step = next_step()
                share = step / 100 if FAULT == "step-counter" else 0.1 ** (step > 5000)
                optimizer.param_groups[0]["lr"] = 0.01 * share
            if FAULT == "clock":
                optimizer.param_groups[0]["lr"] = 0.01 / (1 + time.time() - began)
            if FAULT == "first-step-only" and loop.step == 1:
                offset = (y.mean() for _ in itertools.count())
            loss = nn.functional.mse_loss(
                model(x), y + (next(offset) if FAULT == "first-step-only" else 0)
            )
            optimizer.zero_grad()
            (loss * (next_scale() if FAULT == "scaler" else 1)).backward()
            optimizer.step()
            if FAULT in ("none", "ema"):
                for mean, weight in zip(average().parameters(), network.parameters(), strict=True):
                    mean.lerp_(weight.detach(), 0.1)
            seen += len(x)
            loop.log(loss=loss, seconds=time.time() - began)
        scheduler.step()
        if FAULT == "epoch-counter":
            network[1].p = 0.2 / (1 + next_epoch())
        loop.validate(loader.dataset.rows.split(20), lambda rows: {"mean": model(rows).mean()})
        if FAULT == "none":
            paceline.models.register("planted", network.state_dict())
    Path("published").touch()


if __name__ == "__main__":
    main()
