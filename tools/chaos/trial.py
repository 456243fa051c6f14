"""A trial with every kind of state that a resume must restore."""

import hashlib
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from paceline import pytorch


class NoisyPoints(torch.utils.data.Dataset):
    """The noise draws on all three global generators, inside the loader's workers."""

    def __init__(self, rows: int, seed: int) -> None:
        self.points = torch.randn(rows, 16, generator=torch.Generator().manual_seed(seed))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        point = self.points[index]
        noise = torch.randn(16) * random.random() + np.random.normal()
        return point + 0.1 * noise, point[:4].argmax()


def build_network() -> nn.Module:
    block = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.3))
    return nn.Sequential(block, nn.Linear(64, 4))


def write_bits(rank: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Of a sharded tensor, this rank's part."""
    moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
    tensors = [*model.state_dict().values(), *moments, torch.rand(4)]
    parts = (tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors)
    digest = hashlib.sha256(b"".join(part.cpu().numpy().tobytes() for part in parts))
    Path(os.environ["PACELINE_OUTPUT"], f"rank-{rank}.txt").write_text(digest.hexdigest())


class Ballast(pytorch.PyTorchCallback):
    """Makes a save last long enough to be hit, and counts validations across resumes."""

    def __init__(self) -> None:
        self.validations = 0

    def on_validation_end(self, metrics: dict) -> None:
        self.validations += 1
        metrics["validations"] = self.validations

    def state_dict(self) -> dict:
        return {"validations": self.validations, "ballast": torch.zeros(2**20)}

    def load_state_dict(self, state_dict: dict) -> None:
        self.validations = state_dict["validations"]


class ChaosTrial(pytorch.PyTorchTrial):
    def __init__(self, context: pytorch.PyTorchTrialContext, is_sharded: bool) -> None:
        self.context = context
        self.model = context.wrap_model(build_network(), shard=is_sharded)
        self.optimizer = context.wrap_optimizer(torch.optim.AdamW(self.model.parameters(), 0.01))
        context.wrap_lr_scheduler(
            torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999),
            pytorch.LRScheduler.StepMode.STEP_EVERY_BATCH,
        )
        self.median = context.wrap_reducer(np.median, "median_loss", for_validation=False)

    def build_callbacks(self) -> dict:
        return {"ballast": Ballast()}

    def build_training_data_loader(self) -> pytorch.DataLoader:
        size = self.context.get_per_slot_batch_size()
        return pytorch.DataLoader(NoisyPoints(2003, 0), size, shuffle=True, num_workers=2)

    def build_validation_data_loader(self) -> pytorch.DataLoader:
        size = self.context.get_per_slot_batch_size()
        return pytorch.DataLoader(NoisyPoints(301, 1), size, num_workers=1)

    def train_batch(self, batch: list[torch.Tensor], epoch_idx: int, batch_idx: int) -> dict:
        loss = nn.functional.cross_entropy(self.model(batch[0]), batch[1])
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        self.median.update(loss.item())
        return {"loss": loss}

    def evaluate_batch(self, batch: list[torch.Tensor]) -> dict:
        return {"accuracy": (self.model(batch[0]).argmax(1) == batch[1]).double().mean()}


def main(steps: int, is_sharded: bool) -> None:
    with pytorch.init(hparams={"global_batch_size": 20}, aggregation_frequency=3) as context:
        trial = ChaosTrial(context, is_sharded)
        pytorch.Trainer(trial, context).fit(
            max_length=pytorch.Batch(steps),
            checkpoint_period=pytorch.Batch(40),
            validation_period=pytorch.Epoch(1),
            reporting_period=pytorch.Batch(25),
        )
        write_bits(context.distributed.rank, trial.model, trial.optimizer)


if __name__ == "__main__":
    main(int(sys.argv[1]), "--shard" in sys.argv)
