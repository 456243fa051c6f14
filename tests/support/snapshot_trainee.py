"""One training, as plain PyTorch, a Loop or a trial, on a GPU if there is one.

It takes a snapshot after every step, so that a test knows which step a restart goes back to. Its
argument is JSON, with the fields of `Options`. A mishap is a list of what, rank and step, and
happens once.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from paceline import pytorch
from paceline.common.shared_files import borrow_snapshot_memory
from paceline.pytorch import Batch
from paceline.training import stateful, vote
from paceline.training.checkpoint import slots, snapshots
from support import fake_cuda
from support.toy import fill_memory

OUTPUT = Path(os.environ["PACELINE_OUTPUT"])
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


@dataclasses.dataclass
class Options:
    api: str = "trial"
    steps: int = 30
    save_every: int = 1000
    width: int = 16
    shard: bool = False
    precision: str | None = None
    binarizes: bool = False
    """Changes the weights through `.data` for each forward pass, and then changes them back."""
    forbids_sync: bool = False
    fakes_cuda: bool = False
    mishaps: tuple = ()


class Network(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten())
        sizes = [(4 * 30 * 30, width), (width, width)]
        blocks = (nn.Sequential(nn.Linear(*size), nn.ReLU(), nn.Dropout(0.2)) for size in sizes)
        self.blocks, self.head = nn.Sequential(*blocks), nn.Linear(width, 4)

    def forward(self, images):
        return self.head(self.blocks(self.stem(images)))


def dataset():
    images = torch.randn(24 * 12, 1, 32, 32, generator=torch.Generator().manual_seed(0))
    return TensorDataset(images, images.flatten(1)[:, :4].argmax(1))


def finish_snapshots():
    for thread in threading.enumerate():
        if thread.name in ("snapshot", "checkpoint-writer"):
            thread.join()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def newest_slot():
    files = borrow_snapshot_memory(RANK, SIZE).files
    return max(files, key=lambda file: slots.Slot(file).read_index().serial)


def suffer(what, model):
    if what == "kill":
        die()
    elif what == "kill_node":
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(3600)
    elif what == "kill_in_snapshot":  # the tensors are overwritten, and the header is not yet
        slots.Slot.seal = lambda *_: die()
    elif what == "scribble":
        os.pwrite(newest_slot(), os.urandom(64), 2 * os.sysconf("SC_PAGE_SIZE") + 65536)
        die()
    elif what == "fill_memory":
        fill_memory()
    elif what == "starve_launcher":
        fill_memory(victim=os.getppid())
    elif what == "nan":
        model.head.bias.data.fill_(math.nan)
    elif what == "poison":  # finite, so that it gets into the snapshots
        model.head.bias.data.fill_(1e6)


class Training:
    """What the three ways have in common."""

    def __init__(self, options, model):
        self.options, self.model = options, model
        self.device = next(model.parameters()).device
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        self.notes = {}
        self._steps_here = 0

    def loss(self, batch, step):
        self._steps_here += 1
        mishaps = [what for what, rank, at in self.options.mishaps if (rank, at) == (RANK, step)]
        if self._steps_here < 5 or any(
            step - 3 <= at <= step + 3 for *_, at in self.options.mishaps
        ):
            finish_snapshots()
        if self.options.forbids_sync and self.device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error" if 8 <= step < 22 else "default")
        for what in mishaps:
            if not (marker := OUTPUT / f"{what}-{step}").exists():
                marker.touch()
                suffer(what, self.model)
        if self.options.mishaps and not self.options.shard and self.model.head.bias[0] > 1e5:
            assert step < 20, "the poison has worked"
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    @contextlib.contextmanager
    def meddling(self):
        weights = [p for p in self.model.parameters() if self.options.binarizes and p.dim() > 1]
        before = [weight.data.clone() for weight in weights]
        for weight in weights:
            weight.data.sign_().mul_(0.01)
        yield
        for weight, value in zip(weights, before, strict=True):
            weight.data.copy_(value)

    def step(self, batch, step):
        with self.meddling():
            loss = self.loss(batch, step)
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        # Made on first use, so that a resume cannot learn its device from the live object.
        self.notes["sum"] = self.notes.get("sum", 0) + loss.detach().reshape(1)
        return loss

    def write_bits(self):
        moments = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        tensors = [*self.model.state_dict().values(), *moments, torch.rand(4, device=self.device)]
        tensors += self.notes.values() if RANK == 0 else ()
        parts = (tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors)
        digest = hashlib.sha256(b"".join(part.cpu().numpy().tobytes() for part in parts))
        (OUTPUT / f"bits-{RANK}").write_text(digest.hexdigest())


def plainly(options):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    training = Training(options, Network(options.width).to(device))
    batches = itertools.chain.from_iterable(itertools.repeat(DataLoader(dataset(), 24)))
    for step, batch in zip(range(options.steps), batches, strict=False):
        training.step([each.to(device) for each in batch], step)
    return training


def in_a_loop(options):
    loop = pytorch.Loop(checkpoint_period=Batch(options.save_every))
    training = Training(options, loop.wrap_model(Network(options.width)))
    loader = DataLoader(dataset(), 24)
    for _ in loop.epochs(steps=options.steps, keep=[training.optimizer, training.notes]):
        for batch in loop.batches(loader):
            loop.log(loss=training.step(batch, loop.step - 1))
    return training


class Trial(pytorch.PyTorchTrial):
    def __init__(self, context, options):
        self.context = context
        if options.precision == "float16":
            context.experimental.use_amp()
        precision = "bfloat16" if options.precision == "bfloat16" else None
        model = context.wrap_model(Network(options.width), shard=options.shard, precision=precision)
        self.training = Training(options, model)
        context.wrap_optimizer(self.training.optimizer)

    def build_training_data_loader(self):
        return pytorch.DataLoader(dataset(), 72 // SIZE, shuffle=True)

    def build_validation_data_loader(self):
        return pytorch.DataLoader(dataset(), 72 // SIZE)

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = self.training.loss(batch, batch_idx)
        self.context.backward(loss)
        self.context.step_optimizer(self.training.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch):
        return {"loss": nn.functional.cross_entropy(self.training.model(batch[0]), batch[1])}


def as_a_trial(options):
    with pytorch.init(hparams={"global_batch_size": 72}) as context:
        trial = Trial(context, options)
        pytorch.Trainer(trial, context).fit(
            max_length=Batch(options.steps),
            checkpoint_period=Batch(options.save_every),
            reporting_period=Batch(25 if options.forbids_sync else 7),
        )
    return trial.training


def main(options):
    snapshots._SHORTEST_INTERVAL, stateful.Adapter.snapshot_share = 0, math.inf
    vote._MOST_STEPS_BETWEEN_VOTES = 1
    if options.fakes_cuda:
        fake_cuda.install(setattr)
    if os.environ.get("ONE_NCCL_HOST_PER_RANK"):  # or NCCL would refuse ranks on one card
        os.environ.update(NCCL_HOSTID=f"host-{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    training = {"plain": plainly, "loop": in_a_loop, "trial": as_a_trial}[options.api](options)
    training.write_bits()
    backend = torch.distributed.get_backend() if torch.distributed.is_initialized() else None
    is_forked = "paceline.launch.launcher" in sys.modules
    print(f"trained on {training.device.type}, backend {backend}, forked {is_forked}")


if __name__ == "__main__":
    main(Options(**json.loads(sys.argv[1])))
