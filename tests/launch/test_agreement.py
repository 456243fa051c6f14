"""How launchers agree on who is in an attempt and how it has ended."""

import random

import pytest
from support.launchers import FakeRanks, FakeTCPStore, Inline, Job

from paceline.job.plan import EXIT_DONE, EXIT_FAILED, EXIT_REPLACE_ME
from paceline.launch import attempt, link, watchdog
from paceline.store.attempts import Outcome


@pytest.fixture
def new_job(tmp_path, monkeypatch):
    monkeypatch.setattr(attempt, "Ranks", FakeRanks)
    monkeypatch.setattr(attempt, "Background", Inline)
    monkeypatch.setattr(attempt, "ResourceSampler", lambda: lambda rank_pids: None)
    monkeypatch.setattr(link, "Background", Inline)
    monkeypatch.setattr(link, "open_tcp_store", FakeTCPStore)
    monkeypatch.setattr(watchdog, "process_usage", lambda leaders: None)
    jobs = []

    def make(nodes, **options):
        jobs.append(Job(tmp_path, nodes, **options))
        return jobs[-1]

    yield make
    for pod in (pod for job in jobs for pod in job.pods):
        pod.cut_power()


@pytest.fixture
def job(new_job):
    """Three pods that train in their first attempt."""
    job = new_job(3)
    job.add_pods(0, 1, 2)
    job.run_until_training(1)
    job.run_for(1)
    return job


def test_an_attempt_waits_for_every_node_and_ranks_follow_the_pods_indexes(new_job):
    job = new_job(3, nproc=2)
    job.add_pods(2, 0)
    job.run_for(10)
    assert job.attempts == []
    job.add_pods(1)
    assert job.run_until_training(1) == ["pod-0", "pod-1", "pod-2"]
    assert [[rank.number for rank in pod.ranks.all] for pod in job.pods] == [[4, 5], [0, 1], [2, 3]]
    assert [pod.index for pod in job.pods if pod.ranks.hosts_tcp_store] == [0]
    assert (job.finish(), job.outcomes) == ([EXIT_DONE] * 3, [Outcome.SUCCEEDED])


def test_a_pod_beyond_the_jobs_size_neither_joins_nor_disturbs(new_job):
    job = new_job(2)
    *_, spare = job.add_pods(0, 1, 2)
    assert job.run_until_training(1) == ["pod-0", "pod-1"]
    job.run_for(10)
    assert (job.finish(), job.outcomes) == ([EXIT_DONE] * 3, [Outcome.SUCCEEDED])
    assert spare.ranks is None


def test_an_elastic_job_waits_briefly_for_all_its_nodes(new_job):
    job = new_job(3, min_nodes=2)
    job.add_pods(0, 1)
    job.run_for(4)
    job.add_pods(2)
    assert job.run_until_training(1) == ["pod-0", "pod-1", "pod-2"]


def test_a_late_joiner_makes_the_others_save_and_spends_no_restart(new_job):
    job = new_job(3, min_nodes=2, max_restarts=0)
    early = job.add_pods(1, 2)
    assert job.run_until_training(1) == ["pod-1", "pod-2"]
    ranks = [rank for pod in early for rank in pod.ranks.all]
    job.add_pods(0)
    assert job.run_until_training(2) == ["pod-0", "pod-1", "pod-2"]
    assert [(rank.signalled, rank.killed) for rank in ranks] == [(True, False)] * 2
    assert (job.finish(), job.outcomes) == ([EXIT_DONE] * 3, [Outcome.RESIZED, Outcome.SUCCEEDED])


@pytest.mark.parametrize("index", [0, 2])
def test_a_silent_pod_is_noticed_in_seconds_and_lost_when_its_lease_expires(job, index):
    job.pods[index].cut_power()
    others = [pod for pod in job.pods if pod.index != index]
    job.run_for(5)
    assert all(pod.ranks.are_running for pod in others)
    job.run_for(3)
    assert not any(pod.ranks.are_running for pod in others)
    job.run_for(25)
    assert job.outcomes == [None]
    job.run_for(15)
    end = job.attempts[0].end
    assert (end.outcome, end.is_final) == (Outcome.FAILED, False)
    assert (end.cause.kind, end.cause.lost_pods) == ("pod", [f"pod-{index}"])
    assert end.cause.message == f"pod pod-{index} was lost at step {end.step}"
    job.add_pods(index)
    assert job.run_until_training(2) == ["pod-0", "pod-1", "pod-2"]


