"""A hand-written DDP loop, which saves and restores the usual way."""

import time

import torch
import torch.distributed as dist
import workloads
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(workloads.build_model())
optimizer, dataset = workloads.build_optimizer(model), workloads.build_dataset()
loader = DataLoader(dataset, workloads.ROWS_PER_RANK, sampler=DistributedSampler(dataset))
path, step = workloads.FOLDER / "checkpoint.pt", 0
if path.exists():
    weights, moments, step = torch.load(path)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)

stopwatch, saved_at = workloads.Stopwatch(), time.monotonic()
for epoch in range(step // len(loader), workloads.FOREVER):
    loader.sampler.set_epoch(epoch)
    for batch in loader:
        stopwatch.begin()
        workloads.loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        stopwatch.end(step := step + 1)
        is_due = workloads.STEPS_BETWEEN_SAVES and step % workloads.STEPS_BETWEEN_SAVES == 0
        is_late = time.monotonic() - saved_at > workloads.SECONDS_BETWEEN_SAVES
        if (is_due or is_late) and dist.get_rank() == 0:
            torch.save((model.state_dict(), optimizer.state_dict(), step), f"{path}.new")
            path.with_suffix(".pt.new").replace(path)
            saved_at = time.monotonic()
