"""Every command, from a laptop that knows only the run's name."""

import json
import os
import pty
import signal
import subprocess
import zipfile
from pathlib import Path

import pytest
from support.cli import PACELINE, wait_for, write
from support.site import IMAGE, SECRET_KEY, throwaway_only, trainee, wait_for_line
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import paceline

EVERYTHING = "jobs,pods,services,configmaps,secrets"
SLEEPER = "import time; print('asleep'); time.sleep(3600)"


@pytest.mark.parametrize(
    "on_either_store", [pytest.param("claim", marks=pytest.mark.thorough), "s3"], indirect=True
)
def test_a_run_is_read_from_any_folder_after_its_pods_are_gone(
    cli, site, on_either_store, monkeypatch, tmp_path
):
    output = cli(*trainee(f"{on_either_store} --nodes 2"))
    assert "[rank 0] validation at step 30" in output
    assert "[rank 0] validation at step 30" in site.kubectl(
        "logs", "-l", "paceline/run", "--tail=-1"
    )
    assert SECRET_KEY not in site.kubectl("get", "jobs,configmaps", "-o", "json")
    store = paceline.get_run("t").path.removesuffix("/runs/t")

    monkeypatch.setenv("PACELINE_HOME", str(tmp_path / "a-colleague"))
    monkeypatch.setenv("PACELINE_PROFILE", "default")
    assert [run["state"] for run in cli.json("ls", "--store", store)] == ["Succeeded"]
    last = cli.json("checkpoints", "t", "--store", store)[-1]["id"]
    cli("checkpoint", "download", last, "--store", store, "-o", "../fetched")
    assert Path("../fetched/state_dict.pth").exists()
    monkeypatch.setenv("PACELINE_HOME", str(tmp_path / "store"))

    site.kubectl("delete", "jobs", "--all")
    wait_for(lambda: not site.names(EVERYTHING), pause=0.5)  # the code has gone with the job
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)
    described = cli.json("describe", "t")
    assert (described["state"], described["step"], described["nodes"]) == ("Succeeded", 30, 2)
    assert site.namespace in cli("ls")
    assert "validation at step 30" in cli("logs", "t", "--pod", "worker-0")
    assert cli.json("metrics", "t")[-1]["step"] == cli.json("checkpoints", "t")[-1]["step"] == 30
    assert "Succeeded" in cli("wait", "t")
    assert "bits" in cli("shell", "t", "--", "ls", "output")
    cli("download", "t", "copy")
    assert len(EventAccumulator("copy/tensorboard").Reload().Scalars("Determined/loss")) == 30
    files = [path for top in ("copy", "store") for path in Path(top).rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET_KEY.encode() in path.read_bytes()]

    monkeypatch.chdir(tmp_path / "work")
    assert "resuming at step 30" in cli("resume", "t", "--nodes", 1, "--", '{"steps": 40}')
    cli("rm", "t")
    wait_for(lambda: not site.names(EVERYTHING), pause=0.5)
    assert cli.json("ls") == []


@pytest.mark.thorough
def test_a_follower_reconnects_and_its_end_leaves_the_job_alone(cli, site):
    write("talk.py", "import time\nfor n in range(10**6): print('line', n); time.sleep(0.1)")
    following = cli.start("run", "talk.py", "--on", "k8s")
    wait_for(lambda: "line 3\n" in following.output)
    site.kubectl("delete", "jobs", "-l", "paceline/helper", "--cascade=foreground")
    seen = following.output.count("\nline ")
    wait_for(lambda: following.output.count("\nline ") > seen + 20)
    following.process.send_signal(signal.SIGHUP)
    numbers = [int(x[5:]) for x in following.finish(1).splitlines() if x.startswith("line ")]
    assert numbers == list(range(len(numbers)))
    assert paceline.get_run("talk").status().state == "Running"
    assert "still active" in cli("rm", "talk", status=2)
    cli("rm", "talk", "--force")
    wait_for(lambda: not site.names(EVERYTHING), pause=0.5)


@pytest.mark.thorough
def test_ctrl_c_saves_and_suspends(cli):
    following = cli.start(*trainee("--on k8s", mishaps=[["wait", 0, 7]]))
    wait_for(lambda: "mishap wait" in following.output)
    following.process.send_signal(signal.SIGINT)
    assert "t is Suspended at step 8" in following.finish(1)
    assert cli.json("checkpoints", "t")[-1]["step"] == 8


@pytest.mark.thorough
def test_a_shell_opens_where_the_ranks_work(cli):
    cli("run", write("src/sleeper.py", SLEEPER), "--on", "k8s", "--detach", "--nodes", 2)
    wait_for_line(paceline.get_run("sleeper"), "asleep", count=2)
    script = (
        "import determined, os, sys; index = os.environ['PACELINE_POD_INDEX']; "
        "print(os.listdir('src'), index, sys.argv[1], input()); exit(7)"
    )
    words = [
        *PACELINE,
        "shell",
        "sleeper",
        "--pod",
        "worker-1",
        "--",
        "python",
        "-c",
        script,
        "$x `y`",
    ]
    done = subprocess.run(words, input="typed\n", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "['sleeper.py'] 1 $x `y` typed\n")

    ours, theirs = pty.openpty()
    shell = subprocess.Popen([*PACELINE, "shell", "sleeper"], stdin=theirs, stdout=theirs)
    os.write(ours, b"test -t 0 && exit $((6 * 7))\n")
    assert shell.wait(60) == 42


