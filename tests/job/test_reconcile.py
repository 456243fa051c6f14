"""`reconcile` against a simulated cluster, with a fake clock."""

import dataclasses
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.cli import write
from support.manifests import manifest, pytorchjob

from paceline.client import render
from paceline.job.status import State, holds, is_finished
from paceline.kubeflow.model import PyTorchJob
from paceline.kubeflow.pods import pods
from paceline.kubeflow.reconcile import (
    CreatePod,
    DeleteJob,
    DeletePod,
    JobStatus,
    PodPhase,
    ReplicaCounts,
    SeenPod,
    StopPod,
    reconcile,
)
from paceline.operator.state import read_status, written_status


class Cluster:
    def __init__(self, job):
        self.job, self.status, self.pods, self.now = job, JobStatus(), {}, 0.0
        self.created = []
        self._uids = map(str, itertools.count())

    def step(self, seconds=0.0):
        self.now += seconds
        decision = reconcile(self.job, self.status, list(self.pods.values()), self.now)
        self.status = decision.status
        for action in decision.actions:
            if isinstance(action, CreatePod):
                name = action.pod.name
                assert name not in self.pods
                self.pods[name] = SeenPod(name, next(self._uids), PodPhase.RUNNING, self.now)
                self.created.append(name)
            elif isinstance(action, StopPod):
                self.exit(action.name, 143)
            elif isinstance(action, DeletePod):
                del self.pods[action.name]
        return decision.actions

    def settle(self):
        for _ in range(4):
            self.step(seconds=60)
        assert self.step() == []
        return self

    def exit(self, name, code):
        phase = PodPhase.FAILED if code else PodPhase.SUCCEEDED
        self.pods[name] = dataclasses.replace(self.pods[name], phase=phase, exit_code=code)
        return self

    @property
    def state(self):
        return self.status.conditions[-1].type


def launcher_job(nodes=1, suspended=False, **options):
    """Return the PyTorchJob that a script is sent as."""
    objects = render(write("t.py", ""), to="pytorchjob", name="j", nodes=nodes, **options).objects
    objects[-1]["spec"]["runPolicy"]["suspend"] = suspended
    return PyTorchJob.model_validate(objects[-1])


jobs = st.builds(
    pytorchjob,
    master=st.booleans(),
    workers=st.integers(1, 3),
    restart_policy=st.sampled_from(["Never", "OnFailure", "ExitCode"]),
    runPolicy=st.fixed_dictionaries({"backoffLimit": st.none() | st.integers(0, 4)}),
)
events = st.lists(st.tuples(st.integers(0, 3), st.sampled_from([0, 1, 137, 143]), st.floats(0, 40)))


def play(cluster, events):
    for index, code, seconds in events:
        live = sorted(name for name, pod in cluster.pods.items() if pod.is_live)
        if live:
            cluster.exit(live[index % len(live)], code)
        yield
        cluster.step(seconds)


@given(jobs, events)
def test_a_job_ends_at_most_once_and_then_has_no_live_pod(job, events):
    cluster, final = Cluster(job), None
    for _ in play(cluster, events):
        conditions = cluster.status.conditions
        assert not (holds(conditions, State.SUCCEEDED) and holds(conditions, State.FAILED))
        assert not (holds(conditions, State.RUNNING) and holds(conditions, State.RESTARTING))
        assert (cluster.status.completion_time is not None) == is_finished(conditions)
        if is_finished(conditions):
            final = final or cluster.status
            assert cluster.status == final
            assert cluster.state in (State.SUCCEEDED, State.FAILED)
            assert not any(pod.is_live for pod in cluster.pods.values())


@given(jobs, events)
def test_a_pass_can_be_repeated_and_the_order_of_pods_does_not_matter(job, events):
    cluster = Cluster(job)
    for _ in play(cluster, events):
        seen = list(cluster.pods.values())
        first = reconcile(job, cluster.status, seen, cluster.now)
        assert reconcile(job, first.status, seen, cluster.now) == first
        assert reconcile(job, cluster.status, seen[::-1], cluster.now) == first


@given(jobs, events)
def test_an_unfinished_job_settles_on_exactly_its_pods(job, events):
    cluster = Cluster(job)
    list(play(cluster, events))
    if not is_finished(cluster.settle().status.conditions):
        assert sorted(cluster.pods) == [pod.name for pod in pods(job)]
        assert PodPhase.FAILED not in {pod.phase for pod in cluster.pods.values()}


@given(jobs, events)
def test_no_more_pods_are_replaced_than_the_limit_allows(job, events):
    cluster, limit = Cluster(job), job.spec.run_policy.backoff_limit
    list(play(cluster, events))
    if limit is not None:
        assert len(cluster.created) - len(pods(job)) < max(limit, 1)


def test_a_pod_that_keeps_failing_is_replaced_ever_later():
    cluster, waits = Cluster(pytorchjob(workers=0, restart_policy="ExitCode")), []
    cluster.step()
    for _ in range(4):
        failed_at = cluster.now
        cluster.exit("j-master-0", 137).step()
        cluster.step()
        while not cluster.pods:
            cluster.step(seconds=0.5)
        waits.append(cluster.now - failed_at)
    assert waits == [0, 1, 2, 4]


def test_a_manifest_succeeds_with_its_master_and_a_composed_job_only_with_every_pod():
    manifest = Cluster(pytorchjob(workers=1)).settle()
    assert manifest.exit("j-master-0", 0).settle().state is State.SUCCEEDED
    ours = Cluster(launcher_job(nodes=2)).settle()
    assert ours.exit("j-worker-0", 0).settle().state is State.RUNNING
    assert ours.exit("j-worker-1", 1).settle().state is State.FAILED


