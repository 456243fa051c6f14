"""Lightning's Trainer, without its progress bar, logger and checkpoints."""

import os

import lightning
import torch
import workloads


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model, self.stopwatch = workloads.build_model(), workloads.Stopwatch()

    def training_step(self, batch: list) -> torch.Tensor:
        self.stopwatch.begin()
        return workloads.loss_of(self.model, batch)

    def on_train_batch_end(self, *_: object) -> None:
        self.stopwatch.end(self.global_step)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return workloads.build_optimizer(self.model)


loader = torch.utils.data.DataLoader(workloads.build_dataset(), workloads.ROWS_PER_RANK, True)
lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=int(os.environ["WORLD_SIZE"]),
    max_epochs=workloads.FOREVER,
    logger=False,
    enable_progress_bar=False,
    enable_checkpointing=False,
).fit(Module(), loader)
