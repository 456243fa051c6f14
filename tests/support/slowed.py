"""A script for `paceline run`: API STEPS [rank] [loader]. Its steps take 0.1 s, mostly asleep.

`rank` makes rank 1 take twice as long, and `loader` makes each batch take as long as a step.
"""

import os
import sys
import time

import torch
from torch.utils.data import DataLoader

API, STEPS, FAULTS = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
STEP_SECONDS, ROWS = 0.1, 4


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4096

    def __getitem__(self, index):
        if "loader" in FAULTS:
            time.sleep(STEP_SECONDS / ROWS)
        return {"x": torch.full((2,), index / 4096)}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(2, 1)

    def forward(self, x):
        is_slow = "rank" in FAULTS and torch.distributed.get_rank() == 1
        time.sleep(STEP_SECONDS * (1 + is_slow))
        return {"loss": self.line(x).square().mean()}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def with_loop():
    from paceline.pytorch import Loop

    loop = Loop()
    optimizer = sgd(model := loop.wrap_model(Net()))
    for _ in loop.epochs(steps=STEPS):
        for batch in loop.batches(DataLoader(Rows(), ROWS)):
            optimizer.zero_grad()
            (loss := model(**batch)["loss"]).backward()
            optimizer.step()
            loop.log(loss=loss)


def with_trial():
    from paceline import pytorch

    class Trial(pytorch.PyTorchTrial):
        def __init__(self, context):
            self.context, self.model = context, context.wrap_model(Net())
            self.optimizer = context.wrap_optimizer(sgd(self.model))

        def build_training_data_loader(self):
            return pytorch.DataLoader(Rows(), ROWS)

        def build_validation_data_loader(self):
            return pytorch.DataLoader(torch.utils.data.Subset(Rows(), range(ROWS)), ROWS)

        def train_batch(self, batch, epoch_idx, batch_idx):
            self.context.backward((result := self.model(**batch))["loss"])
            self.context.step_optimizer(self.optimizer)
            return result

        def evaluate_batch(self, batch):
            return self.model(**batch)

    with pytorch.init() as context:
        pytorch.Trainer(Trial(context), context).fit(max_length=pytorch.Batch(STEPS))


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(**batch)

        def configure_optimizers(self):
            return sgd(self)

    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(max_steps=STEPS, accelerator="cpu", devices=2, **off)
    trainer.fit(Module(), DataLoader(Rows(), ROWS))


def with_transformers():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        os.environ["PACELINE_OUTPUT"],
        max_steps=STEPS,
        per_device_train_batch_size=ROWS,
        use_cpu=True,
        disable_tqdm=True,
    )
    Trainer(Net(), arguments, train_dataset=Rows()).train()


def with_plain():
    optimizer = sgd(model := Net())
    ballast = torch.ones(2**26)  # 256 MiB
    for _ in range(STEPS):
        model(ballast[:2])["loss"].backward()
        optimizer.step()


globals()[f"with_{API}"]()
