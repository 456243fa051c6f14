"""The examples, wherever users run them: on the sample, so no test needs the network."""

import contextlib
import functools
import gzip
import hashlib
import http.server
import importlib
import os
import pty
import shutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import nbclient
import nbformat
import pytest
from support.cli import PACELINE, ROOT
from support.runs import trainee

import paceline

EXAMPLE = ROOT / "examples/fashion_mnist"
NOTEBOOK_CELL = """
from support.toy import train
from paceline.pytorch import Batch
first = train(fit={"max_length": Batch(4)})
again = train(fit={"latest_checkpoint": first.checkpoints[4]})
"""


@pytest.fixture
def few_images(tmp_path, monkeypatch):
    """256 real images in each split."""
    folder = tmp_path / "images"
    folder.mkdir()
    for path in (EXAMPLE / "sample").glob("*.gz"):
        size = 16 + 256 * 784 if "images" in path.name else 8 + 256
        (folder / path.name).write_bytes(gzip.compress(gzip.decompress(path.read_bytes())[:size]))
    monkeypatch.setenv("FASHION_MNIST_DIR", str(folder))
    return folder


@pytest.fixture
def data_module(tmp_path, monkeypatch):
    """The example's data.py, with nothing installed and a publisher that serves `served/`."""
    (tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("FASHION_MNIST_DIR", str(tmp_path / "absent"))
        monkeypatch.setenv("FASHION_MNIST_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with paceline.import_from_path(EXAMPLE):
            yield importlib.import_module("data")
        server.shutdown()


def test_the_data_is_downloaded_once_and_checked(few_images, data_module, tmp_path):
    for path in few_images.iterdir():
        data_module.SHA256[path.name] = hashlib.sha256(
            gzip.decompress(path.read_bytes())
        ).hexdigest()
        shutil.copy(path, tmp_path / "served")
    assert len(data_module.fashion_mnist("train")) == 256
    shutil.rmtree(tmp_path / "served")
    assert len(data_module.fashion_mnist("t10k")) == 256


def test_a_wrong_download_gives_way_to_the_sample(few_images, data_module, tmp_path, capsys):
    shutil.copytree(few_images, tmp_path / "served", dirs_exist_ok=True)
    assert len(data_module.fashion_mnist("train")) == 60_000
    output = capsys.readouterr().out
    assert "does not match its checksum" in output
    assert "Using the sample of 8,000 images" in output
    assert sum(path.stat().st_size for path in (EXAMPLE / "sample").iterdir()) < 5_000_000


@pytest.mark.parametrize(
    "launcher",
    [
        [],
        [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
        ],
    ],
    ids=["python", "torchrun"],
)
def test_the_example_runs_without_paceline_run(launcher, few_images):
    output = subprocess.check_output([sys.executable, *launcher, EXAMPLE / "train.py"], text=True)
    assert output.count("validation at step 2: accuracy 0.") == 1


def test_the_plain_ddp_example_runs(cli, few_images):
    arguments = ("--", "--epochs", 1)
    output = cli("run", ROOT / "examples/plain_ddp/train.py", "--nproc", 2, *arguments)
    assert "[rank 0] epoch 1: accuracy 0." in output


def test_a_wheel_runs_the_example_outside_the_checkout(cli, few_images, monkeypatch):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", ROOT]
    subprocess.run(build, check=True)
    (wheel,) = Path("dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"paceline"}
        assert "paceline/py.typed" in archive.namelist()
        archive.extractall("site")
    monkeypatch.setenv("PYTHONPATH", "site")
    where = cli("exec", "--", "python", "-c", "import determined; print(determined.__file__)")
    assert where.startswith(str(Path("site").absolute()))
    shutil.copytree(EXAMPLE, "example")
    assert "validation at step 10: accuracy 0." in cli("run", "example/const.yaml", "example")


def test_a_notebook_cell_trains_with_a_bar_and_trains_again(cli):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(NOTEBOOK_CELL)])
    nbclient.NotebookClient(notebook, kernel_name="python3").execute()
    text = "".join(output.get("text", "") for output in notebook.cells[0].outputs)
    assert f"\r[{'#' * 24}] 12/12" in text
    assert "resuming at step 4" in text


@pytest.mark.parametrize("launched", [False, True], ids=["python", "paceline-run"])
@pytest.mark.thorough
def test_a_terminal_gets_a_bar(launched, cli, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    command = [*PACELINE, *trainee("")] if launched else [sys.executable, "-c", NOTEBOOK_CELL]
    ours, theirs = pty.openpty()
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            shown += chunk
    assert process.wait() == 0
    assert ("━" if launched else "####] 12/12") in shown.decode()


@pytest.mark.parametrize(
    ("name", "result"),
    [("master-and-workers", "pvcpy/mnist.pt"), ("elastic", "fashion-data/checkpoints/mnist.pt")],
)
@pytest.mark.thorough
def test_the_example_manifests_train(name, result, cli, few_images):
    mount = f"{ROOT / 'examples'}:/opt/examples"
    output = cli("run", ROOT / f"examples/pytorchjob/{name}.yaml", "--mount", mount)
    assert "] epoch 1: accuracy 0." in output
    assert "successfully completed." in output
    assert Path(os.environ["PACELINE_HOME"], "claims/default", result).exists()
