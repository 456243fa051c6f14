"""The verdicts of `verify` on made-up traces, and the checksums that real ones hold."""

import dataclasses
import random
import types

import numpy as np
import pytest
import torch

from paceline.client.comparison import Comparison, Trace, choose_kills
from paceline.store.metrics import Report
from paceline.store.traces import Kind, TracedStep
from paceline.training.variables import checksum, script_variables

PARTS = ["batch", "learning rate", "gradient", "weight", "optimizer state"]


def step(number, rank=0, attempt=1, epoch_length=5):
    return TracedStep(
        fit=0,
        step=number,
        epoch=(number - 1) // epoch_length,
        rank=rank,
        ranks=2,
        attempt=attempt,
        training={part: {"a": f"#{number}"} for part in PARTS},
        before={"number": {"count": str(number - 1), "size": "8"}},
        after={"number": {"count": str(number), "size": "8"}},
        follows_save_point=number > 1,
    )


def calm(count=12, **more):
    return Trace([step(n, rank, **more) for rank in (0, 1) for n in range(1, count + 1)])


def killed(spans=((1, 4), (4, 6), (6, 10), (10, 12))):
    return Trace(
        [
            step(number, rank, attempt)
            for attempt, (first, last) in enumerate(spans, start=1)
            for rank in (0, 1)
            for number in range(first, last + 1)
        ]
    )


def changed(trace, part, kind, name, where, value="#other"):
    def change(each):
        values = getattr(each, part)
        new = {**values, kind: {**values.get(kind, {}), name: value}}
        return dataclasses.replace(each, **{part: new}) if where(each) else each

    return dataclasses.replace(trace, steps=list(map(change, trace.steps)))


def judge(third, first=None, second=None, ignored=()):
    first = first or calm()
    comparison = Comparison(first, second or first, ignored)
    verdict = comparison.of_repeat()
    return comparison.of_resume(third, choose_kills(first)) if verdict is None else verdict


def resumed(each):
    return each.attempt > 1


@pytest.mark.parametrize(
    ("count", "epoch_length", "steps"),
    [(12, 5, [3, 5, 9]), (12, 99, [3, 9]), (2, 99, [1]), (8, 1, [1, 3, 5]), (1, 9, [])],
)
def test_kills_come_early_at_an_epochs_end_and_late(count, epoch_length, steps):
    assert [each.step for each in choose_kills(calm(count, epoch_length=epoch_length))] == steps


def test_a_kill_waits_for_a_point_at_which_the_trainer_can_save():
    steps = [dataclasses.replace(e, follows_save_point=e.step % 4 == 1) for e in calm().steps]
    assert [each.step for each in choose_kills(Trace(steps))] == [4, 8]


def test_equal_runs_are_identical_and_say_what_was_covered():
    verdict = judge(killed())
    assert verdict and (verdict.steps, verdict.ranks, verdict.crossed_epoch) == (12, 2, True)
    assert verdict.resumed_at == [3, 5, 9] and not verdict.notes


def test_a_run_within_one_epoch_says_so():
    verdict = judge(killed([(1, 4), (4, 10), (10, 12)]), calm(epoch_length=99))
    assert verdict and not verdict.crossed_epoch and "between epochs is not" in str(verdict)


@pytest.mark.parametrize("part", PARTS)
def test_no_difference_in_any_step_of_any_attempt_passes(part):
    for one in killed().steps:
        verdict = judge(changed(killed(), "training", part, "a", one.__eq__))
        is_before_any_save = one.attempt == 1 and one.step <= 3
        assert verdict.outcome == ("not repeatable" if is_before_any_save else "does not resume")
        found = verdict.difference
        assert not verdict and (found.kind, found.step, found.rank) == (part, one.step, one.rank)


def test_a_cause_on_one_rank_comes_before_its_effect_on_all():
    third = changed(killed(), "training", "weight", "a", resumed)
    third = changed(third, "training", "batch", "a", lambda e: resumed(e) and e.rank == 1)
    assert "the batch differs at step 4 on rank 1." in judge(third).summary


