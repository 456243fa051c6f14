"""Measure `paceline serve` beside LitServe and MLServer, on the example's CNN. It needs wrk."""

import argparse
import collections
import contextlib
import json
import os
import runpy
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import urllib3
from run import OURS, table

from paceline import models

ROOT = Path(__file__).parents[2]
CONNECTIONS = (32, 1)
# Batch, seconds to wait for it, LitServe's fast queue, and worker processes.
SETTINGS = {
    "LitServe": [
        "1 0 0 1",
        "1 0 1 1",
        "32 0.002 1 1",
        "32 0.02 1 1",
        "16 0.005 1 2",
        "32 0.01 0 1",
    ],
    "MLServer": ["0 0 0", "32 0.002 0", "32 0.02 0", "16 0.005 0", "16 0.005 1"],
}
SCRIPT = """
wrk.method, wrk.headers["Content-Type"] = "POST", "application/json"
wrk.body = io.open("body.json"):read("*a")
function done(summary, latency)
  local errors = summary.errors
  print(summary.requests / summary.duration * 1e6, latency:percentile(99) / 1000,
    errors.status + errors.timeout + errors.read + errors.write + errors.connect)
end
"""


def prepare() -> torch.Tensor:
    """Write the model for each server, and one request. Return the right answer."""
    network = runpy.run_path(ROOT / "examples/fashion_mnist/network.py")["build_network"]().eval()
    images = (torch.randint(256, (4, 1, 28, 28)) / 255 - 0.1307) / 0.3081
    models.register("fashion", network, example=images, store="store")
    free = [{0: torch.export.Dim.AUTO}]
    torch.export.save(torch.export.export(network, (images,), dynamic_shapes=free), "model.pt2")
    tensor = {"name": "input", "datatype": "FP32", "shape": [1, 1, 28, 28]}
    body = {"inputs": [{**tensor, "data": images[0].flatten().tolist()}]}
    Path("body.json").write_text(json.dumps(body))
    Path("post.lua").write_text(SCRIPT)
    return network(images[:1]).detach().flatten()


@contextlib.contextmanager
def server(name: str, setting: str, expected: torch.Tensor):
    """Yield a function that measures it. Meanwhile it is stopped, since an idle peer polls."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    words = [
        sys.executable,
        "-m",
        "paceline",
        "serve",
        "fashion",
        "--store",
        "store",
        "--port",
        port,
    ]
    if name != OURS:
        python = subprocess.check_output([ROOT / "tools/serving-peers", name.lower()], text=True)
        script = Path(__file__).with_name("contenders") / f"with_{name.lower()}.py"
        words = [python.strip(), script, "model.pt2", port, *setting.split()]
    url = (
        f"http://127.0.0.1:{port}/{'predict' if name == 'LitServe' else 'v2/models/fashion/infer'}"
    )
    with Path("servers.log").open("a") as log:
        env = {**os.environ, "OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(words, env=env, stdout=log, stderr=log, start_new_session=True)

    def measure(connections: int, seconds: int) -> tuple[float, float]:
        os.killpg(process.pid, signal.SIGCONT)
        load = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "-s", "post.lua", url]
        rate, p99, errors = map(float, subprocess.check_output(load).splitlines()[-1].split())
        assert not errors, f"{name} has failed {errors:.0f} requests"
        torch.testing.assert_close(answer(url, process), expected)  # once its queue is empty
        os.killpg(process.pid, signal.SIGSTOP)
        return rate, p99

    try:
        answer(url, process)
        measure(max(CONNECTIONS), 1)
        yield measure
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def answer(url: str, process: subprocess.Popen) -> torch.Tensor:
    while process.poll() is None:
        with contextlib.suppress(urllib3.exceptions.HTTPError):
            reply = urllib3.request("POST", url, json=json.loads(Path("body.json").read_text()))
            if reply.status == 200:
                return torch.tensor(reply.json()["outputs"][0]["data"])
        time.sleep(0.1)
    sys.exit(Path("servers.log").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        running.enter_context(contextlib.chdir(folder))
        expected = prepare()
        ours = running.enter_context(server(OURS, "", expected))
        tuned = {connections: {OURS: ours} for connections in CONNECTIONS}
        for name, settings in SETTINGS.items():  # each peer gets its best for each load
            peers = {each: running.enter_context(server(name, each, expected)) for each in settings}
            for connections in CONNECTIONS:
                rates = {each: round(measure(connections, 2)[0]) for each, measure in peers.items()}
                print(f"{name} at {connections}: {rates}", flush=True)
                tuned[connections][name] = peers[max(rates, key=rates.get)]
        results = collections.defaultdict(lambda: collections.defaultdict(list))
        for _ in range(args.rounds):
            for connections, contenders in tuned.items():
                for name, measure in contenders.items():
                    rate, p99 = measure(connections, args.seconds)
                    results[f"Requests/s, {connections} at once"][name].append(rate)
                    results[f"99th percentile in ms, {connections} at once"][name].append(p99)
    print(table(results, baseline="MLServer"))
    for title, row in results.items():
        ratio = statistics.median(row[OURS]) / statistics.median(row["LitServe"])
        print(f"{title}, {OURS} / LitServe: {ratio:.2f}")


if __name__ == "__main__":
    main()
