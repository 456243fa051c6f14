"""A job means the same to the operator as to the local backend. And what only the operator does."""

import contextlib
import json
from pathlib import Path

import psutil
import pytest
from support.manifests import save, shell
from support.operated import (
    AT_ONCE,
    SLEEP,
    apply,
    events_of,
    job,
    pods_of,
    status_of,
    until,
    until_state,
)
from support.site import IMAGE

import paceline

pytestmark = pytest.mark.usefixtures("operator")

MEMORY = {
    "container": {"volumeMounts": [{"name": "memory", "mountPath": "/paceline-memory"}]},
    "pod": {"volumes": [{"name": "memory", "persistentVolumeClaim": {"claimName": "memory"}}]},
}
STARTS = "f=/paceline-memory/$HOSTNAME; echo >> $f; n=$(wc -l < $f); "
WORKER_FAILS = f"[ $RANK = 0 ] || exit 3; {SLEEP}"
AFTER_THE_MASTER = {"annotations": {}, "elasticPolicy": {}}
CLEAN = {"runPolicy": {"cleanPodPolicy": "Running"}}
TOGETHER = {**AT_ONCE, "paceline/restart-together": "true"}
RAN = "Created Running:False"

# Each with its last conditions, and the end of the last one's message.
SCENARIOS = [
    (
        job("master", f"[ $RANK = 0 ] && exit; {SLEEP}", **CLEAN),
        f"{RAN} Succeeded",
        "is successfully completed.",
    ),
    (
        job("workers", "true", master=False, workers=2),
        f"{RAN} Succeeded",
        "/workers successfully completed.",
    ),
    (
        job(
            "any",
            f"[ $HOSTNAME = any-worker-1 ] && exit; {SLEEP}",
            master=False,
            workers=2,
            elasticPolicy={},
            **CLEAN,
        ),
        f"{RAN} Succeeded",
        "/any successfully completed.",
    ),
    (
        job("never", WORKER_FAILS, restart_policy="Never", **AFTER_THE_MASTER),
        f"{RAN} Failed",
        "1 Worker replica(s) failed.",
    ),
    (
        job("final", WORKER_FAILS, restart_policy="ExitCode", **AFTER_THE_MASTER),
        f"{RAN} Failed",
        '"Worker" replica(s) failed.',
    ),
    (
        job(
            "retry",
            f"{STARTS} [ $n = 2 ] || exit 130",
            workers=0,
            restart_policy="ExitCode",
            **MEMORY,
        ),
        f"{RAN} Succeeded",
        "is successfully completed.",
    ),
    (
        job("in-place", "exit 1", workers=0, runPolicy={"backoffLimit": 1}),
        f"{RAN} Failed",
        "backoff limit",
    ),
    (
        job(
            "replaced",
            "exit 130",
            workers=0,
            restart_policy="ExitCode",
            runPolicy={"backoffLimit": 2},
        ),
        "Created Restarting Failed",
        "backoff limit",
    ),
    (
        job(
            "init",
            workers=0,
            runPolicy={"backoffLimit": 1},
            pod={"initContainers": [{**shell("exit 1", "first"), "image": IMAGE}]},
        ),
        "Created Failed",
        "backoff limit",
    ),
    (
        job("deadline", workers=0, runPolicy={"activeDeadlineSeconds": 40}),
        f"{RAN} Failed",
        "specified deadline",
    ),
    (job("suspended", runPolicy={"suspend": True}), "Created Suspended", "is suspended."),
    (
        job(
            "together",
            f"{STARTS} [ $n = 2 ] && exit; [ $HOSTNAME = together-worker-0 ] && {{ {SLEEP}; }}; "
            "until [ -s /paceline-memory/together-worker-0 ]; do sleep 0.1; done; exit 1",
            master=False,
            workers=2,
            annotations=TOGETHER,
            **MEMORY,
        ),
        f"{RAN} Succeeded",
        "/together successfully completed.",
    ),
]


