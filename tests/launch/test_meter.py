"""The arithmetic and the verdicts behind a run's pace, waits and resources."""

import contextlib
import types

import pytest
import torch
from support import fake_nvml
from support.cli import write
from support.fake_nvml import GIB

from paceline.cli import performance as shown
from paceline.client.performance import summarize
from paceline.common import hardware
from paceline.common.step_times import StepTimes
from paceline.launch.meter import Meter, Window
from paceline.launch.nvml import Gpus
from paceline.launch.resources import merged
from paceline.store.attempts import PodId
from paceline.store.usage import GpuUsage, PodUsage, RankTimes, Resources
from paceline.training import ddp_waits, stopwatch

CPU = torch.device("cpu")


def pods(*ranks):
    """One rank on each pod. None is a pod that was lost."""
    return {
        PodId(index, f"w-{index}", "a", f"node-{index}"): PodUsage([rank] if rank else [])
        for index, rank in enumerate(ranks)
    }


def named(*ranks):
    found = summarize(1, pods(*ranks), is_live=True).bottlenecks
    return {each.kind: each.ranks for each in found}


def test_the_pace_counts_all_ranks_and_gives_the_time_left():
    ranks = RankTimes(0, 100, 50.0, 3200, 5.0, 10.0, 1.0), RankTimes(1, 50, 25.0, 1600, 0.0, 5.0, 0)
    found = summarize(1, pods(*ranks, None), is_live=True, steps_left=7200)
    assert (found.steps_per_second, found.rows_per_second, found.seconds_left) == (2, 192, 3600)
    lines = shown.summary(found)
    assert lines["Pace"] == "192 rows/s, 2 steps/s" and lines["Time left"].startswith("60m, until")
    assert lines["Waiting for"] == "data 5%, other ranks 20%, saves 1%"
    (table,) = shown.of_runs({"a": found, "old": None})
    assert table.splitlines()[-1].split() == ["a", "192", "2", "60m", "5%", "20%", "1%"]


FREE, WAITS = [0.0, 0.01, 0.02], [0.4, 0.5, 0.6]


@pytest.mark.parametrize(
    ("slack", "slow"),
    [
        ([WAITS, FREE], [1]),
        ([FREE, WAITS, WAITS, FREE, WAITS], [0, 3]),
        ([FREE, FREE], None),
        ([WAITS, WAITS], None),  # the network is slow
        ([[0.0, 0.3, 0.6], [0.0, 0.01, 0.5]], None),  # they take turns
        ([[0.06, 0.07, 0.08], FREE], None),  # too little to matter
        ([WAITS, None], None),  # too early to say
    ],
)
def test_only_a_rank_that_is_always_last_is_named(slack, slow):
    ranks = [RankTimes(rank, 100, 10.0, slack=own) for rank, own in enumerate(slack)]
    assert named(*ranks).get("rank") == slow


def test_a_slow_rank_is_named_with_its_machine_and_its_loader():
    ranks = RankTimes(0, 99, 10.0, 0, 0.1, slack=WAITS), RankTimes(1, 99, 10.0, 0, 5.0, slack=FREE)
    rank, loader = shown.details(summarize(1, pods(*ranks), is_live=False))
    assert "rank 1 (w-1 on node-1) is always last, which costs the others 49% of a step" in rank
    assert loader.startswith("Slow loader: 50% of a step on rank 1 is spent waiting for data.")


@pytest.mark.parametrize(("steps", "seconds", "data"), [(99, 10, 1.9), (9, 10, 9), (99, 1, 0.9)])
def test_a_loader_is_not_named_on_little_evidence(steps, seconds, data):
    assert named(RankTimes(0, steps, seconds, data_seconds=data)) == {}


def test_the_latest_figures_forget_the_start_of_a_long_run():
    window = Window()
    for second in range(1, 2001):  # the loader turns slow halfway
        latest = window.latest(RankTimes(0, second, second, 8 * second, max(second - 1000, 0) / 2))
    assert 300 <= latest.seconds <= 310 and latest.rows == 8 * latest.steps
    assert latest.data_seconds == latest.seconds / 2 and latest.ranks_seconds is None


class Time:
    now = 0.0

    def monotonic(self):
        return self.now

    def spend(self, seconds, wait=None):
        with wait or contextlib.nullcontext():
            self.now += seconds


def test_a_plain_scripts_pace_leaves_out_its_start(tmp_path):
    meter = Meter(tmp_path, 4, lambda _: None, clock := Time())
    for clock.now, step in ((1, None), (30, 500), (31, 500), (32, 510), (34, 520), (99, 520)):
        meter.latest(step, [])
    assert meter.overall().ranks == [RankTimes(4, 20, 4)]


