"""The work queue, the informer and the Lease, with a fake clock."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.manifests import core

from paceline.errors import Unreachable
from paceline.kubeflow.api_objects import name_of
from paceline.operator.controller import WorkQueue
from paceline.operator.informer import Informer
from paceline.operator.service import Lease

A, B = ("default", "a"), ("default", "b")


def drain(queue):
    return list(iter(queue.poll, None))


def test_the_queue_holds_a_job_once_and_keeps_the_order(clock):
    queue = WorkQueue(clock)
    for key in (B, A, B):
        queue.add(key)
    assert drain(queue) == [B, A]


def test_a_job_that_changes_during_its_pass_waits_for_that_pass_to_end(clock):
    queue = WorkQueue(clock)
    queue.add(A)
    assert queue.take() == A
    queue.add(A)
    assert queue.poll() is None
    with ThreadPoolExecutor() as workers:
        taken = workers.submit(queue.take)
        queue.done(A, None)
        assert taken.result() == A


def test_only_the_earliest_timer_of_a_job_fires(clock):
    queue, fired = WorkQueue(clock), []
    for key, seconds in ((A, 3), (A, 2), (A, 4), (B, 1), (B, None)):
        queue.done(key, seconds)
    for _ in range(4):
        clock.now += 1
        fired.append(drain(queue))
        queue.done(A, 10)
    assert fired == [[], [A], [], []]


def informer_of(kube, on_change):
    return Informer(kube.cluster(), "ConfigMap", "", name_of, lambda each: each["data"], on_change)


def test_an_informer_lists_every_page_and_notices_what_has_gone(kube):
    for index in range(101):
        kube.add(core("ConfigMap", f"m{index}", data=index))
    changed = []
    informer = informer_of(kube, changed.append)
    informer.relist()
    assert (len(changed), informer.of_job(("default", "m99"))) == (101, {"m99": 99})
    kube.remove("ConfigMap", "m99")
    informer.relist()
    assert (changed.count(("default", "m99")), informer.of_job(("default", "m99"))) == (2, {})


def test_a_watch_reports_what_matters_and_never_undoes_our_own_write(kube):
    changed = []

    def on_change(key):
        changed.append((key, informer.of_job(key)))
        if len(changed) == 3:
            kube.expire_watches()

    informer = informer_of(kube, on_change)
    informer.relist()
    kube.add(core("ConfigMap", "a", data="old"))
    informer.record_write(kube.change("ConfigMap", "a", {"data": "ours"}))
    kube.add(core("ConfigMap", "b", data=1))
    kube.change("ConfigMap", "b", {"metadata": {"labels": {"not": "cached"}}})
    kube.change("ConfigMap", "b", {"data": 2})
    kube.remove("ConfigMap", "b")
    informer.watch()
    assert changed == [(B, {"b": 1}), (B, {"b": 2}), (B, {})]
    assert informer.of_job(A) == {"a": "ours"}


@pytest.fixture
def leases(kube, clock):
    """The first leads, and the second has seen that."""
    both = [Lease(kube.cluster(), "lease", name, clock) for name in ("first", "second")]
    for lease in both:
        lease.acquire_or_renew()
    return both


def test_a_leader_that_renews_keeps_its_lease(leases, clock):
    for _ in range(4):
        clock.now += 9
        for lease in leases:
            lease.acquire_or_renew()
        assert [lease.is_held for lease in leases] == [True, False]


def test_a_leader_that_cannot_renew_stops_before_another_takes_over(leases, kube, clock):
    first, second = leases
    kube.fail("update", "Lease")
    with pytest.raises(Unreachable):
        first.acquire_or_renew()
    for seconds, held in ((9, (True, False)), (2, (False, False)), (5, (False, True))):
        clock.now += seconds
        second.acquire_or_renew()
        assert (first.is_held, second.is_held) == held
    first.acquire_or_renew()
    spec = kube.get("Lease", "lease")["spec"]
    assert (first.is_held, spec["holderIdentity"], spec["leaseTransitions"]) == (False, "second", 1)


def test_a_lease_is_free_at_once_when_its_holder_releases_it(leases):
    first, second = leases
    for releasing, held in ((second, (True, False)), (first, (False, True))):
        releasing.release()
        second.acquire_or_renew()
        assert (first.is_held, second.is_held) == held
