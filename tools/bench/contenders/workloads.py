"""The models, data and stopwatch that every contender shares. Each trains until it is killed."""

import os
import queue
import sys
import threading
import time
from pathlib import Path

import gpt
import torch
from torch import nn
from torch.utils.data import TensorDataset

sys.path.append(str(Path(__file__).parents[3] / "examples/fashion_mnist"))
from network import build_network

NAME = os.environ["BENCH_WORKLOAD"]
FOLDER = Path(os.environ["BENCH_FOLDER"])
SECONDS_BETWEEN_SAVES = float(os.environ.get("BENCH_SAVE_EVERY", "inf"))
STEPS_BETWEEN_SAVES = 100 if NAME == "heavy" else None
STEPS_TO_SAVE_AT = [int(n) for n in os.environ.get("BENCH_SAVE_AT", "").split(",") if n]
GPT_SIZE = {"gpt": (12, 768), "gpt-1b": (20, 2048)}.get(NAME)
ROWS_PER_RANK = 16 if GPT_SIZE else {"wide": 8, "long": 10_000}.get(NAME, 64)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FOREVER = 10**6


def perceptron(*widths: int) -> nn.Sequential:
    layers = [nn.Flatten()]
    for inputs, outputs in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def build_model() -> nn.Module:
    torch.manual_seed(0)
    if GPT_SIZE:
        with DEVICE:
            return gpt.GPT(*GPT_SIZE)
    if NAME == "tiny":
        return perceptron(784, 32, 10)
    if NAME == "wide":
        return perceptron(784, 2048, 2048, 2048, 10)
    if NAME == "long":
        return perceptron(1, 100, 10)
    model = build_network()
    if NAME == "heavy":  # 400 MB to save, and nothing more to train
        blocks = [nn.Parameter(torch.ones(10**6), requires_grad=False) for _ in range(100)]
        model[0].ballast = nn.ParameterList(blocks)
    return model


def build_dataset() -> TensorDataset:
    if GPT_SIZE:
        tokens = torch.randint(gpt.VOCABULARY, (8000 + gpt.CONTEXT,))
        windows = tokens.unfold(0, gpt.CONTEXT + 1, 1)
        return TensorDataset(windows[:, :-1], windows[:, 1:])
    shape = (10**7, 1) if NAME == "long" else (12_800, 1, 28, 28)
    dice = torch.Generator().manual_seed(0)
    labels = torch.randint(10, shape[:1], generator=dice)
    return TensorDataset(torch.rand(shape, generator=dice), labels)


def build_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if GPT_SIZE:
        return torch.optim.AdamW(trained, lr=1e-4, fused=True)
    return torch.optim.SGD(trained, lr=0.01, momentum=0.5)


def loss_of(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    return model(*batch) if GPT_SIZE else nn.functional.cross_entropy(model(batch[0]), batch[1])


class Stopwatch:
    """Rank 0 writes a line for each step: its process, the step, and when it began and ended."""

    def __init__(self) -> None:
        path = FOLDER / "steps" if os.environ["RANK"] == "0" else os.devnull
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        (FOLDER / f"rank-{os.environ['RANK']}").write_text(str(os.getpid()))

        self._queued: queue.SimpleQueue = queue.SimpleQueue()
        self._follows_gpu = bool(GPT_SIZE) and DEVICE.type == "cuda"
        if self._follows_gpu:
            threading.Thread(target=self._follow_gpu, daemon=True).start()

    def begin(self) -> None:
        self._began = time.monotonic()

    def end(self, step: int) -> None:
        if self._follows_gpu:
            (finished := torch.cuda.Event(blocking=True)).record()
            self._queued.put((step, finished))
        else:
            self._write(step, self._began, time.monotonic())

    def _follow_gpu(self) -> None:
        """The host runs ahead of a large model, so a step ends when the GPU says so."""
        ended = time.monotonic()
        while True:
            step, finished = self._queued.get()
            finished.synchronize()
            began, ended = ended, time.monotonic()
            self._write(step, began, ended)

    def _write(self, step: int, began: float, ended: float) -> None:
        os.write(self._file, f"{os.getpid()} {step} {began} {ended}\n".encode())