def test_a_composed_job_is_preempted_any_number_of_times():
    cluster = Cluster(launcher_job(max_restarts=0))
    for _ in range(50):
        cluster.step()
        cluster.exit("j-worker-0", 143).step()
    assert cluster.settle().state is State.RUNNING


def test_suspending_deletes_the_pods_and_resuming_brings_them_back():
    cluster = Cluster(launcher_job(nodes=2)).settle()
    cluster.job = launcher_job(nodes=2, suspended=True)
    assert (cluster.settle().state, cluster.pods) == (State.SUSPENDED, {})
    cluster.job = launcher_job(nodes=2)
    assert (cluster.settle().state, len(cluster.pods)) == (State.RUNNING, 2)


def test_a_pod_that_is_scaled_away_cannot_fail_the_job():
    cluster = Cluster(launcher_job(nodes=2)).settle()
    cluster.job = launcher_job(nodes=1)
    assert cluster.exit("j-worker-1", 1).settle().state is State.RUNNING
    assert list(cluster.pods) == ["j-worker-0"]


def test_any_one_worker_completes_an_elastic_job():
    cluster = Cluster(pytorchjob(master=False, workers=2, elasticPolicy={})).settle()
    assert cluster.exit("j-worker-1", 0).settle().state is State.SUCCEEDED
    assert cluster.status.conditions[-1].message == "PyTorchJob default/j successfully completed."


def test_the_deadline_counts_from_the_latest_resume():
    def job(suspend):
        return pytorchjob(runPolicy={"activeDeadlineSeconds": 10, "suspend": suspend})

    cluster = Cluster(job(suspend=False))
    cluster.step()
    cluster.job = job(suspend=True)
    cluster.step(seconds=100)
    cluster.job = job(suspend=False)
    for seconds in (0, 9):
        cluster.step(seconds)
    assert cluster.state is State.RUNNING
    cluster.step(seconds=1)
    assert "longer than specified deadline" in cluster.status.conditions[-1].message


def together(**options):
    data = manifest(master=False, workers=3, **options)
    data["metadata"]["annotations"] = {"paceline/restart-together": "true"}
    return PyTorchJob.model_validate(data)


def test_on_request_one_failure_replaces_every_pod_and_counts_once():
    cluster = Cluster(together(runPolicy={"backoffLimit": 2})).settle()
    before = {pod.uid for pod in cluster.pods.values()}
    cluster.exit("j-worker-0", 0).exit("j-worker-1", 1).exit("j-worker-2", 1).settle()
    assert not before & {pod.uid for pod in cluster.pods.values()}
    assert (cluster.state, cluster.status.past_failures) == (State.RUNNING, 1)


def test_no_pod_of_a_group_comes_back_while_an_old_one_is_left():
    job, old = together(), SeenPod("j-worker-0", "old", PodPhase.RUNNING, 0, stopping=True)
    assert reconcile(job, JobStatus(), [old], 0).actions == []


@pytest.mark.parametrize(("policy", "state"), [("Never", "Failed"), ("OnFailure", "Running")])
def test_a_running_pod_that_someone_deletes(policy, state):
    cluster = Cluster(pytorchjob(restart_policy=policy)).settle()
    pod = cluster.pods["j-worker-0"]
    cluster.pods[pod.name] = dataclasses.replace(pod, stopping=True, restarts=2)
    cluster.step()
    assert cluster.status.replicas[1] == ReplicaCounts("Worker", failed=1)
    del cluster.pods[pod.name]
    assert (cluster.settle().state, cluster.status.past_failures) == (state, 2)


def test_pods_that_a_suspension_deleted_do_not_fail_the_job_after_a_quick_resume():
    def job(suspend):
        return pytorchjob(restart_policy="Never", runPolicy={"suspend": suspend})

    cluster = Cluster(job(suspend=False)).settle()
    status = reconcile(job(suspend=True), cluster.status, list(cluster.pods.values()), 0).status
    assert [(c.type, c.status, c.reason) for c in status.conditions[1:]] == [
        ("Running", False, "PyTorchJobSuspended"),
        ("Suspended", True, "PyTorchJobSuspended"),
    ]
    leaving = [dataclasses.replace(pod, stopping=True) for pod in cluster.pods.values()]
    assert not reconcile(job(suspend=False), status, leaving, 1).status.is_finished


@pytest.mark.parametrize(
    ("policy", "actions"),
    [
        ("None", [StopPod("j-worker-0", 30)]),
        ("Running", [DeletePod("j-worker-0")]),
        ("zzz", [DeletePod("j-master-0"), DeletePod("j-worker-0")]),
    ],
)
def test_what_a_finished_job_leaves(policy, actions):
    job = pytorchjob(runPolicy={"cleanPodPolicy": policy, "ttlSecondsAfterFinished": 5})
    cluster = Cluster(job).settle().exit("j-master-0", 0)
    decision = reconcile(job, cluster.status, list(cluster.pods.values()), 1000)
    assert (decision.actions, decision.wake_at) == (actions, 1005)
    assert reconcile(job, decision.status, [], 1005).actions == [DeleteJob()]


@given(jobs, events)
def test_the_stored_status_loses_nothing(job, events):
    cluster = Cluster(job)
    cluster.now = 1000.0
    for _ in play(cluster, [(index, code, int(seconds)) for index, code, seconds in events]):
        stored = json.loads(json.dumps(written_status(cluster.status, "j")))
        assert read_status(stored) == cluster.status