def test_an_elastic_job_goes_on_without_the_pods_that_it_has_lost(new_job):
    job = new_job(3, min_nodes=1)
    first, second, _ = job.add_pods(0, 1, 2)
    job.run_until_training(1)
    job.run_for(1)
    first.cut_power(), second.cut_power()
    job.run_for(50)
    assert job.run_until_training(2) == ["pod-2"]
    assert job.attempts[0].end.cause.lost_pods == ["pod-0", "pod-1"]


def test_a_replacement_shows_at_once_that_the_pod_of_its_name_is_lost(job):
    job.pods[1].cut_power()
    lost_at = job.now
    job.add_pods(1)
    job.run_until_training(2)
    assert job.now - lost_at < 15
    assert job.attempts[0].end.cause.lost_pods == ["pod-1"]


def test_a_death_that_a_supervisor_reports_needs_no_lease_and_keeps_its_reason(job):
    job.pods[1].cut_power()
    job.run.report_dead_pod(1, 1, "pod pod-1 was killed by SIGKILL")
    job.run_for(5)
    cause = job.attempts[0].end.cause
    assert cause.message.startswith("pod pod-1 was killed by SIGKILL")
    assert cause.lost_pods == []


def test_a_preempted_pod_has_every_rank_save_and_asks_to_be_replaced(job):
    job.pods[1].node.must_leave = True
    job.run_for(5)
    assert all(rank.signalled and not rank.killed for pod in job.pods for rank in pod.ranks.all)
    job.add_pods(1)
    job.run_until_training(2)
    assert job.finish() == [EXIT_DONE, EXIT_REPLACE_ME, EXIT_DONE, EXIT_DONE]
    assert job.outcomes == [Outcome.PREEMPTED, Outcome.SUCCEEDED]


def test_one_failed_rank_gives_every_pod_the_same_outcome_and_it_is_told_once(new_job, capsys):
    job = new_job(3, max_restarts=1)
    job.add_pods(0, 1, 2)
    for number, culprit in enumerate(job.pods[1:], start=1):
        job.run_until_training(number)
        culprit.ranks.all[0].process.exit(-11)
    job.run_for(10)
    assert [pod.exit_status for pod in job.pods] == [EXIT_FAILED] * 3
    ends = [(each.end.cause.rank, each.end.gave_up) for each in job.attempts]
    assert ends == [(1, None), (2, "it has used up --max-restarts 1")]
    assert capsys.readouterr().out.count("restart 1 of 1") == 1


def test_training_outlasts_an_outage_and_the_first_pod_back_blames_nobody(job):
    for pod in job.pods:
        pod.store.go_down()
    job.run_for(120)
    for pod in job.pods:
        pod.store.come_back()
        job.run_for(8)
    assert all(pod.ranks.are_running for pod in job.pods)
    assert (job.finish(), job.outcomes) == ([EXIT_DONE] * 3, [Outcome.SUCCEEDED])


def test_ranks_that_finish_during_an_outage_succeed_after_it(job):
    for pod in job.pods:
        pod.store.go_down()
    job.is_trained = True
    job.run_for(300)
    assert job.outcomes == [None]
    for pod in job.pods:
        pod.store.come_back()
    assert (job.finish(), job.outcomes) == ([EXIT_DONE] * 3, [Outcome.SUCCEEDED])


def test_a_launcher_that_cannot_report_gives_up_after_an_hour(new_job):
    job = new_job(1)
    (pod,) = job.add_pods(0)
    job.run_until_training(1)
    pod.store.go_down()
    job.is_trained = True
    job.run_for(3590)
    with pytest.raises(ConnectionError):
        job.run_for(20)


@pytest.mark.parametrize("index", [0, 2])
def test_a_pod_that_only_cannot_reach_the_store_trains_on(job, index):
    job.pods[index].store.go_down()
    job.run_for(120)
    job.pods[index].store.come_back()
    assert (job.finish(), job.outcomes) == ([EXIT_DONE] * 3, [Outcome.SUCCEEDED])