@pytest.fixture
def timed(monkeypatch):
    """A stopwatch after its first step, which took long, and its clock."""
    watch, clock = stopwatch.Stopwatch(), Time()
    monkeypatch.setattr(stopwatch, "monotonic", clock.monotonic)
    monkeypatch.setattr(ddp_waits, "stopwatch", watch)
    watch.start(0, CPU)
    clock.spend(60, watch.data)
    watch.count_step()
    return watch, clock


def test_each_second_is_counted_once_and_a_lap_ends_with_an_exchange_of_gradients(timed):
    watch, clock = timed
    for step in range(4):
        with watch.data:
            clock.spend(1)
            clock.spend(0.5, watch.votes)  # as the ranks of a stream agree on its end
        clock.spend(2 * (step % 2), watch.gradients)
        clock.spend(0.5, watch.saves)
        clock.spend(2)
        watch.rows += 8
        watch.count_step()
    totals = [getattr(watch.times, name) for name, _ in StepTimes._fields_[:6]]
    assert totals == [4, 32, 20, 4, 6, 2] and watch.times.latest_slack == [0.4, 0.4]


def test_on_cuda_only_what_holds_up_the_gpu_counts_and_nothing_waits_for_it(timed, monkeypatch):
    (watch, clock), gpu = timed, types.SimpleNamespace(is_idle=False)

    class Event:  # like the stream, it cannot be waited for
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at = clock.now

        def query(self):
            return gpu.is_idle

        def elapsed_time(self, later):
            assert gpu.is_idle
            return 1000 * (later.at - self.at)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: Event(True))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    watch.gpu, model = torch.device("cuda"), torch.nn.Linear(1, 1)
    model.require_backward_grad_sync = True
    queue = torch.autograd.Variable._execution_engine.queue_callback
    model.weight.register_post_accumulate_grad_hook(lambda _: queue(lambda: clock.spend(3)))
    with contextlib.ExitStack() as cleanup:
        loss = model(torch.ones(1))  # which holds the hooked node, as DDP would
        ddp_waits.time_waits([model], cleanup)
        loss.backward()
    for gpu.is_idle, expected in ((False, (0, 0)), (True, (1, 3))):
        clock.spend(1, watch.data)
        watch.count_step()
        assert (watch.times.data_seconds, watch.times.ranks_seconds) == expected


def test_an_attempt_keeps_the_mean_use_and_the_peak_memory():
    before = Resources(1.0, 4, 900, 1000, [GpuUsage("0", 1.0, 70, 80), GpuUsage("1", None, 1, 8)])
    now = Resources(3.0, 4, 100, 1000, [GpuUsage("0", 0.0, 10, 80), GpuUsage("1", None, 2, 8)])
    gpus = [GpuUsage("0", 0.75, 70, 80), GpuUsage("1", None, 2, 8)]
    assert merged(before, now, 0.25) == Resources(1.5, 4, 900, 1000, gpus)


def test_nvml_is_read_for_the_visible_gpus(tmp_path, monkeypatch):
    library = str(fake_nvml.build(tmp_path))
    assert Gpus(library).read() == []  # the tests hide all GPUs
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2, GPU-b,7,GPU-x,-1")
    assert Gpus(library).read() == [
        GpuUsage("2", None, 12 * GIB, 80 * GIB),
        GpuUsage("GPU-b", 0.75, 11 * GIB, 80 * GIB),
    ]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert [gpu.utilization for gpu in Gpus(library).read()] == [0.5, 0.75, None]
    assert Gpus(str(tmp_path / "absent.so")).read() == []


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/pod", {"pod/cpu.max": "50000 100000", "cpu.max": "max 100000", "memory.max": "4096"}),
        (
            "2:cpu,cpuacct:/pod\n1:memory:/pod",
            {
                "cpu/pod/cpu.cfs_quota_us": "-1",
                "cpu/pod/cpu.cfs_period_us": "100000",
                "cpu/cpu.cfs_quota_us": "50000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/pod/memory.limit_in_bytes": "4096",
            },
        ),
    ],
)
def test_a_nodes_limits_are_those_of_its_cgroups(tmp_path, groups, files):
    write(tmp_path / "proc/meminfo", "MemTotal: 64 kB")
    assert hardware.memory_limit(tmp_path) == 65536
    write(tmp_path / "proc/self/cgroup", groups)
    for name, text in files.items():
        write(tmp_path / "sys/fs/cgroup" / name, text)
    assert (hardware.cpu_limit(tmp_path), hardware.memory_limit(tmp_path)) == (0.5, 4096)
