"""Training with a store in a bucket: it goes on through an outage, and resumes from downloads."""

from pathlib import Path

import pytest
from support.bucket import run_in_bucket
from support.bucket_trainee import train
from support.ranks import results_on_ranks

from paceline.common.records import to_json
from paceline.job.plan import Plan, Program
from paceline.store.checkpoints import find_damage
from paceline.store.metrics import read_metrics


@pytest.fixture
def run():
    run = run_in_bucket(lambda *_: None)  # the server that forks ranks would keep the variables
    plan = Plan(Program("script", "t.py"), ".", 1, keep_latest=2)
    run.job.write({"plan": to_json(plan), "source": {}})
    return run


@pytest.mark.parametrize("shard", [False, True])
def test_no_step_waits_for_the_store_and_what_retention_keeps_arrives(run, shard):
    """The outage ends only when the last step is taken, after 18 saves."""
    results_on_ranks(2, train, Path.cwd(), 40, shard, outage=(3, 39), nodes=2)
    published = run.checkpoints.published()
    assert [(each.step, each.score) for each in published] == [(20, 0), (38, 18), (40, 20)]
    assert sorted(each.id for each in published) == run.checkpoints.folder.names()
    assert not any(find_damage(run.checkpoints.folder / each.id) for each in published)
    steps = [report.step for report in read_metrics(run.metrics) if report.group == "validation"]
    assert steps == list(range(2, 41, 2))
    left = {path.name for path in Path().glob("node-*/attempt/*")}
    assert left <= {"rank", "step-times-0", "step-times-1"}


def test_each_rank_downloads_only_its_own_shard_and_damage_in_any_is_seen(run):
    unbroken = results_on_ranks(2, train, Path.cwd(), 8, True, nodes=2)
    damaged = run.checkpoints.folder / run.checkpoints.published()[-1].id
    data = damaged.read("shards/__1_0.distcp")
    damaged.write("shards/__1_0.distcp", data[:-1] + bytes([data[-1] ^ 1]))
    (run.folder / "trainings").remove()  # no launcher counts attempts here
    resumed = results_on_ranks(2, train, Path.cwd(), 8, True, nodes=2)
    assert [each["first step"] for each in resumed] == [7, 7]
    assert [each["loss"] for each in resumed] == [each["loss"] for each in unbroken]
    assert [each["shards read"] for each in resumed] == [{"__0_0.distcp"}, {"__1_0.distcp"}]
    assert list(Path().glob("node-*/attempt/*.download")) == []
