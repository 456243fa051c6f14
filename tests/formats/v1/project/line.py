import sys

import torch

from paceline import pytorch


class Line(pytorch.PyTorchTrial):
    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(torch.nn.Linear(1, 1, bias=False).double())
        torch.nn.init.zeros_(self.model.weight)
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.1, 0.5))

    def build_training_data_loader(self):
        return pytorch.DataLoader(torch.linspace(-1, 1, 10).double()[:, None], 2, shuffle=True)

    build_validation_data_loader = build_training_data_loader

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = (self.model(batch) - 3 * batch).square().mean()
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return loss

    def evaluate_batch(self, batch):
        return {"weight": self.model.weight.item()}


if __name__ == "__main__":
    with pytorch.init(aggregation_frequency=2) as context:
        pytorch.Trainer(Line(context), context).fit(max_length=pytorch.Batch(int(sys.argv[1])))
