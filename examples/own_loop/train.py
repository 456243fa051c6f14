"""The plain DDP example, made to resume exactly and at any size.

paceline run examples/own_loop/train.py --nproc 2
"""

import argparse
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

from paceline.pytorch import Loop

sys.path.append(str(Path(__file__).resolve().parents[1] / "fashion_mnist"))
from data import fashion_mnist
from network import build_network


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()

    torch.manual_seed(1)
    loop = Loop()
    model = loop.wrap_model(build_network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    training = DataLoader(fashion_mnist("train"), batch_size=128, shuffle=True)
    test = DataLoader(fashion_mnist("t10k"), batch_size=1000)

    def evaluate(batch: list[torch.Tensor]) -> dict:
        return {"accuracy": (model(batch[0]).argmax(1) == batch[1]).double().mean()}

    for _ in loop.epochs(options.epochs):
        for images, labels in loop.batches(training):
            optimizer.zero_grad()
            loss = nn.functional.nll_loss(model(images), labels)
            loss.backward()
            optimizer.step()
            loop.log(loss=loss)
        loop.validate(test, evaluate)


if __name__ == "__main__":
    main()
