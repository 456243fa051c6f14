"""Manifests run as local processes."""

import base64
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.cli import wait_for, write
from support.manifests import core, manifest, save, shell

import paceline
from paceline.backends.host.sandbox import bubblewrap

CLAIM = {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "kept"}}]}
AT_DATA = {"volumeMounts": [{"name": "v", "mountPath": "/paceline-data"}]}


@pytest.fixture(params=["bubblewrap", pytest.param("rewritten paths", marks=pytest.mark.thorough)])
def both_ways(request, monkeypatch):
    if request.param != "bubblewrap":
        monkeypatch.setenv("PACELINE_NO_BUBBLEWRAP", "1")
    elif not bubblewrap():
        pytest.skip("bubblewrap is not available")


def alone(container, **options):
    return manifest(container, workers=0, **{"restart_policy": "Never", **options})


def conditions(cli):
    return [(c["type"], c["status"], c["message"]) for c in cli.json("describe", "j")["conditions"]]


def test_pods_get_kubeflows_environment_and_meet(cli, both_ways):
    script = """
        import os, sys, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        print(os.environ["HOSTNAME"], *sys.argv[1:], total.item())
        dist.barrier()
    """
    write("src/t.py", script)
    name = {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    container = {
        "name": "pytorch",
        "image": "i",
        "env": [name],
        "workingDir": "/paceline-code",
        "args": ["$(RANK)", "$$(RANK)", "$(NOT_SET)", "$(POD)", "--backend", "nccl"],
        "resources": {"limits": {"nvidia.com/gpu": 1}},
    }
    assert "--entrypoint" in cli("run", save(manifest(container)), status=2)
    entrypoint = ("--entrypoint", "/opt/conda/bin/python3.8 t.py")
    assert "Pass --mount FOLDER:/paceline-code" in cli("run", "job.yaml", *entrypoint, status=2)
    assert cli.json("ls") == []
    output = cli("run", "job.yaml", *entrypoint, "--mount", "src:/paceline-code")
    assert "[j-worker-0] j-worker-0 1 $(RANK) $(NOT_SET) j-worker-0 --backend gloo 3" in output
    assert "2 GPUs" in output
    assert conditions(cli) == [
        ("Created", True, "PyTorchJob j is created."),
        ("Running", False, "PyTorchJob j is running."),
        ("Succeeded", True, "PyTorchJob j is successfully completed."),
    ]
    assert [pod["phase"] for pod in cli.json("describe", "j")["pods"]] == ["Succeeded"] * 2


def test_a_batch_job_fills_a_claim_that_outlives_the_run(cli, both_ways, tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_HOME", str(tmp_path / "a store; $with 'odd' text"))
    pod = {
        "restartPolicy": "Never",
        "containers": [shell("echo x >> /paceline-data/f", "get", **AT_DATA)],
        **CLAIM,
    }
    download = {
        **core("Job", "download", spec={"template": {"spec": pod}}),
        "apiVersion": "batch/v1",
    }
    reader = shell('wc -l < "$IN/f"', env=[{"name": "IN", "value": "/paceline-data"}], **AT_DATA)
    assert "[j-master-0] 1" in cli("run", save(alone(reader, pod=CLAIM), download))
    cli("rm", "j")
    assert "[j-master-0] 2" in cli("run", "job.yaml")
    assert not Path("/paceline-data").exists()


@pytest.mark.skipif(not bubblewrap(), reason="bubblewrap is not available")
def test_with_bubblewrap_a_script_finds_hard_coded_paths_and_hosts(cli):
    script = """
        import os, socket
        open("/paceline-data/out", "w").write(socket.gethostname())
        print(socket.gethostbyname("j-master-0"), os.access("/etc/paceline/t.py", os.W_OK))
    """
    code = core("ConfigMap", "code", data={"t.py": Path(write("t.py", script)).read_text()})
    mounts = [*AT_DATA["volumeMounts"], {"name": "code", "mountPath": "/etc/paceline"}]
    volumes = [*CLAIM["volumes"], {"name": "code", "configMap": {"name": "code"}}]
    job = alone(shell("python /etc/paceline/t.py", volumeMounts=mounts), pod={"volumes": volumes})
    assert "] 127.0.0.1 False" in cli("run", save(code, job))
    assert Path(os.environ["PACELINE_HOME"], "claims/default/kept/out").read_text() == "j-master-0"
    assert not Path("/etc/paceline").exists()


def test_config_maps_and_secrets_feed_pods_and_secrets_are_stored_nowhere(
    cli, both_ways, monkeypatch
):
    settings = core("ConfigMap", "settings", data={"A": "from-map", "run.sh": "echo ran"})
    secret = core("Secret", "s", data={"B": base64.b64encode(b"first-hush").decode()})
    env = [
        {"name": "C", "value": "$(P_A)!"},
        {"name": "API_KEY", "value": "second-hush"},
        {"name": "D", "valueFrom": {"secretKeyRef": {"name": "elsewhere", "key": "k"}}},
        {
            "name": "E",
            "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu", "divisor": "1m"}},
        },
    ]
    container = shell(
        "/paceline-run.sh; echo $C $E ${#B} ${#API_KEY} ${#D} "
        "$B $API_KEY $D; cat /paceline-s/B; exit 1",
        env=env,
        envFrom=[
            {"prefix": "P_", "configMapRef": {"name": "settings"}},
            {"secretRef": {"name": "s"}},
        ],
        resources={"limits": {"cpu": "1500m"}},
        volumeMounts=[
            {"name": "m", "mountPath": "/paceline-run.sh", "subPath": "run.sh"},
            {"name": "s", "mountPath": "/paceline-s"},
        ],
    )
    volumes = [
        {"name": "m", "configMap": {"name": "settings", "defaultMode": 0o755}},
        {"name": "s", "secret": {"secretName": "s"}},
    ]
    save(settings, secret, alone(container, pod={"volumes": volumes}))
    save(secret, name="copy.yaml.bak")
    assert "pass --secret D" in cli("run", "job.yaml", status=2)
    monkeypatch.setenv("D", "third-hush")
    for words in (("run", "job.yaml", ".", "--secret", "D"), ("resume", "j")):
        output = cli(*words, status=1)
        assert "] ran\n[j-master-0] from-map! 1500 10 11 10 ******** ******** ********" in output
        assert "hush" not in output
    stored = [path for path in Path(os.environ["PACELINE_HOME"]).rglob("*") if path.is_file()]
    assert not [path for path in stored if b"-hush" in path.read_bytes()]
    assert [zipfile.ZipFile(path).namelist() for path in stored if path.suffix == ".zip"] == [[]]


