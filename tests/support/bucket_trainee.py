"""A loop for `on_ranks`, each of which is a node with a spool of its own."""

import os
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

from paceline.common.heartbeat import HEARTBEAT_VARIABLE
from paceline.pytorch import Batch, Loop
from paceline.training.current_run import current_run
from support.bucket import DOWN, run_in_bucket
from support.toy import Witness


def train(folder, steps, shard, outage=(None, None)):
    os.chdir(folder)
    node = Path(f"node-{os.environ['RANK']}").absolute()
    (heartbeat := node / "attempt/rank/heartbeat").parent.mkdir(parents=True, exist_ok=True)
    heartbeat.write_bytes(b"")
    os.environ[HEARTBEAT_VARIABLE] = str(heartbeat)
    run_in_bucket(spool=node / "spool")
    torch.manual_seed(0)
    loop = Loop(checkpoint_period=Batch(2), metric="distance")
    model = loop.wrap_model(torch.nn.Linear(4, 4), shard=shard)
    optimizer = torch.optim.Adam(model.parameters())
    rows, taken = DataLoader(TensorDataset(torch.randn(8, 4)), 4), Witness()
    for _ in loop.epochs(steps=steps):
        for (x,) in loop.batches(rows):
            taken.append(loop.step)
            if loop.step in outage and loop.distributed.rank == 0:
                DOWN.unlink() if DOWN.exists() else DOWN.touch()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
        loop.validate(rows, lambda _: {"distance": abs(loop.step - 20)})
    calls = current_run().files.folder.fs.impatient.calls
    read = {Path(call[1]).name for call in calls if call[0] in ("get_file", "open", "cat_file")}
    shards = {name for name in read if name.endswith(".distcp")}
    return {"first step": taken[0], "loss": loss.item(), "shards read": shards}
