"""Register and serve models, and call the server."""

import contextlib
import json
import re
import signal
import subprocess
import threading
from types import SimpleNamespace

import numpy as np
import urllib3

from support.cli import ROOT, wait_for


def address_in(command):
    """Wait for the model's URL, which `serve` and `deployment connect` print."""

    def found():
        assert command.process.poll() is None, command.output
        return re.search(r"http://127\S+", command.output)

    return wait_for(found)[0]


@contextlib.contextmanager
def served(cli, reference, *flags):
    command = cli.start("serve", reference, "--port", 0, *flags)
    try:
        url = address_in(command)
        yield SimpleNamespace(url=url, root=url.partition("/v2")[0], command=command)
    finally:
        command.process.send_signal(signal.SIGTERM)
    command.finish()


def tensor(name, values, datatype="FP32"):
    array = np.asarray(values)
    return {
        "name": name,
        "shape": array.shape,
        "datatype": datatype,
        "data": array.ravel().tolist(),
    }


def infer(url, *inputs, pool=urllib3, **options):
    body = json.dumps({"inputs": inputs})
    return pool.request("POST", f"{url}/infer", body=body, retries=False, timeout=100, **options)


def output_of(reply, index=0):
    assert reply.status == 200, reply.data
    found = reply.json()["outputs"][index]
    return np.reshape(found["data"], found["shape"])


def metric(root, name):
    text = urllib3.request("GET", f"{root}/metrics").data.decode()
    return float(re.search(rf"^paceline_serve_{name}\S* (\S+)", text, re.MULTILINE)[1])


@contextlib.contextmanager
def under_load(url, *inputs, clients=4):
    """Yield the list of the replies, or exceptions, of clients that never try twice."""
    replies, has_ended = [], threading.Event()

    def call():
        with urllib3.PoolManager() as pool:
            while not has_ended.is_set():
                try:
                    replies.append(infer(url, *inputs, pool=pool))
                except urllib3.exceptions.HTTPError as error:
                    replies.append(error)

    threads = [threading.Thread(target=call) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield replies
    finally:
        has_ended.set()
        for thread in threads:
            thread.join()


def triton_accuracy(url, images, labels, *, binary, headers=None):
    import tritonclient.http as triton

    place, _, name = url.removeprefix("http://").partition("/v2/models/")
    with triton.InferenceServerClient(place) as client:
        assert client.is_server_live() and client.is_model_ready(name, headers=headers)
        about, right = client.get_model_metadata(name, headers=headers), 0
        wanted = [triton.InferRequestedOutput(about["outputs"][0]["name"], binary_data=binary)]
        for start in range(0, len(images), 500):
            rows = images[start : start + 500]
            given = triton.InferInput(about["inputs"][0]["name"], rows.shape, "FP32")
            given.set_data_from_numpy(rows, binary_data=binary)
            result = client.infer(name, [given], outputs=wanted, headers=dict(headers or {}))
            right += (result.as_numpy("output").argmax(1) == labels[start : start + 500]).sum()
    return right / len(images)


def kserve_accuracies(url, images, labels, *token):
    """Through v2 in JSON and in binary, and through V1. The first call installs KServe."""
    python = subprocess.check_output([ROOT / "tools/serving-peers", "kserve"], text=True).strip()
    np.save("../images.npy", images)
    np.save("../labels.npy", labels)
    words = [python, ROOT / "tests/support/kserve_client.py", url, "../images.npy", "../labels.npy"]
    return list(json.loads(subprocess.check_output([*words, *token]).splitlines()[-1]).values())
