import json

import pytest
from support.cli import wait_for, write
from support.site import IMAGE, trainee, wait_for_line

import paceline

WEBHOOK = """
import http.server

class Hook(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.rfile.read(int(self.headers["Content-Length"])).decode(), flush=True)
        self.send_response_only(200)
        self.end_headers()

server = http.server.HTTPServer(("", 8000), Hook)
print("{}", flush=True)
server.serve_forever()
"""
NOTIFY = "--notify http://hook:8000/dummy-hook-path"


@pytest.fixture
def messages(site):
    site.kubectl("run", "hook", f"--image={IMAGE}", "--command", "--", "python3", "-c", WEBHOOK)
    site.kubectl("expose", "pod", "hook", "--port=8000")
    site.kubectl("wait", "pod/hook", "--for=condition=Ready", "--timeout=120s")
    wait_for(lambda: site.kubectl("logs", "hook"), pause=0.2)
    return lambda: [
        json.loads(line)["text"] for line in site.kubectl("logs", "hook").splitlines()[1:]
    ]


def result_of(name):
    run = paceline.get_run(name)
    return run.files.output.read("bits"), [(r.group, r.step, r.metrics) for r in run.metrics()]


@pytest.mark.thorough
def test_a_fork_on_the_cluster_repeats_its_parents_bits_and_tells_of_its_end(
    cli, site, on_a_store, messages
):
    cli(*trainee(f"{on_a_store} --nodes 2 --keep-checkpoints 9", save_every=7))
    expected, nodes = result_of("t"), cli.json("describe", "t")["performance"]["nodes"]
    assert [node["resources"]["memory_bytes"] > 0 for node in nodes] == [True, True]
    assert "resuming at step 14" in cli("fork", "t", "--step", 14, *NOTIFY.split())
    assert "dummy-hook-path" not in site.kubectl("get", "jobs,configmaps", "-o", "json")
    cli("rm", "t")
    assert result_of("t-fork") == expected
    assert messages() == ["t-fork Succeeded at step 30."]


@pytest.mark.thorough
def test_pods_tell_of_a_stop_and_of_a_failure(cli, messages):
    script = "import sys, time; print('asleep', flush=True); time.sleep(int(sys.argv[1]))"
    cli("run", write("t.py", script), "--on", "k8s", "--nodes", 2, "-d", *NOTIFY.split(), "--", 999)
    wait_for_line(run := paceline.get_run("t"), "asleep", 2)
    run.stop()
    cli("resume", "t", *NOTIFY.split(), "--", "never", status=1)
    stopped, failed = messages()
    assert (stopped, failed[:8], "ValueError" in failed) == ("t is Suspended.", "t Failed", True)