@pytest.mark.thorough
def test_100_mb_of_code_travel_through_the_store(cli, site, on_a_store):
    Path("blob").write_bytes(os.urandom(100 * 10**6))
    write("sum.py", "import zlib; print('sum', zlib.crc32(open('blob', 'rb').read()))")
    assert "too large to be sent" in cli("run", "sum.py", *on_a_store.split(), status=2)
    output = cli("run", "sum.py", "--include", "blob", *on_a_store.split())
    assert f"sum {zipfile.crc32(Path('blob').read_bytes())}" in output
    assert "code.zip" not in site.items("configmaps", "paceline/run")[0]["binaryData"]


@throwaway_only
@pytest.mark.thorough
def test_the_options_reach_a_pod_that_may_not_be_root(cli, site, monkeypatch):
    site.kubectl(
        "label", "namespace", site.namespace, "pod-security.kubernetes.io/enforce=restricted"
    )
    site.claim("data")
    site.kubectl("create", "secret", "generic", "hub", "--from-literal=HUB_TOKEN=from-the-cluster")
    with zipfile.ZipFile("extra-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("extra.py", "ANSWER = 42")
        wheel.writestr(
            "extra-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1"
        )
        wheel.writestr("extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("extra-1.dist-info/RECORD", "")
    write("patch.yaml", "spec: {containers: [{env: [{name: PATCHED, value: 'yes'}]}]}")
    write(
        "look.py",
        """
        import json, os, pathlib, extra, torch
        torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        pathlib.Path.home().joinpath("cache").touch()
        pathlib.Path("/data/seen").touch()
        shm = [line.split()[2] for line in open("/proc/mounts") if " /dev/shm " in line]
        names = "WORLD_SIZE PATCHED TEXT HUB_TOKEN MY_KEY".split()
        print(json.dumps([os.getuid(), torch.get_num_threads(), extra.ANSWER, shm[-1],
                          *(os.environ[name] for name in names), len(os.environ["MY_KEY"])]))
        """,
    )
    site.profile(registry="mirror.test/site", claims=["data:/data"], cluster_secrets="hub")
    monkeypatch.setenv("MY_KEY", "from-the-laptop")
    flags = "--cpu 2 --memory 2Gi --pod-patch patch.yaml --secret MY_KEY --toleration spot"
    output = cli(
        *("run", "look.py", "--on", "k8s", *flags.split(), "--env", "TEXT=$(HOME) $$ `x`"),
        *("--pip", "extra-1-py3-none-any.whl", "--node-selector", "kubernetes.io/os=linux"),
    )
    expected = [1000, 1, 42, "tmpfs", "2", "yes", "$(HOME) $$ `x`", "********", "********", 15]
    assert f"[rank 1] {json.dumps(expected)}" in output
    jobs = site.items("jobs")
    images = {c["image"] for job in jobs for c in job["spec"]["template"]["spec"]["containers"]}
    assert images == {f"mirror.test/site/{IMAGE}"}
    assert "from-the-laptop" not in json.dumps(jobs)


@pytest.mark.parametrize("how", ["made", "named", "found out"])
@pytest.mark.thorough
def test_a_claim_for_one_node_serves_one_node(how, cli, site):
    if how == "named":
        site.claim("disk", "ReadWriteOnce")
        site.profile(store="claim://disk/mine")
    elif os.environ.get("TEST_THROWAWAY"):
        name = site.namespace
        maker = "ebs.csi.aws.com" if how == "made" else "kubernetes.io/no-provisioner"
        site.create("StorageClass", name, "storage.k8s.io/v1", provisioner=maker)
        disk = {"hostPath": {"path": f"/var/lib/{name}"}, "accessModes": ["ReadWriteOnce"]}
        node = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["node-1"]}
        disk["nodeAffinity"] = {"required": {"nodeSelectorTerms": [{"matchExpressions": [node]}]}}
        site.create(
            "PersistentVolume",
            name,
            spec={**disk, "storageClassName": name, "capacity": {"storage": "1Ti"}},
        )
        site.profile(storage_class=name)
    else:
        pytest.skip("it adds a storage class")
    refusal = cli(*trainee("--on k8s --nodes 2"), status=2)
    assert ("ReadWriteMany, the claim" if how == "found out" else "ReadWriteOnce") in refusal
    assert "--store s3://" in refusal

    cli(*trainee("--on k8s --detach", mishaps=[["wait", 0, 7]]))
    following = cli.start("logs", "t", "-f")
    wait_for(lambda: "mishap wait" in following.output)
    assert not site.names("jobs", "paceline/helper")  # one would hold the disk on its own node
    assert "cannot serve 2 nodes" in cli("scale", "t", 2, status=2)
    site.kubectl("delete", "pods", "-l", "paceline/run")
    assert "validation at step 30" in following.finish()
    store = paceline.get_run("t").path.removesuffix("/runs/t")
    cli(*trainee(f"--on k8s --paused --store {store}", name="lodger"))
    cli("rm", "lodger")
    assert cli.json("checkpoints", "t")
    cli("rm", "t")
    wait_for(lambda: site.names("pvc", "") == (["disk"] if how == "named" else []), pause=0.5)
