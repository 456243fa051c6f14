"""Measure what it costs a Loop to look for changes in the script's variables."""

import contextlib
import io
import os
import statistics
import tempfile
import time

import numpy as np
import torch
from torch import nn

from paceline.pytorch import Loop
from paceline.training.checkpoint.tracking.tracker import Tracker

EPOCHS = 20
CASES = {
    "3 modules": (1, list),
    "300 modules": (100, list),
    "3 modules, and 40 arrays of 16 MB": (1, lambda: [np.ones((2**11, 2**10)) for _ in range(40)]),
    "3 modules, and a list of a million rows": (1, lambda: [(i, i) for i in range(10**6)]),
}
seconds: list[float] = []


def timed(method):
    def call(*args):
        began = time.perf_counter()
        method(*args)
        seconds.append(time.perf_counter() - began)

    return call


def train(blocks, data):
    loop = Loop()
    layers = [each for _ in range(blocks) for each in (nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU())]
    model, sizes = loop.wrap_model(nn.Sequential(*layers)), []
    for _ in loop.epochs(EPOCHS):
        for batch in loop.batches([torch.ones(1, 4)] * 2):
            model(batch).sum().backward()
        sizes.append(len(data))


if __name__ == "__main__":
    Tracker.note_top_of_epoch = timed(Tracker.note_top_of_epoch)
    Tracker.note_batches = timed(Tracker.note_batches)
    with tempfile.TemporaryDirectory() as os.environ["PACELINE_HOME"]:
        for name, (blocks, make_data) in CASES.items():
            seconds.clear()
            with contextlib.redirect_stdout(io.StringIO()):
                train(blocks, make_data())
            epochs = map(sum, zip(seconds[::2], seconds[1::2], strict=True))
            print(f"{name}: {statistics.median(epochs) * 1000:.1f} ms an epoch")