def test_init_containers_run_in_order_and_a_sidecar_is_stopped_last(cli, both_ways):
    shared = {"volumeMounts": [{"name": "tmp", "mountPath": "/paceline-tmp"}]}
    sidecar = """
        trap 'echo sidecar saw $(cat /paceline-tmp/f); exit' TERM
        touch /paceline-tmp/up; sleep 999 & wait
    """
    init = [
        shell("echo one $RANK > /paceline-tmp/f", "first", **shared),
        shell(sidecar, "side", restartPolicy="Always", **shared),
        shell(
            "until [ -e /paceline-tmp/up ]; do sleep 0.01; done; echo two >> /paceline-tmp/f",
            "second",
            **shared,
        ),
    ]
    pod = {"initContainers": init, "volumes": [{"name": "tmp", "emptyDir": {}}]}
    job = alone(shell("echo main >> /paceline-tmp/f", **shared), pod=pod)
    containers = job["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["spec"]["containers"]
    containers.append({"name": "logger", "image": "fluent"})
    output = cli("run", save(job))
    assert "[j-master-0/side] sidecar saw one two main" in output
    assert "container logger" in output


@pytest.mark.parametrize(
    ("policy", "code", "seen"), [("OnFailure", 1, "kept"), ("ExitCode", 130, "empty")]
)
def test_a_restart_in_place_keeps_an_empty_dir_and_a_new_pod_does_not(policy, code, seen, cli):
    script = (
        "if [ -e failed ]; then [ -e /paceline-tmp/f ] && echo kept || echo empty; "
        f"else touch failed /paceline-tmp/f; exit {code}; fi"
    )
    container = shell(script, volumeMounts=[{"name": "tmp", "mountPath": "/paceline-tmp"}])
    job = alone(container, restart_policy=policy, pod={"volumes": [{"name": "tmp"}]})
    assert f"[j-master-0] {seen}" in cli("run", save(job))
    described = cli.json("describe", "j")
    assert (described["restarts"], described["cause"]["exit_code"]) == (1, code)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"restart_policy": "Never"}, "PyTorchJob j is failed because 1 Worker replica(s) failed."),
        ({"restart_policy": "ExitCode"}, 'job "j" is failing because "Worker" replica(s) failed.'),
        ({"runPolicy": {"backoffLimit": 1}}, "reached the specified backoff limit"),
        ({"runPolicy": {"activeDeadlineSeconds": 2}}, "active longer than specified deadline"),
    ],
)
def test_a_failed_job_says_why_and_stops_its_other_pods(options, message, cli):
    script = "[ $RANK = 0 ] && exec sleep 999; cat /paceline-absent/x.txt; exit 3"
    output = cli("run", save(manifest(shell(script), **options)), status=1)
    assert "cause: pod j-worker-0 exited with status 3" in output
    assert "--mount FOLDER:/paceline-absent" in output
    assert conditions(cli)[-1][0] == "Failed"
    assert message in conditions(cli)[-1][2]


