"""A platform's whole route, and a notebook's, as a member who has only an issued kubeconfig."""

import base64
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import urllib.error
import urllib.request
import uuid
from pathlib import Path

import pytest
import websocket
import yaml
from support.accuracy import accuracy_of
from support.cli import ROOT, wait_for, write
from support.site import CONTEXT, IMAGE, Site, s3_client, throwaway_only
from support.trees import tree

pytestmark = throwaway_only
MEMBER = "Ada+ml@example.com"


@pytest.fixture
def project(cli, site):
    name = f"test-{uuid.uuid4().hex[:6]}"
    login = {"auths": {"mirror.test": {"auth": base64.b64encode(b"dummy:dummy").decode()}}}
    cli(
        *("project", "create", name, "--workspace", "vision", "--cpu", 8, "--memory", "16Gi"),
        *("--store-size", "1Gi", "--registry-login", write("../login.json", json.dumps(login))),
    )
    cli("project", "add-member", name, MEMBER)
    cli("project", "kubeconfig", name, MEMBER, "--hours", 1, "-o", "../member.conf")
    yield name
    site.kubectl("delete", "namespace", f"p-{name}", "--wait=false", "--ignore-not-found")


@contextlib.contextmanager
def as_member():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(Path("../member.conf").absolute()))
        profile = Path("paceline.toml").read_text()
        write("paceline.toml", f'[profiles.default]\nimage = "{IMAGE}"')
        yield
        write("paceline.toml", profile)


def kubectl(*words, **options):
    return subprocess.run(["kubectl", *words], capture_output=True, text=True, **options)


def fetch(url, data=None, method=None):
    with urllib.request.urlopen(urllib.request.Request(url, data, method=method)) as reply:
        return json.load(reply)


def served(url):
    with contextlib.suppress(OSError):
        return fetch(url)


@contextlib.contextmanager
def serving(cli, *words):
    """The address that a command prints."""
    command = cli.start(*words)
    try:
        address = r"http://127\.0\.0\.1:[0-9]+\S*"
        wait_for(lambda: re.search(address, command.output) or command.process.poll())
        assert command.process.poll() is None, command.output
        yield re.search(address, command.output)[0]
    finally:
        command.process.send_signal(signal.SIGINT)
    command.finish()


@pytest.mark.thorough
def test_a_member_goes_from_s3_to_a_registered_model(cli, site, project, s3, room_for_operators):
    own, other = Site(f"p-{project}"), f"{project}-other"
    own.install_operator(cli)
    cli("project", "create", other, "--store-size", "1Gi")
    subprocess.check_call([sys.executable, ROOT / "tools/testcluster/few_images.py", "../few"])
    for name, content in tree("../few").items():
        client = s3_client(os.environ["AWS_ENDPOINT_URL"])
        client.put_object(Bucket="runs", Key=f"fashion/{name}", Body=content)
    claim, _, job = yaml.safe_load_all((ROOT / "examples/pytorchjob/elastic.yaml").read_text())

    with as_member():
        kubectl("apply", "-f", "-", input=json.dumps(claim), check=True)
        endpoint = f"AWS_ENDPOINT_URL=http://s3.{site.namespace}:9000"
        cli("data", "pull", "s3://runs/fashion", "claim://fashion-data/dataset", "--env", endpoint)
        cli("run", write("job.yaml", yaml.safe_dump(job)), "--on", "k8s")
        (said,) = re.findall(r"accuracy ([0-9.]+)", cli("logs", "fashion-elastic"))
        pods = json.loads(kubectl("get", "pods", "-l", "paceline/run", "-o", "json").stdout)[
            "items"
        ]
        assert pods[0]["spec"]["imagePullSecrets"] == [{"name": "paceline-pull"}]
        with serving(cli, "tensorboard", "claim://fashion-data/logs", "--port", 0) as board:
            scalars = f"{board}data/plugin/scalars/scalars?run=fashion-data/logs&tag=loss"
            assert 0 < wait_for(lambda: served(scalars), pause=0.5)[0][2] < 2.5
        weights = "claim://fashion-data/checkpoints/mnist.pt"
        cli("models", "register", "fashion", "--from", weights, "--on", "k8s")
        cli("models", "pull", "fashion:1", "model", "--on", "k8s")
        assert f"{accuracy_of('model', Path('../few')):.4f}" == said

        write("network.py", (ROOT / "examples/fashion_mnist/network.py").read_text())
        write("handler.py", "from network import build_network as load")
        cli("serve", "fashion:1", "--on", "k8s", "--handler", "handler.py", "--user", 1000)
        assert "serving fashion:1" in cli("deployment", "logs", "fashion-1")
        cli("deployment", "stop", "fashion-1")

        (seen,) = cli.json("project", "ls")
        assert (seen["name"], seen["quota"]["cpu"]["allowed"]) == (project, "8")
        assert "cannot get" in cli("models", "ls", "--on", "k8s", "-n", f"p-{other}", status=1)
        for words in (["pods", "-n", f"p-{other}"], ["namespace", f"p-{other}"], ["namespaces"]):
            assert "Forbidden" in kubectl("get", *words).stderr
        assert "only an admin" in cli("project", "add-member", project, "friend", status=1)
        host = {"spec": {"hostPID": True}}
        escape = kubectl("run", "x", f"--image={IMAGE}", "--overrides", json.dumps(host))
        assert "violates PodSecurity" in escape.stderr

    cli("project", "remove-member", project, MEMBER)
    with as_member():
        wait_for(lambda: kubectl("get", "pods").returncode, pause=0.5)
        assert "refuses" in cli("models", "ls", "--on", "k8s", status=1)
    own.remove_operator()
    assert "Add --yes" in cli("project", "rm", other, status=2)
    cli("project", "rm", other, "--yes")
    assert other not in [each["name"] for each in cli.json("project", "ls")]


