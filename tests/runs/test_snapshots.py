"""A restart goes on from memory, and from the store where memory cannot be trusted."""

import runpy
import sys

import pytest
from support.runs import TRAINEE, resumes, snapshot_trainee, train_with_snapshots

from paceline.common.seeds import seed_all

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="snapshots need memfd")


@pytest.fixture
def plain_bits(tmp_path):
    """Train in this process, with plain PyTorch, and return the bits."""

    def train(**options):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {"PACELINE_OUTPUT": tmp_path, "RANK": 0, "WORLD_SIZE": 1}.items():
                patch.setenv(name, str(value))
            script = runpy.run_path(str(TRAINEE.with_name("snapshot_trainee.py")))
            seed_all(1)
            script["plainly"](script["Options"](**options)).write_bits()
        return [(tmp_path / "bits-0").read_text()]

    return train


def test_a_killed_loop_loses_no_step_and_has_the_bits_of_plain_pytorch(cli, plain_bits):
    mishaps = [("kill", 0, 9), ("kill", 0, 24)]  # inside an epoch, and between two
    output, (bits, history) = train_with_snapshots(cli, "t", api="loop", mishaps=mishaps)
    assert resumes(output) == [(9, "snapshot"), (24, "snapshot")]
    assert bits == plain_bits()
    assert sum(len(per_step["loss"]) for *_, per_step in history) == 30


def test_a_cut_off_or_poisoned_snapshot_costs_one_snapshot_and_no_bit(cli):
    _, expected = train_with_snapshots(cli, "calm", "--nproc 3 --no-snapshots", steps=40)
    mishaps = [("kill", 0, 9), ("kill_in_snapshot", 2, 16), ("scribble", 0, 24)]
    mishaps += [("nan", 0, 31)]
    output, outcome = train_with_snapshots(cli, "t", "--nproc 3", steps=40, mishaps=mishaps)
    assert resumes(output) == [(step, "snapshot") for step in (9, 16, 23, 31)]
    assert "skipping the damaged snapshot of step 24" in output
    assert "is not finite at step 32" in output
    assert outcome == expected


@pytest.mark.thorough
def test_shards_come_back_from_memory_on_every_node_and_from_the_store_once_one_is_lost(cli):
    options = {"shard": True, "save_every": 10}
    _, expected = train_with_snapshots(cli, "calm", "--nproc 2 --no-snapshots", **options)
    mishaps = [("kill", 1, 8), ("kill_node", 1, 17), ("kill", 0, 27)]
    output, outcome = train_with_snapshots(cli, "t", "--nodes 2", mishaps=mishaps, **options)
    assert resumes(output) == [(8, "snapshot"), (10, "checkpoint"), (27, "snapshot")]
    assert outcome == expected


def test_a_failure_that_comes_back_after_a_snapshot_is_tried_from_the_checkpoint(cli, plain_bits):
    mishaps = [("poison", 0, 15)]
    output, outcome = train_with_snapshots(cli, "t", api="loop", save_every=11, mishaps=mishaps)
    assert resumes(output) == [(20, "snapshot"), (11, "checkpoint")]
    assert "without the snapshot that led to the same failure" in output
    assert outcome[0] == plain_bits()


def in_cgroup(group, cli, **options):
    return cli(*snapshot_trainee("t", save_every=10, steps=20, **options), cgroup=group)


@pytest.mark.thorough
def test_under_a_tight_limit_a_run_says_so_and_restarts_from_checkpoints(small_cgroup, cli):
    output = in_cgroup(small_cgroup, cli, width=2048, mishaps=[("kill", 0, 17)])
    assert resumes(output) == [(10, "checkpoint")]
    assert output.split("restart 1")[0].count("There will be none") == 1
    assert "out of memory" not in output


@pytest.mark.parametrize("how", ["fill_memory", "starve_launcher"])
def test_once_memory_has_run_out_snapshots_give_theirs_up(small_cgroup, cli, how):
    mishaps = [("kill", 0, 7), (how, 0, 13), ("kill", 0, 19)]
    output = in_cgroup(small_cgroup, cli, mishaps=mishaps)
    assert resumes(output) == [(7, "snapshot"), (10, "checkpoint"), (10, "checkpoint")]
    assert "takes no more snapshots" in output


@pytest.mark.parametrize(("binarizes", "flags"), [(False, ""), (True, "--spawn")])
def test_a_copy_beside_the_next_step_is_whole_or_dropped(cli, plain_bits, binarizes, flags):
    options = {"width": 256, "binarizes": binarizes}
    plain = plain_bits(**options)
    options |= {"api": "loop", "fakes_cuda": True, "mishaps": [("kill", 0, 20)]}
    output, (bits, _) = train_with_snapshots(cli, "t", flags, **options)
    assert resumes(output) == [(20, "snapshot")]
    assert f"forked {not flags}" in output
    assert bits == plain
