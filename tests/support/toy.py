"""A small float64 trial with switches, and the same training as a hand-written loop."""

import collections
import os
import random
import signal
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import nn

from paceline import pytorch
from paceline.pytorch import Batch
from paceline.store.runs import Store

Witness = collections.UserList
"""Holds only what this process has done: a resume restores a list, but not a library's object."""


class Points(torch.utils.data.Dataset):
    def __init__(self, rows, noisy=False, load_log=None):
        self.rows, self.noisy, self.load_log = rows, noisy, load_log

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        if self.load_log:
            with Path(self.load_log).open("a") as log:
                print(index, file=log)
        x = torch.sin(torch.arange(1, 5, dtype=torch.float64) * (index + 1))
        y = (x[0] * x[1] + x[2]).reshape(1)
        if self.noisy:
            x = x + 0.1 * (torch.randn(4) + random.random() + np.random.normal())
        return index, x, y


def network(noisy=False):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        middle = [nn.BatchNorm1d(8), nn.Dropout(0.3)] if noisy else []
        return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 1)).double()


class Record(pytorch.PyTorchCallback):
    def __init__(self):
        self.training, self.validation = Witness(), Witness()

    def on_training_workload_end(self, avg_metrics, batch_metrics):
        self.training.append((dict(avg_metrics), batch_metrics))

    def on_validation_end(self, metrics):
        self.validation.append(dict(metrics))


class Toy(pytorch.PyTorchTrial):
    """`noisy` adds BatchNorm, dropout and a random transform."""

    def __init__(self, context, rows=23, validation_rows=10, noisy=False, load_log=None, **loader):
        self.context, self.record, self.steps = context, Record(), Witness()
        self.training_rows = Points(rows, noisy, load_log)
        self.validation_rows = Points(validation_rows)
        self.loader_options = {"shuffle": True, **loader}
        self.model = context.wrap_model(self.build_network())
        self.optimizer = context.wrap_optimizer(
            torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.5)
        )
        context.wrap_lr_scheduler(
            torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99),
            pytorch.LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP,
        )
        self.seen = context.wrap_reducer(sum, "sum_of_ids")

    def build_network(self):
        return network(self.training_rows.noisy)

    def build_callbacks(self):
        return {"record": self.record}

    def build_training_data_loader(self):
        size = {"batch_size": self.context.get_per_slot_batch_size()}
        options = ({} if "batch_sampler" in self.loader_options else size) | self.loader_options
        return pytorch.DataLoader(self.training_rows, **options)

    def build_validation_data_loader(self):
        return pytorch.DataLoader(self.validation_rows, self.context.get_per_slot_batch_size())

    def loss(self, batch):
        return nn.functional.mse_loss(self.model(batch[1]), batch[2])

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.steps.append(batch[0].tolist() if self.context._replica.has_rows else [])
        self.seen.update(int(batch[0].sum()))
        loss = self.loss(batch)
        loss.backward()
        self.context.step_optimizer(self.optimizer)
        return loss

    def evaluate_batch(self, batch):
        self.seen.update(int(batch[0].sum()))
        return {"mse": self.loss(batch), "accuracy": (batch[0] != 1).double().mean()}


@dataclass
class Result:
    weights: dict
    steps: list
    training: list
    validation: list
    checkpoints: dict = field(default_factory=dict)
    """Ids by step."""
    trial: object = None


def train(kind=Toy, *, batch=5, window=1, seed=3, fit=None, signal_at=None, keep=(), **options):
    """`signal_at` is a step during which the last rank sends itself SIGTERM."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    with pytorch.init(
        hparams={"global_batch_size": batch},
        aggregation_frequency=window,
        enable_tensorboard_logging=False,
    ) as context:
        trial = kind(context, **options)
        if signal_at is not None and context.distributed.rank == context.distributed.size - 1:
            _signal_during(trial, signal_at)
        try:
            pytorch.Trainer(trial, context).fit(**{"max_length": Batch(12), **(fit or {})})
        except SystemExit as exit_request:
            assert (exit_request.code, signal_at is None) == (143, False)
    return Result(
        weights_of(trial.model),
        list(trial.steps),
        list(trial.record.training),
        list(trial.record.validation),
        {manifest.step: manifest.id for manifest in Store().loose_checkpoints.published()},
        {name: getattr(trial, name) for name in keep},
    )


def weights_of(model):
    state = getattr(model, "module", model).state_dict()
    whole = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}
    return {name: value.cpu().numpy().copy() for name, value in whole.items()}


def _signal_during(trial, step):
    original = trial.train_batch

    def train_batch(batch, epoch_idx, batch_idx):
        if batch_idx == step:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(batch, epoch_idx, batch_idx)

    trial.train_batch = train_batch


def rows_per_step(results):
    return [sum(shares, []) for shares in zip(*(r.steps for r in results), strict=True)]  # noqa: RUF017


def hand_written(steps, window=1, loss=None):
    """One process, no paceline: the model after training on `steps`, and each step's loss."""
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    losses = []
    for number, rows in enumerate(steps, start=1):
        ids, x, y = collate(rows)
        value = loss(model, ids, x, y) if loss else nn.functional.mse_loss(model(x), y)
        (value / window).backward()
        losses.append(value.item())
        if number % window == 0:
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return model, losses


def collate(rows):
    return torch.utils.data.default_collate([Points(0)[row] for row in rows])


def assert_close(weights, model):
    for name, value in model.state_dict().items():
        np.testing.assert_allclose(weights[name], value.numpy(), rtol=0, atol=1e-9)


def bits(weights):
    return {name: value.tobytes() for name, value in weights.items()}


def fill_memory(victim="self"):
    """Take twice the limit of `small_cgroup` and no more, so that the machine is never at risk."""
    Path(f"/proc/{victim}/oom_score_adj").write_text("1000")
    return [bytearray(b"x") * 2**24 for _ in range(128)]