@pytest.mark.thorough
def test_logins_get_the_rights_of_their_role(cli, site, project):
    def may(*words, group="none"):
        asked = ["--context", CONTEXT, "-n", f"p-{project}", "--as", "bo", "--as-group", group]
        return kubectl("auth", "can-i", *words, *asked).returncode == 0

    cli("project", "add-member", project, "ML team", "--group")
    cli("project", "add-member", project, "bo")
    cli("project", "add-member", project, "bo", "--role", "viewer")
    wait_for(lambda: may("list", "pods") and not may("create", "jobs"))
    assert not may("get", "secrets")
    assert may("create", "jobs", group="ML team")
    assert not may("update", "resourcequotas", group="ML team")
    cli("project", "create", project, "--gpus", 2)
    (seen,) = (each for each in cli.json("project", "ls") if each["name"] == project)
    assert (seen["workspace"], list(seen["quota"])) == ("vision", ["cpu", "memory", "gpus"])


def in_kernel(address, token, cells):
    """What each cell prints, through the server's own API."""
    kernel = fetch(f"http://{address}/api/kernels?token={token}", b"{}")["id"]
    channel = websocket.create_connection(
        f"ws://{address}/api/kernels/{kernel}/channels?token={token}", timeout=400
    )
    for code in cells:
        header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "version": "5.3"}
        request = {"header": header, "parent_header": {}, "metadata": {}, "channel": "shell"}
        channel.send(json.dumps({**request, "content": {"code": code, "silent": False}}))
        printed = ""
        while True:
            message = json.loads(channel.recv())
            if message["parent_header"].get("msg_id") == header["msg_id"]:
                assert message["msg_type"] != "error", "\n".join(message["content"]["traceback"])
                printed += message["content"].get("text", "")
                if message["content"].get("execution_state") == "idle":
                    break
        yield printed
    channel.close()


@pytest.mark.thorough
def test_a_notebook_in_a_pod_trains_and_then_sends_its_function_to_three_workers(cli, project):
    own = Site(f"p-{project}")
    notebook = json.loads((ROOT / "examples/notebook.ipynb").read_text())
    cells = ["".join(each["source"]) for each in notebook["cells"] if each["cell_type"] == "code"]
    cells[0] = cells[0].replace("STEPS = 300", "STEPS = 40") + '\nON = "k8s"'
    own.claim("files")
    with as_member():
        sizes = ["--cpu", 2, "--memory", "2Gi", "--user", 1000, "--claim", "files:/work-files"]
        cli("notebook", "start", "lab", "--image", "notebook:1", "--form", "job", *sizes)
        (pod,) = own.names("pods", "paceline/notebook=lab")
        own.kubectl("cp", ROOT / "examples/fashion_mnist", f"{pod}:/work-files/")
        with serving(cli, "notebook", "connect", "lab") as url:
            address, token = re.fullmatch(r"http://(.*)/lab\?token=(.*)", url).groups()
            with pytest.raises(urllib.error.HTTPError, match="403"):
                fetch(f"http://{address}/api/kernels")
            with urllib.request.urlopen(url) as page:
                assert b"JupyterLab" in page.read()
            *_, here, sent, _, result, listed = in_kernel(address, token, [*cells, "!paceline ls"])
        assert "step 40" in here
        assert "[rank 2] 3 ranks" in sent
        assert float(result.split()[-1]) > 0.3
        assert "Succeeded" in listed
        assert token not in own.kubectl("logs", pod)
        assert [each["is_ready"] for each in cli.json("notebook", "ls")] == [True]
        left_open = cli.start("notebook", "connect", "lab")
        url = wait_for(lambda: re.search(r"http://\S+(?=\n)", left_open.output))[0]
        cli("notebook", "stop", "lab")
        assert served(url) is None
        assert "has no notebook 'lab'" in left_open.finish(2)
        assert own.names("pods,jobs,secrets,configmaps", "paceline/notebook") == []


@pytest.mark.thorough
def test_a_notebook_that_cannot_start_says_why_and_leaves_nothing(cli, site):
    assert "no PVC dta" in cli("notebook", "start", "lab", "--claim", "dta:/data", status=2)
    assert "pip could not install" in cli("notebook", "start", "lab", status=1)
    assert site.names("jobs,secrets,configmaps", "paceline/notebook") == []