def test_each_scenario_gives_the_same_conditions_here_and_there(site):
    site.claim("memory")
    jobs = [
        {**j, "metadata": {**j["metadata"], "namespace": site.namespace}} for j, *_ in SCENARIOS
    ]
    runs = [paceline.submit(save(each, name=f"{index}.yaml")) for index, each in enumerate(jobs)]
    apply(site, *jobs)
    for run, (_, expected, ending) in zip(runs, SCENARIOS, strict=True):
        here = [(c.type, str(c.status), c.reason, c.message) for c in run.wait(200).conditions]
        status = until_state(site, run.name, expected.split()[-1])
        assert here == [
            (c["type"], c["status"], c["reason"], c["message"]) for c in status["conditions"]
        ]
        assert " ".join(f"{c[0]}:{c[1]}".removesuffix(":True") for c in here) == expected, run.name
        assert here[-1][3].endswith(ending)
        assert ("completionTime" in status) == (run.name != "suspended")

    # A finished job's work is stopped, and its logs stay.
    until(lambda: pods_of(site, "never")["never-master-0"]["status"]["phase"] == "Failed")
    assert site.kubectl("logs", "never-master-0") == "up\n"
    until(lambda: list(pods_of(site, "master")) == ["master-master-0"])
    until(lambda: site.names("services", "job-name=master") == ["master-master-0"])
    assert {
        ("Normal", "SuccessfulCreatePod", "Created pod: retry-master-0"),
        ("Normal", "SuccessfulCreateService", "Created service: retry-master-0"),
        ("Normal", "ExitedWithCode", f"Pod: {site.namespace}.retry-master-0 exited with code 130"),
        (
            "Warning",
            "PyTorchJobRestarting",
            "job retry is restarting because Master replica(s) failed.",
        ),
        ("Normal", "SuccessfulDeletePod", "Deleted pod: retry-master-0"),
        ("Normal", "PyTorchJobSucceeded", "PyTorchJob retry is successfully completed."),
    } <= events_of(site, "retry")


@pytest.mark.thorough
def test_scaling_suspending_and_the_time_to_live(site):
    metric = {
        "type": "Resource",
        "resource": {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 80}},
    }
    policy = {"minReplicas": 1, "maxReplicas": 3, "metrics": [metric]}
    ports = {
        "ports": [
            {"containerPort": 80},
            {"containerPort": 80},
            {"name": "mine", "containerPort": 23456},
        ]
    }
    exits_well = "trap 'exit 0' TERM; sleep 999 & wait"  # which must not complete the job
    apply(site, job("e", exits_well, ports, master=False, workers=2, elasticPolicy=policy))

    def size():
        scale = json.loads(
            site.kubectl("get", "pytorchjob", "e", "--subresource=scale", "-o", "json")
        )
        return scale["status"]["replicas"], len(pods_of(site, "e")), len(site.items("services"))

    def set_policy(**changes):
        site.kubectl(
            "patch",
            "pytorchjob",
            "e",
            "--type=merge",
            "-p",
            json.dumps({"spec": {"runPolicy": changes}}),
        )

    for replicas in (3, 1):
        site.kubectl("scale", "pytorchjob", "e", f"--replicas={replicas}")
        until(lambda n=replicas: size() == (n, n, n))
    assert status_of(site, "e")["conditions"][-1]["type"] == "Running"
    until(lambda: "AbleToScale True" in " ".join(site.kubectl("describe", "hpa", "e").split()))

    set_policy(suspend=True)
    until(lambda: size() == (0, 0, 0) and not site.items("hpa"))
    set_policy(suspend=False)
    assert "PyTorchJobResumed" in str(until_state(site, "e", "Running"))
    set_policy(activeDeadlineSeconds=1, ttlSecondsAfterFinished=3)
    until(lambda: not site.items("pytorchjobs,services,hpa") and not pods_of(site, "e"))


