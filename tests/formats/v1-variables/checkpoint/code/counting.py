"""Keeps its state in variables, and lists none."""

import sys

import numpy as np
import torch

from paceline.pytorch import Loop


class Best:
    def __init__(self, weights):
        self.weights = {name: weight.clone() for name, weight in weights.items()}


torch.manual_seed(0)
loop = Loop(latest_checkpoint=sys.argv[2] if sys.argv[2:] else None)
model = loop.wrap_model(torch.nn.Linear(1, 1).double())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
rows, rng = torch.arange(4.0).double()[:, None], np.random.default_rng(0)
step, losses, best, average = 0, [], None, torch.zeros(1, 1).double()
for epoch in loop.epochs(steps=int(sys.argv[1])):
    order, target = rng.permutation(4), epoch / 10
    if epoch == 1:
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for index in loop.batches(range(4)):
        step += 1
        optimizer.zero_grad()
        (loss := (model(rows[order[index]]) - target).square().sum() / step).backward()
        optimizer.step()
        losses.append(loss.item())
        average.lerp_(model.weight.detach(), 0.5)
    best = best or Best(model.state_dict())
print([step, average.item(), best.weights["bias"].item(), *losses])
