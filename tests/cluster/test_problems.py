"""Why is it not running? The reason and the remedy, from what a real cluster says."""

import json
import os
from pathlib import Path

import pytest
from support.cli import wait_for, write
from support.servers import reserved_port
from support.site import CONTEXT, throwaway_only, trainee

HELLO = "print('hello')"


@pytest.mark.parametrize(
    ("flags", "reason", "remedy"),
    [
        ("--gpus 64", "Insufficient nvidia.com/gpu", "fewer --gpus"),
        ("--node-selector zone=nowhere", "didn't match Pod's node affinity", "--node-selector"),
        ("--claim absent:/data", 'persistentvolumeclaim "absent" not found', "Create that claim"),
        ("--claim unbound:/data", "the claim unbound is not bound", "its storage class"),
        ("--cluster-secret absent", 'secret "absent" not found', "Create what it names"),
        ("--queue team-a", "waits for Kueue", "kubectl describe workloads"),
        ("--memory 100Mi", "out of memory", "Raise --memory"),
    ],
)
def test_a_pod_that_cannot_run_is_explained_within_seconds(flags, reason, remedy, cli, site):
    if "unbound" in flags:
        site.claim("unbound", storageClassName="no-such-class")
    following = cli.start("run", write("hello.py", HELLO), "--on", "k8s", *flags.split())
    wait_for(lambda: "running hello" in following.output)
    wait_for(lambda: reason in following.output, seconds=30)
    assert remedy in following.output
    assert reason in cli("describe", "hello")
    assert "Suspended" in cli("stop", "hello")
    following.finish(1)


@throwaway_only
def test_an_image_that_cannot_be_pulled_is_explained(cli, site, on_a_store):
    words = [
        "run",
        write("hello.py", HELLO),
        *on_a_store.split(),
        "--image",
        "absent.test/x:1",
    ]
    following = cli.start(*words)
    wait_for(lambda: "cannot pull absent.test/x:1" in following.output, seconds=40)
    assert "--pull-secret" in following.output
    if "s3" in on_a_store:
        cli("stop", "hello")
    following.finish(1)
    assert len(cli.json("ls")) == ("s3" in on_a_store)


@throwaway_only
@pytest.mark.thorough
def test_an_image_without_python_or_a_failing_pip_is_named(cli):
    write("hello.py", HELLO)
    assert "needs python3" in cli(
        "run", "hello.py", "--on", "k8s", "--image", "busybox:stable", status=1
    )
    assert "pip could not install ./absent" in cli(
        "run", "hello.py", "--on", "k8s", "--pip", "./absent", status=1
    )
    assert "Invalid requirement" in cli("logs", "hello")


@pytest.mark.thorough
def test_a_job_waits_for_quota_and_says_so(cli, site):
    site.create("ResourceQuota", "small", spec={"hard": {"limits.cpu": "1"}})
    write("hello.py", HELLO)
    assert "needs --cpu and --memory" in cli("run", "hello.py", "--on", "k8s", status=1)
    following = cli.start("run", "hello.py", "--on", "k8s", "--cpu", 2, "--nproc", 1)
    wait_for(lambda: "exceeded quota: small" in following.output, seconds=40)
    site.kubectl("delete", "resourcequota", "small")
    assert "\nhello\n" in following.finish()


def test_the_cause_and_the_logs_of_a_failure_outlive_its_pods(cli, site):
    cli(*trainee("--on k8s --nodes 2", mishaps=[["always_raise", 1, 3]]), status=1)
    site.kubectl("delete", "jobs", "--all", "--cascade=foreground")
    cause = cli.json("describe", "t")["cause"]
    assert (cause["rank"], cause["step"]) == (1, 3)
    assert "ZeroDivisionError" in cause["traceback"]
    assert "ZeroDivisionError" in cli("logs", "t", "--rank", 1)


@pytest.mark.thorough
def test_out_of_memory_is_said_only_with_evidence(cli):
    flags = "--on k8s --memory 1Gi --max-restarts 0"
    killed = cli(*trainee(flags, name="killed", mishaps=[["kill", 0, 3]]), status=1)
    assert "killed by SIGKILL in step 4" in killed
    assert "memory" not in killed
    assert "out of memory" in cli(*trainee(flags, mishaps=[["fill_memory", 0, 3]]), status=1)