def test_a_worker_that_fails_after_the_master_has_succeeded_draws_a_warning(cli):
    script = """
        [ $RANK = 0 ] && exit
        until python -m paceline describe j | grep -q successfully; do sleep 0.1; done; exit 1
    """
    output = cli("run", save(manifest(shell(script), restart_policy="Never")))
    assert "succeeded by Kubeflow's rule, but pod j-worker-0 exited with status 1" in output


def test_a_suspended_job_waits_and_stop_honours_the_grace_period(cli, both_ways):
    container = shell("trap 'echo got TERM' TERM; touch up; while true; do sleep 0.05; done")
    job = alone(container, pod={"terminationGracePeriodSeconds": 1}, runPolicy={"suspend": True})
    assert "j is Suspended" in cli("run", save(job), status=1)
    assert not Path("up").exists()
    cli("resume", "j", "--detach")
    wait_for(Path("up").exists)
    assert "j is Suspended" in cli("stop", "j")
    assert "[j-master-0] got TERM" in cli("logs", "j")


def test_a_suspended_job_is_at_rest_when_submit_returns(cli):
    run = paceline.submit(save(alone(shell("true"), runPolicy={"suspend": True})))
    assert run.status().state == "Suspended"
    run.resume()
    assert run.wait().state == "Succeeded"


def test_a_resume_takes_a_manifest_that_has_been_mended(cli):
    cli("run", save(alone(shell("exit 3"))), status=1)
    save(alone(shell("true")))
    assert "has changed" in cli("resume", "j")


def test_an_elastic_job_scales(cli):
    policy = {"minReplicas": 1, "maxReplicas": 3}
    container = shell("touch $HOSTNAME; exec sleep 999")
    run = paceline.submit(save(manifest(container, master=False, workers=2, elasticPolicy=policy)))
    for nodes in (3, 1):
        run.scale(nodes)
        wait_for(lambda n=nodes: [pod.phase for pod in run.status().pods] == ["Running"] * n)
    assert run.stop().state == "Suspended"


@pytest.mark.thorough
def test_etcd_and_auto_are_adapted_for_torchrun(cli, both_ways):
    script = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        print("of", dist.get_world_size())
        dist.barrier()
    """
    container = {**shell(""), "command": ["/usr/local/bin/torchrun", write("t.py", script)]}
    policy = {"rdzvBackend": "etcd", "rdzvHost": "localhost", "rdzvPort": 9}
    output = cli("run", save(manifest(container, master=False, workers=2, elasticPolicy=policy)))
    assert output.count("] of 2") == 2
    assert "in place of etcd" in output
    assert "nprocPerNode auto" in output


def test_two_runs_of_one_manifest_get_different_ports(cli):
    save(
        alone(
            shell(
                "touch port-$MASTER_PORT; until [ $(ls port-* | wc -l) = 2 ]; do sleep 0.02; done"
            )
        )
    )
    for command in [cli.start("run", "job.yaml") for _ in range(2)]:
        command.finish()
    assert not Path("port-23456").exists()


def test_pip_and_apt_in_a_pod_leave_this_machine_alone(cli):
    with zipfile.ZipFile("pod_only-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("pod_only.py", "print('imported')")
        wheel.writestr(
            "pod_only-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: pod-only\nVersion: 1"
        )
        wheel.writestr("pod_only-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("pod_only-1.dist-info/RECORD", "")
    pip = Path(sys.executable).with_name("pip")
    install = f"{pip} install --no-index --disable-pip-version-check *.whl"
    output = cli(
        "run",
        save(
            alone(
                shell(
                    f"apt-get --version && {install} && "
                    "conda run -n base python -c 'import pod_only, numpy'"
                )
            )
        ),
    )
    assert "] imported" in output
    assert "skipped apt-get" in output
    assert subprocess.run([sys.executable, "-c", "import pod_only"], check=False).returncode == 1


def test_nothing_outlives_a_killed_command(cli, both_ways):
    command = cli.start("run", save(alone(shell("setsid sleep 999 & touch up; sleep 999"))))
    wait_for(Path("up").exists)
    command.process.kill()
    command.process.wait()
    cli.wait_until_no_process_is_left()
    assert [run["state"] for run in cli.json("ls")] == ["Failed"]
