"""A job captures its model without disturbing training, and its run is served with no code."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.cli import write

import paceline
from paceline import models

pytestmark = pytest.mark.usefixtures("quick_check")

NETWORK = """
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
            self.head, self.temperature, self.calls = nn.Linear(8, 2), 1.0, 0

        def forward(self, features):
            self.calls += 1
            return self.head(self.body(features)) / self.temperature
"""
LOOP = """
    import json, os, sys, torch
    from network import Net
    from paceline import models
    from paceline.pytorch import Epoch, Loop

    options = json.loads(sys.argv[1])
    loop = Loop(checkpoint_period=Epoch(1))
    net = Net()
    model = loop.wrap_model(net, **options)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    rows = torch.full((32, 6), 0.123456) + torch.eye(32, 6)
    for epoch in loop.epochs(3):
        net.temperature = 1.0 + epoch
        for batch in loop.batches(torch.utils.data.DataLoader(rows, 8, shuffle=True)):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    print("calls", net.calls, "next", torch.rand(1).item())
    if os.environ.get("FROM_MEMORY"):
        models.register("memory", model)
"""
LIGHTNING = """
    import lightning as L, torch
    from network import Net

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch, index):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    average = L.pytorch.callbacks.WeightAveraging()
    trainer = L.Trainer(max_epochs=1, logger=False, devices=2, callbacks=average)
    trainer.fit(module := Module(), torch.utils.data.DataLoader(torch.randn(32, 6), 8))
    if trainer.is_global_zero:
        torch.save(module.net.state_dict(), "final.pt")
"""


def oracle(name, temperature, prefix=""):
    models.pull(name, name)
    net = runpy.run_path("network.py")["Net"]().eval()
    net.temperature = temperature
    weights = load_file(f"{name}/model.safetensors")
    net.load_state_dict({key.removeprefix(prefix): value for key, value in weights.items()})
    return net


def assert_serves(name, net):
    served, rows = models.load(name), torch.randn(5, 6)
    assert [str(spec) for spec in served.signature.inputs] == ["features FP32 [-1, 6]"]
    torch.testing.assert_close(served(rows), net(rows))


def train(cli, name, *flags, options="{}"):
    write("network.py", NETWORK)
    said = cli("run", write("t.py", LOOP), "--name", name, "--seed", 1, *flags, "--", options)
    return sorted(line for line in said.splitlines() if "calls" in line)


def test_capture_changes_nothing_and_follows_what_training_anneals(cli, capsys):
    with_capture = train(cli, "with", "--nproc", 2, "--env", "FROM_MEMORY=1")
    assert with_capture == train(cli, "without", "--nproc", 2, "--no-capture")
    for name in ("with", "without"):
        models.register(name, name)
    first, second = (oracle(name, 3.0) for name in ("with", "without"))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert_serves("with", first)
    assert_serves("memory", first)
    assert "signature" not in models.describe("without").about
    assert models.register("with", "with").number == 1

    row = torch.full((4,), 0.123456).numpy().tobytes()
    files = filter(Path.is_file, Path("with/serving").rglob("*"))
    assert not any(row in file.read_bytes() for file in files)

    # Its graph has a temperature of 1, or there is none, and never the last one.
    run = paceline.get_run("with").files
    models.register("early", run.checkpoints.published()[0].id)
    assert_serves("early", oracle("early", 1.0))
    shutil.rmtree(run.graphs.folder.path)
    models.register("late", "with")
    assert "has no graph of the model as it is here" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        '{"shard": true, "precision": "bfloat16"}',
        pytest.param('{"compile": {"backend": "aot_eager"}}', marks=pytest.mark.thorough),
    ],
)
def test_a_model_that_is_sharded_autocast_or_compiled_is_served_plain(cli, options):
    train(cli, "t", "--nproc", 2, options=options)
    models.register("m", "t")
    assert_serves("m", oracle("m", 3.0))


def test_a_lightning_module_without_a_forward_is_served_by_its_averaged_network(cli):
    write("network.py", NETWORK)
    cli("run", write("t.py", LIGHTNING), "--name", "t", "--nproc", 2)
    models.register("m", "t")
    assert_serves("m", net := oracle("m", 1.0, prefix="net."))
    torch.testing.assert_close(net.state_dict(), torch.load("final.pt"), rtol=0, atol=0)
