"""A loop under Accelerate."""

import itertools

import torch
import workloads
from accelerate import Accelerator

accelerator, model = Accelerator(cpu=True), workloads.build_model()
loader = torch.utils.data.DataLoader(workloads.build_dataset(), workloads.ROWS_PER_RANK, True)
model, optimizer, loader = accelerator.prepare(model, workloads.build_optimizer(model), loader)
assert isinstance(model, torch.nn.parallel.DistributedDataParallel)

stopwatch = workloads.Stopwatch()
for step, batch in enumerate(itertools.chain.from_iterable(itertools.repeat(loader)), start=1):
    stopwatch.begin()
    accelerator.backward(workloads.loss_of(model, batch))
    optimizer.step()
    optimizer.zero_grad()
    stopwatch.end(step)
