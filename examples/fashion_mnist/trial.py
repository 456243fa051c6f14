"""How the network is trained and validated."""

import torch
from data import fashion_mnist
from network import build_network
from torch import nn

from paceline import pytorch


class FashionTrial(pytorch.PyTorchTrial):
    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        self.context = context
        self.model = context.wrap_model(build_network())
        self.optimizer = context.wrap_optimizer(
            torch.optim.SGD(
                self.model.parameters(),
                lr=context.get_hparam("learning_rate"),
                momentum=context.get_hparam("momentum"),
            )
        )

    def build_training_data_loader(self) -> pytorch.DataLoader:
        batch_size = self.context.get_per_slot_batch_size()
        return pytorch.DataLoader(fashion_mnist("train"), batch_size=batch_size, shuffle=True)

    def build_validation_data_loader(self) -> pytorch.DataLoader:
        batch_size = self.context.get_per_slot_batch_size()
        return pytorch.DataLoader(fashion_mnist("t10k"), batch_size=batch_size)

    def train_batch(self, batch: list[torch.Tensor], epoch_idx: int, batch_idx: int) -> dict:
        images, labels = batch
        loss = nn.functional.nll_loss(self.model(images), labels)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch: list[torch.Tensor]) -> dict:
        images, labels = batch
        scores = self.model(images)
        return {
            "accuracy": (scores.argmax(dim=1) == labels).double().mean(),
            "validation_loss": nn.functional.nll_loss(scores, labels),
        }
