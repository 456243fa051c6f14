"""Real runs with a planted slowness, and what `describe` and `metrics` say of them."""

import os
import re
from pathlib import Path

import psutil
import pytest
from support import fake_nvml
from support.cli import ROOT, wait_for

import paceline

SLOWED = ROOT / "tests/support/slowed.py"
thorough = pytest.mark.thorough


def slowed(flags, *arguments):
    return ["run", SLOWED, SLOWED.parent, "--name", "t", *flags.split(), "--", *arguments]


def named(performance):
    return {each["kind"]: each["ranks"] for each in performance["bottlenecks"]}


def when_measured(is_enough):
    run = paceline.get_run("t")
    return wait_for(lambda: (now := run.performance()) and is_enough(now) and now, pause=0.2)


@pytest.mark.parametrize(
    ("api", "flags"),
    [
        ("loop", "--nproc 2"),
        pytest.param("loop", "--nodes 3", marks=thorough),
        pytest.param("trial", "--nproc 2", marks=thorough),
        pytest.param("lightning", "", marks=thorough),  # which then starts its own ranks
        pytest.param("transformers", "--nproc 2", marks=thorough),
    ],
)
def test_a_slowed_rank_is_named(cli, api, flags):
    cli(*slowed(flags, api, 20, "rank"))
    performance = cli.json("describe", "t")["performance"]
    assert named(performance) == {"rank": [1]}, performance
    first, second, *_ = (rank["waits"]["ranks"] for rank in performance["ranks"])
    assert first > second + 0.2
    rows = 4 if api == "loop" else 8  # only a Loop shares one batch among the ranks
    assert performance["rows_per_second"] == pytest.approx(
        rows * performance["steps_per_second"], rel=0.1
    )
    assert performance["steps_per_second"] <= 5.1 and performance["seconds_left"] is None
    for command in ("describe", "metrics"):
        assert re.search(r"Slow rank: rank 1 \(t-\S+\) is always last", cli(command, "t"))


@pytest.mark.parametrize(
    ("api", "flags"),
    [
        ("trial", "--nproc 2"),
        pytest.param("loop", "", marks=thorough),
        pytest.param("lightning", "--nproc 2", marks=thorough),
        pytest.param("transformers", "--nproc 2", marks=thorough),
    ],
)
def test_a_slow_loader_is_named(cli, api, flags):
    cli(*slowed(flags, api, 20, "loader"))
    performance = cli.json("describe", "t")["performance"]
    assert named(performance) == {"loader": [0, 1] if flags else [0]}, performance
    assert re.search(r"Slow loader: \d\d% of a step is spent waiting", cli("describe", "t"))


def test_a_healthy_run_is_not_accused_and_tells_when_it_ends(cli):
    cli(*slowed("--nproc 2 --detach", "loop", 6000))
    run = paceline.get_run("t")
    live = when_measured(lambda now: now.nodes and (run.status().step or 0) >= 30)
    assert live.is_live and not live.bottlenecks
    assert 500 < live.seconds_left == pytest.approx(6000 / live.steps_per_second, rel=0.1)
    shown = cli("describe", "t")
    assert re.search(r"Pace: +[\d.]+ rows/s, [\d.]+ steps/s\nTime left: +\d+m, until ", shown)
    assert re.search(r"Waiting for: +data \d+%, other ranks \d+%, saves \d+%", shown)
    cli("stop", "t")
    ended = run.performance()
    assert (ended.is_live, ended.seconds_left, ended.bottlenecks) == (False, None, [])
    assert [rank.waits.ranks is not None for rank in ended.ranks] == [True, True]
    assert {name for each in run.metrics() for name in each.metrics} <= {
        "loss",
        "batches",
        "epochs",
    }
    assert "per_second" not in str(cli.json("metrics", "t"))


def test_a_plain_script_has_a_pace_and_resources_and_its_launcher_opens_no_driver(
    cli, tmp_path, monkeypatch
):
    library = fake_nvml.build(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b")
    cli(*slowed("--detach", "plain", 6000))
    when_measured(
        lambda now: (
            now.steps_per_second and now.nodes and now.nodes[0].resources.memory_bytes > 2**28
        )
    )
    run = paceline.get_run("t")
    launcher = psutil.Process(run.files.presences.read(1)[0].pid)
    assert str(library) not in Path(f"/proc/{launcher.pid}/maps").read_text()
    cli("stop", "t")
    ended = run.performance()
    assert 0 < ended.steps_per_second < 15 and ended.rows_per_second is ended.waits.data is None
    assert 2**28 < ended.nodes[0].resources.memory_bytes < 2**32
    assert re.search(r"t-\S+ +\d\.\d of .* 75% +11.0 GiB of 80.0 GiB", cli("describe", "t"))