@pytest.mark.thorough
def test_a_job_that_someone_deletes_is_failed_and_resumes(cli, site):
    following = cli.start(*trainee("--on k8s", mishaps=[["wait", 0, 7]]))
    wait_for(lambda: "mishap wait" in following.output)
    site.kubectl("delete", "job", "t")
    assert "deleted from the cluster" in following.finish(1)
    if os.environ.get("TEST_THROWAWAY"):  # which must not lock the run out of its claim
        assert "cannot pull" in cli("resume", "t", "--image", "absent.test/x:1", status=1)
    both = [cli.start("resume", "t") for _ in range(2)]
    assert sorted(each.process.wait(200) for each in both) == [0, 2]
    assert "resuming at step 8" in "".join(each.output for each in both)


def kubeconfig(site, user=None, server=None):
    """The cluster under test, for another user or at another address."""
    config = json.loads(site.kubectl("config", "view", "--minify", "--flatten", "-o", "json"))
    config["users"][0]["user"] = user or config["users"][0]["user"]
    config["clusters"][0]["cluster"].update({"server": server} if server else {})
    config["contexts"][0]["context"]["namespace"] = site.namespace
    path = Path(os.environ["PACELINE_HOME"]).with_name("kubeconfig")
    path.write_text(json.dumps(config))
    return str(path)


@pytest.mark.thorough
def test_a_member_who_logs_in_by_a_plug_in_needs_only_the_documented_rights(cli, site):
    site.kubectl("create", "serviceaccount", "member")
    token = site.kubectl("create", "token", "member").strip()
    api = "client.authentication.k8s.io/v1"
    answer = json.dumps({"apiVersion": api, "kind": "ExecCredential", "status": {"token": token}})
    plug_in = {"exec": {"apiVersion": api, "command": "echo", "args": [answer]}}
    site.profile(context=None, namespace=None)
    write("hello.py", HELLO)

    def as_member(*words, status=0):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KUBECONFIG", kubeconfig(site, plug_in))
            return cli(*words, status=status)

    refusal = as_member("run", "hello.py", "--on", "k8s", status=1)
    assert "member" in refusal
    assert "Ask the cluster's admin" in refusal
    assert token not in refusal
    manual = (Path(__file__).parents[2] / "docs/kubernetes.md").read_text()
    role = next(block for block in manual.split("```") if "kind: Role" in block)
    site.kubectl("create", "-f", "-", input=role.removeprefix("yaml"))
    account = f"--serviceaccount={site.namespace}:member"
    site.kubectl("create", "rolebinding", "member", "--role=paceline-user", account)
    assert "\nhello\n" in as_member("run", "hello.py", "--on", "k8s")
    cli("rm", "hello")  # by the kubeconfig that the run was sent with


@pytest.mark.thorough
def test_a_cluster_that_does_not_answer_is_named_and_loses_nothing(cli, site, monkeypatch):
    write("hello.py", HELLO)
    reachable = kubeconfig(site)
    with monkeypatch.context() as patch:
        patch.setenv("KUBECONFIG", reachable)
        cli("run", "hello.py", "--on", "k8s", "--detach", "--queue", "held")
    with reserved_port() as port, monkeypatch.context() as patch:
        server = f"https://127.0.0.1:{port}"
        patch.setenv("KUBECONFIG", kubeconfig(site, server=server))
        assert f"{server} does not answer" in cli("run", "hello.py", "--on", "k8s", status=1)
        assert f"{server} does not answer" in cli("describe", "hello", status=1)
        listed = cli("ls")
    assert "as last seen" in listed
    assert "Created" in listed
    assert "hello-2" not in listed
    assert "forgot hello" in cli("rm", "hello", "--forget")
    assert site.names("jobs") == ["hello"]


def test_a_wrong_namespace_context_or_patch_is_refused_at_once(cli, site):
    run = ["run", write("hello.py", HELLO), "--on", "k8s"]
    assert "create that namespace" in cli(*run, "-n", "no-such-place", status=1)
    assert f"Did you mean '{CONTEXT}'" in cli(*run, "--context", CONTEXT + "x", status=2)
    patch = write("patch.yaml", "spec: {hostNetwerk: true}")
    assert 'unknown field "spec.hostNetwerk"' in cli(*run, "--pod-patch", patch, status=1)
    assert "has no claim absent" in cli(*run, "--store", "claim://absent", status=1)
    assert cli.json("ls") == site.items("jobs,pvc") == []
