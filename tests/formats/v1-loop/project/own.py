"""A Loop on rows, a stream or shards. With `stop`, it asks for a save inside its second epoch."""

import signal
import sys
import time

import torch
from torch.utils.data import DataLoader, IterableDataset

from paceline.pytorch import Loop

ROWS = torch.arange(24.0, dtype=torch.float64).view(12, 2).sin()


class Stream(IterableDataset):
    def __iter__(self):
        own = ROWS[loop.distributed.rank :: loop.distributed.size]
        return iter(own[torch.randperm(len(own))])


loop = Loop()
model = loop.wrap_model(torch.nn.Linear(2, 2).double(), shard="shards" in sys.argv)
optimizer = torch.optim.Adam(model.parameters(), 0.1)
scheduler, notes = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), {"steps": 0}
loader = DataLoader(Stream(), 2) if "stream" in sys.argv else DataLoader(ROWS, 4, shuffle=True)
for _ in loop.epochs(2, keep=[optimizer, scheduler, notes]):
    for rows in loop.batches(loader):
        optimizer.zero_grad()
        (loss := (model(rows) - rows).square().mean()).backward()
        optimizer.step()
        loop.log(loss=loss, odd=float("nan"))
        notes["steps"] += 1
        if "stop" in sys.argv and loop.step == 4:
            signal.raise_signal(signal.SIGINT)
        time.sleep(0.06)  # ranks vote after each step that is this slow
    scheduler.step()
print(f"steps {notes['steps']}, last loss {loss.item():.12f}")
