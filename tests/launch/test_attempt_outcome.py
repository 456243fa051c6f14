"""How an attempt ends, from what its pods report."""

import pytest

from paceline.common.records import from_json
from paceline.launch.attempt_outcome import Evidence, decide
from paceline.launch.watchdog import find_stall
from paceline.store.attempts import (
    End,
    KillRequest,
    Outcome,
    PodActivity,
    PodReport,
    RankActivity,
    RankError,
    RankReport,
    SaveRequest,
    TimeoutKind,
)


def rank(number, exit_code=None, step=7, **more):
    return RankReport(number, "pod", step, exit_code, exited_at=10.0, **more)


def raised(number, time, step=7, **more):
    return rank(number, 1, step, error=RankError(time, "Error: x", "Traceback", "a.py:1", **more))


def end_of(*ranks, earlier=(), save=None, hung=None, lost=(), max_restarts=5):
    pods = [PodReport(list(ranks)), *(PodReport([], problem) for problem in lost)]
    evidence = Evidence(pods, save and SaveRequest(save), KillRequest(hung))
    return decide(evidence, earlier, max_restarts, now=0)


def test_the_first_cause_is_not_the_first_report():
    end = end_of(raised(0, time=1, is_consequence=True), raised(1, time=3), raised(3, time=2))
    assert (end.cause.rank, end.cause.traceback) == (3, "Traceback")
    assert [line[:11] for line in end.cause.consequences] == ["rank 1 then", "rank 0 lost"]


def test_a_failure_that_repeats_after_a_snapshot_gets_one_try_without_snapshots():
    first = end_of(raised(0, time=1))
    second = end_of(raised(0, time=2), rank(1, from_snapshot=True), earlier=[first])
    assert (first.drops_snapshots, second.drops_snapshots, second.gave_up) == (False, True, None)
    assert "twice" in end_of(raised(0, time=3), earlier=[first, second]).gave_up


def test_a_rank_that_leaves_early_is_named():
    end = end_of(rank(0, 0), raised(1, time=1, is_consequence=True))
    assert (end.outcome, end.cause.rank) == (Outcome.FAILED, 0)


def test_a_lost_pod_fails_the_attempt_though_the_others_finish():
    end = end_of(rank(0, 0), lost=["pod p was lost"])
    assert (end.outcome, end.cause.message) == (Outcome.FAILED, "pod p was lost at step 7")


def test_a_cause_that_was_stored_without_its_lost_pods_is_read():
    stored = {"time": 1.0, "outcome": "failed", "cause": {"kind": "pod", "message": "lost"}}
    assert from_json(End, stored).cause.lost_pods == []


@pytest.mark.parametrize("exit_code", [0, 1, 143, -15, -9])
def test_whatever_follows_a_request_to_save_is_no_success_and_no_failure(exit_code):
    end = end_of(rank(0, exit_code, signalled=True), save=Outcome.PREEMPTED, max_restarts=0)
    assert (end.outcome, end.is_final) == (Outcome.PREEMPTED, False)


def test_a_request_to_save_does_not_hide_an_earlier_crash():
    end = end_of(raised(0, time=1), rank(1, -15, signalled=True), save=Outcome.RESIZED)
    assert end.outcome is Outcome.FAILED


def test_only_the_same_exception_at_the_same_step_ends_a_run_early():
    first, killed = end_of(raised(0, time=1)), end_of(rank(0, -9))
    assert end_of(raised(1, time=1), earlier=[first, killed]).is_final
    assert not end_of(raised(0, time=1, step=8), earlier=[first]).is_final
    assert not end_of(rank(0, -9), earlier=[killed]).is_final


def test_restarts_back_off_until_there_is_progress_and_stop_at_the_budget():
    ends = []
    for step in (5, 5, 4, 4, 9, 9, 9):
        ends.append(end_of(rank(0, -9, step), earlier=ends, max_restarts=6))
    assert [end.delay for end in ends[:6]] == [0, 1, 2, 4, 0, 1]
    assert [end.is_final for end in ends] == [False] * 6 + [True]


def test_of_two_hung_ranks_the_one_outside_a_collective_is_named():
    waiting = 'Thread 1:\n  File "/x/torch/distributed/c10d.py", line 1 in all_reduce\n'
    sleeping = 'Thread 1:\n  File "/x/train.py", line 9 in main\n'
    assert end_of(rank(0, stack=waiting), rank(1, stack=sleeping), hung=9).cause.rank == 1
    assert end_of(rank(0, stack=waiting), rank(1, stack=waiting), hung=9).cause.rank is None


def still(seconds, pace=TimeoutKind.STEP, step_seconds=0, rank=0, **more):
    own = RankActivity(rank, **{"quiet_for": seconds, "idle_for": seconds, **more})
    return PodActivity(pace, [own], step_seconds)


SPINS = {"idle_for": 0, "blocked_for": 101}


@pytest.mark.parametrize(
    ("pods", "expected"),
    [
        ([still(101, idle_for=0)], None),
        ([still(101)], "waits"),
        ([still(101, step_seconds=50)], None),
        ([still(101), still(1)], None),
        ([still(101), still(101, TimeoutKind.LONG)], None),
        ([still(501, TimeoutKind.LONG)], "waits"),
        ([still(101, TimeoutKind.LONG, frozen_for=101)], "hangs"),
        ([still(101), still(0, TimeoutKind.NONE)], "waits"),
        ([still(9999, TimeoutKind.NONE)], None),
        ([still(101, **SPINS), still(101, **SPINS)], "hangs"),
        ([still(101, **SPINS), still(101, rank=1, idle_for=0)], None),
        ([still(101, **SPINS), still(101, rank=1)], "waits for 1"),
        ([still(101, collectives=4), still(101, rank=1, idle_for=0, collectives=5)], "waits for 0"),
        ([still(101), PodActivity()], None),
    ],
)
def test_what_counts_as_a_hang(pods, expected):
    stall = find_stall(pods, timeout=100)
    missing = "".join(f" for {rank}" for rank in stall.missing) if stall else ""
    assert (stall and ("hangs" if stall.is_certain else f"waits{missing}")) == expected
    assert find_stall(pods, timeout=0) is None


@pytest.mark.parametrize("asked", [None, SaveRequest(Outcome.PREEMPTED)])
def test_a_script_that_cannot_be_resumed_is_not_started_again(asked):
    ended = rank(0, exit_code=-15 if asked else -9, signalled=bool(asked))
    end = decide(Evidence([PodReport([ended])], asked, may_restart=False), [], 5, 0)
    assert (end.outcome, end.is_final) == (Outcome.FAILED, True)
    assert "--max-restarts" in end.gave_up
