"""A trial with every default left on: metrics, TensorBoard and the hang watch."""

import os

import workloads

from paceline import pytorch
from paceline.training import session
from paceline.training.cpu_pipes import Pipes
from paceline.training.data import workers

# To show what each fast path is worth.
match os.environ.get("BENCH_WITHOUT"):
    case "shared memory":
        Pipes.connect = lambda *_: None
    case "whole batches":
        workers.whole_batch_options = lambda _: {}
    case "kept memory":
        session.keep_freed_memory = lambda: None


class Trial(pytorch.PyTorchTrial):
    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        self.context = context
        self.model = context.wrap_model(workloads.build_model())
        self.optimizer = context.wrap_optimizer(workloads.build_optimizer(self.model))
        self.dataset, self.stopwatch = workloads.build_dataset(), workloads.Stopwatch()

    def build_training_data_loader(self) -> pytorch.DataLoader:
        return pytorch.DataLoader(self.dataset, workloads.ROWS_PER_RANK, shuffle=True)

    def build_validation_data_loader(self) -> pytorch.DataLoader:
        return pytorch.DataLoader(self.dataset, workloads.ROWS_PER_RANK)

    def train_batch(self, batch: list, epoch_idx: int, batch_idx: int) -> dict:
        self.stopwatch.begin()
        loss = workloads.loss_of(self.model, batch)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        self.stopwatch.end(batch_idx + 1)
        return {"loss": loss}

    def evaluate_batch(self, batch: list) -> dict:
        return {"loss": workloads.loss_of(self.model, batch)}


period: pytorch.TrainUnit = pytorch.Minutes(min(workloads.SECONDS_BETWEEN_SAVES / 60, 5))
if steps := workloads.STEPS_BETWEEN_SAVES or workloads.STEPS_TO_SAVE_AT:
    period = pytorch.Batch(steps)
with pytorch.init() as context:
    pytorch.Trainer(Trial(context), context).fit(
        max_length=pytorch.Epoch(workloads.FOREVER),
        checkpoint_period=period,
    )
