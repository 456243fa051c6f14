"""Variants of the toy trial. They live here so that other processes can import them."""

import resource
import signal

import numpy as np
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from paceline import core, pytorch
from paceline.common.heartbeat import own_heartbeat
from support.cli import wait_for
from support.toy import Points, Toy, train


def token_loss(model, ids, x, y):
    """Row i has (i + 1)**2 % 10 tokens."""
    tokens = ((ids + 1) ** 2 % 10).double()
    return (tokens * (model(x) - y).square().squeeze(1)).sum() / tokens.sum().clamp(min=1)


class Tokens(Toy):
    def loss(self, batch):
        self.context.set_batch_weight(((batch[0] + 1) ** 2 % 10).sum())
        return token_loss(self.model, *batch)


def penalised_loss(model, ids, x, y):
    x = x.clone().requires_grad_()
    output = model(x)
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return nn.functional.mse_loss(output, y) + slope.square().sum(1).mean()


class GradientPenalty(Toy):
    def loss(self, batch):
        return penalised_loss(self.model, *batch) if self.model.training else super().loss(batch)


class BypassesDdp(Toy):
    def loss(self, batch):
        inner = getattr(self.model, "module", self.model)
        return nn.functional.mse_loss(inner(batch[1]), batch[2])


class ClipsAndStepsByHand(BypassesDdp):
    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = self.loss(batch)
        self.context.backward(loss)
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss


class StepsByHand(BypassesDdp):
    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = self.loss(batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss


class Unfreezes(Toy):
    def build_network(self):
        model = super().build_network()
        model[0].requires_grad_(False)
        return model

    def loss(self, batch):
        if self.context.current_train_batch() >= 2:
            self.model.requires_grad_(True)
        return super().loss(batch)


class LearnsATemperature(Toy):
    def __init__(self, context, **options):
        super().__init__(context, **options)
        self.temperature = nn.Parameter(torch.tensor(1.0 + context.distributed.rank).double())
        context.wrap_optimizer(torch.optim.SGD([self.temperature], lr=0.1))

    def loss(self, batch):
        return nn.functional.mse_loss(self.model(batch[1]) * self.temperature, batch[2])

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = super().train_batch(batch, epoch_idx, batch_idx)
        self.context.step_optimizer(self.context.optimizers[1])
        return loss


class CountsAllReduces(Toy):
    def __init__(self, context):
        super().__init__(context)
        self.all_reduces = []
        self.model.register_comm_hook(None, self.count)

    def count(self, state, bucket):
        self.all_reduces.append(self.context.current_train_batch())
        return allreduce_hook(None, bucket)


class Scaled(Toy):
    def __init__(self, context, **options):
        self.scaler = context.wrap_scaler(torch.amp.GradScaler("cpu", 4.0, growth_interval=3))
        super().__init__(context, **options)

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.steps.append(batch[0].tolist())
        loss = self.loss(batch)
        self.context.backward(self.scaler.scale(loss))
        self.context.step_optimizer(self.optimizer, scaler=self.scaler)
        self.scaler.update()
        return {"loss": loss, "scale": self.scaler.get_scale()}


class RecordsDraws(Toy):
    def __init__(self, context):
        self.draws = [torch.rand(1).item()]
        super().__init__(context)

    def loss(self, batch):
        self.draws.append(torch.rand(1).item())
        return super().loss(batch)


class LastRankStops(Toy):
    def loss(self, batch):
        is_last = self.context.distributed.rank == self.context.distributed.size - 1
        if is_last and self.context.current_train_batch() == 2:
            self.context.set_stop_requested(True)
        return super().loss(batch)


class FullDataset(Toy):
    evaluate_batch = pytorch.PyTorchTrial.evaluate_batch

    def evaluate_full_dataset(self, data_loader):
        rows = [int(row) for ids, _, _ in data_loader for row in ids]
        self.seen.update(sum(rows))
        self.model(Points(1)[0][1][None])
        return {"rows": len(rows)}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (Points(0, noisy=True)[row] for row in self.rows)


class StatefulStream(Stream):
    position = 0

    def __iter__(self):
        while self.position < len(self.rows):
            self.position += 1
            self.read.append(self.rows[self.position - 1])
            yield Points(0, noisy=True)[self.read[-1]]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Streamed(Toy):
    """Rank r streams `batches[r]` batches of two rows."""

    def __init__(self, context, batches, stream=Stream, **loader):
        super().__init__(context)
        first = 2 * sum(batches[: context.distributed.rank])
        self.stream = stream(range(first, first + 2 * batches[context.distributed.rank]))
        self.read = self.stream.read = []
        self.loader_options = loader

    def build_training_data_loader(self):
        return pytorch.DataLoader(self.stream, batch_size=2, **self.loader_options)


class UnseededSampler:
    def __len__(self):
        return 23

    def __iter__(self):
        return iter(np.random.default_rng().permutation(23).tolist())


class SignalInValidation(Toy):
    def evaluate_batch(self, batch):
        if not self.record.validation and self.steps and self.context.distributed.rank == 0:
            signal.raise_signal(signal.SIGTERM)
        return super().evaluate_batch(batch)


class FillsTheDisk(Toy):
    """From step 7, the chief cannot write more than 2,000 bytes to a file."""

    def loss(self, batch):
        if self.context.current_train_batch() == 7 and self.context.distributed.rank == 0:
            wait_for(lambda: not own_heartbeat().writing)  # the save of step 4
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, resource.RLIM_INFINITY))
        return super().loss(batch)


def train_until_the_disk_is_full():
    try:
        return train(FillsTheDisk, fit={"checkpoint_period": pytorch.Batch(4)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


def collectives():
    ranks = core.DistributedContext.from_torch_distributed()
    methods = ("gather", "allgather", "broadcast")
    names = (*methods, *(f"{name}_local" for name in methods))
    return {name: getattr(ranks, name)(ranks.get_rank()) for name in names}


def draws_without_a_seed():
    torch.seed()
    with pytorch.init(
        hparams={"global_batch_size": 4}, enable_tensorboard_logging=False
    ) as context:
        trial = RecordsDraws(context)
        pytorch.Trainer(trial, context).fit(max_length=pytorch.Batch(1))
    return trial.draws


def store_in_parts(name):
    with core.init() as context:
        rank = context.distributed.rank
        with context.checkpoint.store_path({f"rank {rank}": 1}, shard=True) as (folder, stored):
            (folder / name.format(rank)).write_text(str(rank))
        return stored, context.checkpoint.get_metadata(stored)