def test_runs_that_differ_without_a_kill_are_not_repeatable():
    second = changed(calm(), "training", "batch", "a", lambda each: each.step > 6)
    verdict = judge(killed(), second=second)
    assert (verdict.outcome, verdict.difference.step) == ("not repeatable", 7)
    assert judge(killed(), second=calm(11)).difference.kind is Kind.LENGTH


def test_a_restart_from_the_top_is_no_resume_even_with_the_same_bits():
    verdict = judge(killed([(1, 4), (1, 6), (1, 10), (1, 12)]))
    assert verdict.outcome == "does not resume" and "step 1 next, not step 4" in verdict.summary


@pytest.mark.parametrize("last", [11, 13])
def test_a_resumed_run_of_another_length_differs(last):
    verdict = judge(killed([(1, 4), (4, 6), (6, 10), (10, last)]))
    assert not verdict and f"({last} steps, not 12 steps)" in verdict.summary


def test_a_run_that_was_never_killed_proves_nothing():
    assert not judge(calm())


def test_a_failure_after_the_last_step_counts():
    assert (
        "has failed: KeyError" in judge(dataclasses.replace(killed(), failure="KeyError")).summary
    )


def test_a_lost_variable_fails_unless_it_is_ignored_noisy_or_constant():
    third = changed(killed(), "after", "number", "count", resumed, "1")
    verdict = judge(third)
    assert verdict.outcome == "loses state" and "`count` differs at step 4" in verdict.summary
    assert judge(third, ignored=["cou*"])
    noisy = judge(third, second=changed(calm(), "after", "number", "count", bool, "0.5"))
    assert noisy and "differ in them too: `count`" in str(noisy)
    assert judge(changed(killed(), "after", "number", "size", resumed, "3"))


def test_metrics_must_agree_but_for_timings():
    def reporting(trace, group="training", **values):
        return dataclasses.replace(trace, reports=[Report(group, 5, values)])

    first, second = (reporting(calm(), loss=1.0, pace=pace) for pace in (1, 2))
    assert judge(reporting(killed(), loss=1.0, pace=3), first, second)
    verdict = judge(reporting(killed(), loss=0.5, pace=3), first, second)
    assert "the metric `loss` differs at step 5 (0.5, not 1.0)" in verdict.summary
    assert not judge(killed(), first, second)
    first, second = (reporting(calm(), "validation", score=score) for score in (1, 2))
    assert judge(killed(), first, second).outcome == "not repeatable"


@pytest.mark.parametrize("size", [1, 7, 2**20 + 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_checksum_sees_one_bit_and_the_order(size, dtype):
    tensor = torch.linspace(1, 2, size).to(dtype)
    other = tensor.clone()
    other.view(torch.uint8)[size // 2 * tensor.element_size()] ^= 1
    assert checksum(tensor) == checksum(torch.cat([tensor[:1], tensor])[1:]) != checksum(other)
    assert size == 1 or checksum(tensor) != checksum(tensor.flip(0))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: {"a": [x]},
        lambda x: types.SimpleNamespace(x=x),
        lambda x: x.numpy(),
        lambda x: x.to_sparse(),
        lambda x: [str(x)],
    ],
)
def test_a_checksum_looks_into_any_kind_of_batch(wrap):
    assert checksum(wrap(torch.ones(2))) == checksum(wrap(torch.ones(2)))
    assert checksum(wrap(torch.ones(2))) != checksum(wrap(torch.zeros(2)))


def test_variables_are_found_by_name_and_text_is_left_out():
    class Holder:
        def __init__(self):
            self.rng, self.itself, self.token = np.random.default_rng(0), self, "dummy-secret"

    holder, state, coin = Holder(), {"best": 0.5}, random.Random(0)
    before = script_variables({}, (), torch.device("cpu"))
    holder.rng.random()
    after = script_variables({}, (), torch.device("cpu"))
    assert after["number"]["state['best']"] == str(state["best"])
    assert before["random generator"]["holder.rng"] != after["random generator"]["holder.rng"]
    assert before["random generator"]["coin"] == after["random generator"]["coin"]
    assert "dummy-secret" not in str(after) and coin.random() == random.Random(0).random()
