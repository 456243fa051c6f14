import torch

from paceline.pytorch import Loop

loop = Loop()
torch.manual_seed(0)
model = loop.wrap_model(torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh()))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in loop.epochs(1):
    for rows in loop.batches(torch.utils.data.DataLoader(torch.randn(8, 3), 4)):
        optimizer.zero_grad()
        model(rows).square().mean().backward()
        optimizer.step()
