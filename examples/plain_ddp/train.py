"""Plain DDP on Fashion-MNIST. It knows nothing of paceline, and runs under either launcher:

torchrun --nproc-per-node 2 examples/plain_ddp/train.py
paceline run examples/plain_ddp/train.py --nproc 2
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset
from torch.utils.tensorboard import SummaryWriter

sys.path.append(str(Path(__file__).resolve().parents[1] / "fashion_mnist"))
from data import fashion_mnist
from network import build_network


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--tensorboard", type=Path, help="a folder for its events")
    parser.add_argument("--save", type=Path, help="a file for the trained weights")
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", init_method="env://")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(1)
    model = DistributedDataParallel(build_network().to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    training, test = fashion_mnist("train"), fashion_mnist("t10k")
    sampler = DistributedSampler(training)
    own_test_rows = Subset(test, range(rank, len(test), ranks))  # no padding, so each counts once
    writer = SummaryWriter(options.tensorboard) if options.tensorboard and rank == 0 else None

    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        for images, labels in DataLoader(training, batch_size=64, sampler=sampler):
            optimizer.zero_grad()
            loss = nn.functional.nll_loss(model(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
        correct = torch.zeros((), dtype=torch.int64, device=device)
        with torch.no_grad():
            for images, labels in DataLoader(own_test_rows, batch_size=500):
                correct += (model.module(images.to(device)).argmax(1) == labels.to(device)).sum()
        dist.all_reduce(correct)
        accuracy = correct.item() / len(test)
        if rank == 0:
            print(f"epoch {epoch + 1}: accuracy {accuracy:.4f}")
        if writer:
            writer.add_scalar("loss", loss.item(), epoch + 1)
            writer.add_scalar("accuracy", accuracy, epoch + 1)
            writer.flush()
    if options.save and rank == 0:
        options.save.parent.mkdir(parents=True, exist_ok=True)
        torch.save(model.module.state_dict(), options.save)
    dist.barrier()  # a PyTorchJob may count as done once one pod has exited
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