def test_a_bad_job_says_why_and_holds_up_no_other(site):
    apply(
        site,
        job("policy", restart_policy="Sometimes"),
        job("mount", container={"volumeMounts": [{"name": "absent", "mountPath": "/x"}]}),
        job("account", workers=0, pod={"serviceAccountName": "later"}),
        job("foreign", runPolicy={"managedBy": "kueue.x-k8s.io/multikueue"}),
        job("stuck", workers=0, pod={"nodeSelector": {"zone": "none"}, "restartPolicy": "Never"}),
        job("good", "true", workers=0, runPolicy={"cleanPodPolicy": "All"}),
        job("deleted", workers=0, restart_policy="Never"),
    )
    for name, state, words in (
        ("good", "Succeeded", "completed"),
        ("policy", "Failed", "restartPolicy is wrong"),
        ("mount", "Failed", 'Not found: "absent"'),
        ("account", "ReplicaFailure", 'serviceaccount "later" not found'),
    ):
        assert words in until_state(site, name, state)["conditions"][-1]["message"]
    site.kubectl("create", "serviceaccount", "later")
    assert "ReplicaFailure" not in str(until_state(site, "account", "Running"))
    apply(site, job("account", workers=0, pod={"serviceAccountName": "later", "dnsPolicy": "No"}))
    site.kubectl("delete", "pod", "account-master-0")
    until_state(site, "account", "ReplicaFailure")  # not Failed: it has work to lose
    until_state(site, "deleted", "Running")
    site.kubectl("delete", "pod", "deleted-master-0")
    until_state(site, "deleted", "Failed")
    assert (status_of(site, "foreign"), pods_of(site, "foreign"), pods_of(site, "good")) == (
        {},
        {},
        {},
    )
    assert {"Unschedulable", "SetPodTemplateRestartPolicy"} <= {
        e[1] for e in events_of(site, "stuck")
    }
    assert "Created" in site.kubectl("get", "pytorchjob", "stuck")


def test_the_crd_refuses_what_kubeflows_webhook_refuses(site):
    apply(site, job("j", runPolicy={"suspend": True, "schedulingPolicy": {"queue": "a"}}))
    twice = {"env": [{"name": "A"}, {"name": "A"}]}
    renamed = job("k")
    renamed["spec"]["pytorchReplicaSpecs"]["worker"] = renamed["spec"]["pytorchReplicaSpecs"].pop(
        "Worker"
    )
    for data, words in (
        (job("1st"), "must start with a letter"),
        (job("k" * 55), "up to 54"),
        (job("k", master=2), "replicas: 1"),
        (renamed, "Master or Worker"),
        (job("k", container={"name": "main"}), "with name pytorch"),
        (job("k", container={"image": ""}), "needs an image"),
        (job("k", container=twice), "Duplicate value"),
        (job("k", container={"comand": []}), "unknown field"),
        (job("k", workers=0, elasticPolicy={}), "needs a Worker"),
        (job("k", nprocPerNode="1", elasticPolicy={"nProcPerNode": 1}), "keep only nprocPerNode"),
        (job("k", nprocPerNode=2), "must be of type string"),
        (job("k", runPolicy={"managedBy": ""}), "Unsupported value"),
        (
            job("j", runPolicy={"managedBy": "kueue.x-k8s.io/multikueue"}),
            "managedBy cannot be changed",
        ),
        (job("j", runPolicy={"schedulingPolicy": {"queue": "b"}}), "queue cannot be changed"),
    ):
        with pytest.raises(AssertionError, match=words):
            apply(site, data)


@pytest.mark.thorough
def test_killed_again_and_again_it_duplicates_no_pod_and_forgets_no_failure(site):
    site.claim("memory")
    options = {"workers": 0, "restart_policy": "ExitCode", "runPolicy": {"backoffLimit": 3}}
    apply(site, job("loop", f"{STARTS} echo $n; exit 130", **options, **MEMORY))
    for failures in (1, 2):
        until(
            lambda n=failures: (
                status_of(site, "loop").get("paceline", {}).get("past_failures", 0) >= n
            )
        )
        (pod,) = site.items("pods", "app.kubernetes.io/name=paceline-operator")
        own = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
        for (
            process
        ) in psutil.process_iter():  # the throwaway cluster's containers are processes here
            with contextlib.suppress(OSError, psutil.Error):
                if own in Path(f"/proc/{process.pid}/cgroup").read_text():
                    process.kill()
    assert until_state(site, "loop", "Failed")["paceline"]["past_failures"] == 3
    assert site.kubectl("logs", "loop-master-0") == "3\n"
    (pod,) = site.items("pods", "app.kubernetes.io/name=paceline-operator")
    assert pod["status"]["containerStatuses"][0]["restartCount"] <= 2  # it came up each time
