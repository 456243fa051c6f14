"""A Lightning script that imports nothing of ours: `paceline run with_lightning.py --nproc 2`."""

import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Line(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


folder = f"{os.environ.get('PACELINE_OUTPUT', '.')}/checkpoints"
x = torch.linspace(-1, 1, 640)[:, None]
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, 3 * x + 1), 16, shuffle=True)
trainer = lightning.Trainer(
    max_epochs=30,
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    callbacks=[ModelCheckpoint(folder, save_last=True)],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(line := Line(), loader, ckpt_path="last")
print(f"slope {line.layer.weight.item():.2f} on {trainer.world_size} ranks")
