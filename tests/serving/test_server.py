"""The real server, with real clients and signals."""

import gzip
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import urllib3
from support.cli import wait_for, write
from support.servers import accepts
from support.serving import infer, metric, output_of, served, tensor, under_load
from torch import nn

from paceline import models

pytestmark = pytest.mark.usefixtures("quick_check")

# A negative number holds the model until the file `go` exists, and 13 makes it fail.
GATED = """
    import os, time
    EXAMPLE = {{"x": [[1.0], [2.0]]}}

    def load(weights):
        assert not os.path.exists({folder!r} + "/broken"), "it is broken"

        def model(x):
            while (x < 0).any() and not os.path.exists({folder!r} + "/go"):
                open({folder!r} + "/held", "w").close()
                time.sleep(0.01)
            print("a batch of", len(x), flush=True)
            if (x == 13).any():
                raise ValueError("unlucky")
            return x * weights["factor"]

        return model
"""


def register(factor, text=GATED, **options):
    handler = write("h.py", text.format(folder=str(Path.cwd())))
    return models.register("m", {"factor": torch.tensor(factor)}, handler=handler, **options)


def x(value):
    return tensor("x", [[value]])


def test_a_graph_is_registered_and_served_over_both_protocols(cli):
    import tritonclient.http as triton

    model, rows = nn.Linear(3, 2), torch.randn(4, 3)
    models.register("m", model, example=rows)
    expected = model(rows).detach().numpy()
    with served(cli, "m", "--max-body", 1) as server:
        about = urllib3.request("GET", f"{server.url}/versions/1").json()
        assert about["inputs"] == [{"name": "input", "datatype": "FP32", "shape": [-1, 3]}]
        with triton.InferenceServerClient(server.root.removeprefix("http://")) as client:
            assert client.is_server_ready() and not client.is_model_ready("other")
            given = triton.InferInput("input", rows.shape, "FP32").set_data_from_numpy(rows.numpy())
            result = client.infer(
                "m", [given], request_id="r", request_compression_algorithm="gzip"
            )
            assert np.allclose(result.as_numpy("output"), expected, atol=1e-6)
            assert result.get_response()["id"] == "r"
        v1 = urllib3.request(
            "POST", f"{server.root}/v1/models/m:predict", json={"instances": rows.tolist()}
        )
        assert np.allclose(v1.json()["predictions"], expected, atol=1e-6)

        def refusal(body, path="/infer", method="POST", **headers):
            reply = urllib3.request(method, server.url + path, body=body, headers=headers)
            return reply.status, reply.json()["error"]

        wrong = json.dumps({"inputs": [tensor("input", [[1, 2]])]})
        assert refusal(wrong) == (
            400,
            "the input 'input' is FP32 [1, 2]. Send FP32 [-1, 3], where -1 stands for any size.",
        )
        assert refusal("[" * 10**5)[0] == 400
        assert refusal(bytes(2**21))[0] == refusal(iter([bytes(2**19)] * 3))[0] == 413
        assert refusal(gzip.compress(bytes(2**24)), **{"Content-Encoding": "gzip"})[0] == 413
        assert refusal(wrong, "/versions/2/infer")[0] == refusal(wrong, "/predict")[0] == 404
        assert refusal(None, method="GET")[0] == 405
        assert refusal(wrong, Host="example.test")[0] == 403
        assert metric(server.root, 'requests_total{code="200"}') == 2


def test_waiting_requests_share_a_batch_and_a_bad_one_fails_alone(cli):
    register(2.0)
    with served(cli, "m", "--max-queue", 6) as server, ThreadPoolExecutor(8) as pool:
        held = pool.submit(infer, server.url, x(-1))
        wait_for(Path("held").exists)
        replies = [pool.submit(infer, server.url, x(value)) for value in (1, 2, 13, 4, 5)]
        wait_for(lambda: metric(server.root, "queue") == 6)
        full = infer(server.url, x(1))
        assert (full.status, full.headers["retry-after"]) == (503, "1")

        server.command.process.send_signal(signal.SIGTERM)
        wait_for(lambda: not accepts(int(server.root.rpartition(":")[2])))
        Path("go").touch()
        bad = replies.pop(2).result()
        assert (bad.status, "unlucky" in bad.json()["error"]) == (400, True)
        assert [output_of(each.result()).item() for each in (held, *replies)] == [-2, 2, 4, 8, 10]
        assert "a batch of 5" in server.command.finish()


def test_the_rows_of_a_model_that_is_not_batched_are_counted(cli):
    register(2.0, GATED.replace('weights["factor"]', "x.sum()"))
    with served(cli, "m") as server:
        assert output_of(infer(server.url, tensor("x", [[1], [2], [3]]))).sum() == 36
        assert metric(server.root, "batch_rows_sum") == 3


def test_twenty_moves_of_an_alias_fail_no_request_and_a_bad_version_is_not_served(cli):
    for factor in (1.0, 2.0, 3.0):
        register(factor, alias="production")
    register(4.0, GATED.replace('"x"', '"y"'))
    with served(cli, "m:production") as server, under_load(server.url, x(1)) as replies:
        for number in [1, 2] * 10:
            models.alias(f"m:{number}", "production")
            wait_for(lambda n=number: metric(server.root, "version") == n)
        models.alias("m:4", "production")
        wait_for(lambda: "m:4 would fail the present callers" in server.command.output)
        Path("broken").touch()
        models.alias("m:3", "production")
        wait_for(lambda: "still serving m:2: m:3 cannot be served" in server.command.output)
        assert (metric(server.root, "version"), metric(server.root, "failed_loads_total")) == (2, 2)
    pairs = {(reply.json()["model_version"], output_of(reply).item()) for reply in replies}
    assert pairs >= {("1", 1), ("2", 2)} and pairs <= {("1", 1), ("2", 2), ("3", 3)}


def test_an_open_address_needs_a_token(cli, monkeypatch):
    register(2.0)
    assert "PACELINE_SERVE_TOKEN" in cli("serve", "m", "--host", "0.0.0.0", status=2)
    monkeypatch.setenv("PACELINE_SERVE_TOKEN", "dummy-token")
    with served(cli, "m") as server:
        assert urllib3.request("GET", f"{server.root}/v2/health/ready").status == 200
        assert urllib3.request("GET", f"{server.root}/metrics").status == 401
        for token, status in (("dummy", 401), ("dummy-token", 200)):
            headers = {"Authorization": f"Bearer {token}"}
            assert infer(server.url, x(1), headers=headers).status == status
    assert "dummy-token" not in server.command.output
