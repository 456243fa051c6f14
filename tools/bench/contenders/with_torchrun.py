"""A bare loop on one GPU. It saves nothing, or on a timer, or with `dcp.async_save`."""

import shutil
import time

import torch
import workloads
from torch.utils.data import DataLoader

model = workloads.build_model().to(workloads.DEVICE)
optimizer = workloads.build_optimizer(model)
loader = DataLoader(workloads.build_dataset(), workloads.ROWS_PER_RANK, shuffle=True)
path, step = workloads.FOLDER / "checkpoint.pt", 0
if path.exists():
    weights, moments, step = torch.load(path, mmap=True, map_location="cpu")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
if workloads.STEPS_TO_SAVE_AT:
    import torch.distributed.checkpoint as dcp

    # Its quickest setting: the pinned memory of one save is used again for the next.
    writer, saving = dcp.FileSystemWriter(path, cache_staged_state_dict=True), None

stopwatch, saved_at = workloads.Stopwatch(), time.monotonic()
for _ in range(workloads.FOREVER):
    for batch in loader:
        batch = [each.to(workloads.DEVICE, non_blocking=True) for each in batch]
        stopwatch.begin()
        workloads.loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        stopwatch.end(step := step + 1)
        if step in workloads.STEPS_TO_SAVE_AT:
            if saving:
                saving.result()
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            saving = dcp.async_save(state, checkpoint_id=f"{path}.{step}", storage_writer=writer)
        elif time.monotonic() - saved_at > workloads.SECONDS_BETWEEN_SAVES:
            torch.save((model.state_dict(), optimizer.state_dict(), step), f"{path}.new")
            shutil.move(f"{path}.new", path)
            saved_at = time.monotonic()