@pytest.mark.parametrize("index", [0, 2])
def test_a_pod_that_hears_nobody_takes_nobody_for_dead(job, index):
    job.pods[index].is_cut_off = True
    job.run_until(lambda: job.attempts[0].end)
    assert job.attempts[0].end.cause.lost_pods == []
    assert "lost contact with pod" in job.attempts[0].end.cause.message
    job.pods[index].is_cut_off = False
    assert job.run_until_training(2) == ["pod-0", "pod-1", "pod-2"]


@pytest.mark.parametrize("index", [0, 2])
def test_a_pod_that_was_cut_off_from_all_accepts_the_end_that_the_others_decided(job, index):
    cut_off = job.pods[index]
    cut_off.store.go_down()
    cut_off.is_cut_off = True
    job.run_for(9)
    assert not cut_off.ranks.are_running
    job.run_for(45)
    end = job.attempts[0].end
    assert end.cause.lost_pods == [f"pod-{index}"]
    cut_off.store.come_back()
    cut_off.is_cut_off = False
    assert job.run_until_training(2) == ["pod-0", "pod-1", "pod-2"]
    assert (job.finish(), job.attempts[0].end) == ([EXIT_DONE] * 3, end)


def test_a_preemption_during_an_outage_reaches_every_rank_and_spends_no_restart(job):
    for pod in job.pods:
        pod.store.go_down()
    job.pods[1].node.must_leave = True
    job.run_for(4)
    assert all(rank.signalled and not rank.killed for pod in job.pods for rank in pod.ranks.all)
    job.run_for(100)
    for pod in job.pods:
        pod.store.come_back()
        job.run_for(10)
    assert job.outcomes == [Outcome.PREEMPTED]


@pytest.mark.parametrize("nodes", [8, 32])
def test_a_node_asks_the_store_less_than_once_a_second_whether_it_waits_or_trains(new_job, nodes):
    job = new_job(nodes)

    def rate():
        before = sum(pod.store.requests for pod in job.pods)
        job.run_for(20)
        return (sum(pod.store.requests for pod in job.pods) - before) / 20 / nodes

    job.add_pods(*range(nodes - 1))
    job.run_for(20)
    assert rate() < 1
    job.add_pods(nodes - 1)
    job.run_until_training(1)
    assert rate() < 0.4


def test_a_start_whose_reply_is_lost_is_still_the_one_start(new_job):
    job = new_job(2)
    first, _ = job.add_pods(0, 1)
    first.store.loses_reply = lambda path: path.endswith("start.json")
    job.run_until_training(1)
    assert first.ranks.hosts_tcp_store
    assert (job.finish(), job.outcomes) == ([EXIT_DONE] * 2, [Outcome.SUCCEEDED])


@pytest.mark.parametrize("seed", range(8))
def test_a_store_that_drops_requests_changes_no_outcome(new_job, seed):
    job, chance = new_job(3), random.Random(seed)
    for pod in job.add_pods(0, 1, 2):
        pod.store.refuses = pod.store.loses_reply = lambda path: chance.random() < 0.05
    job.run_until_training(1)
    job.run_for(10)
    assert (job.finish(), job.outcomes) == ([EXIT_DONE] * 3, [Outcome.SUCCEEDED])


def test_a_pod_leaves_a_machine_that_is_the_first_cause_for_the_second_time(job):
    for number, index in enumerate((1, 2, 1), start=1):
        job.run_until_training(number)
        assert all(pod.is_running for pod in job.pods)
        job.pods[index].ranks.all[0].process.exit(-11)
    job.run_until(lambda: not job.pods[1].is_running)
    ends = [(each.end.node, each.end.leaves_node) for each in job.attempts]
    assert ends == [("n1", False), ("n2", False), ("n1", True)]
    job.add_pods(1)  # there may be no other machine, and then it stays
    job.run_until_training(4)
    assert job.finish() == [EXIT_DONE, EXIT_REPLACE_ME, EXIT_DONE, EXIT_DONE]
