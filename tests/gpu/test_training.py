"""On CUDA, a killed run has the bits of an undisturbed one."""

import subprocess
import sys

import pytest
from support.cli import ROOT
from support.runs import resumes, train_with_snapshots

WIDE = 2048  # enough state for the side stream
ON_NCCL = "--env ONE_NCCL_HOST_PER_RANK=1"
MISHAPS = [("kill", 0, 9), ("kill_node", 0, 17)]
RESUMES = [(9, "snapshot"), (10, "checkpoint")]


@pytest.mark.parametrize("binarizes", [False, True])
def test_a_killed_loop_has_the_bits_of_plain_pytorch(cli, binarizes):
    options = {"width": WIDE, "binarizes": binarizes}
    _, (plain, _) = train_with_snapshots(cli, "plain", "--deterministic", api="plain", **options)
    options |= {"api": "loop", "save_every": 10, "mishaps": MISHAPS}
    output, (bits, _) = train_with_snapshots(cli, "t", "--deterministic", **options)
    assert "trained on cuda, backend None, forked True" in output
    assert resumes(output) == RESUMES
    assert bits == plain


@pytest.mark.parametrize(
    ("flags", "options", "backend"),
    [
        ("", {"precision": "bfloat16", "width": WIDE}, "None"),
        ("", {"precision": "float16", "width": WIDE}, "None"),
        ("--nproc 3", {"width": WIDE}, "cpu:gloo,cuda:gloo"),
        (f"--nproc 3 {ON_NCCL}", {"width": WIDE}, "cpu:gloo,cuda:nccl"),
        ("--nproc 2", {"shard": True}, "cpu:gloo,cuda:gloo"),
        (f"--nproc 2 {ON_NCCL}", {"shard": True, "width": WIDE}, "cpu:gloo,cuda:nccl"),
    ],
    ids=["bfloat16", "float16", "gloo", "nccl", "fsdp-gloo", "fsdp-nccl"],
)
def test_a_killed_trial_has_the_bits_of_an_undisturbed_one(cli, flags, options, backend):
    flags, options = f"{flags} --deterministic", {**options, "steps": 20, "save_every": 10}
    _, expected = train_with_snapshots(cli, "calm", f"{flags} --no-snapshots", **options)
    output, outcome = train_with_snapshots(cli, "t", flags, mishaps=MISHAPS, **options)
    assert f"trained on cuda, backend {backend}," in output
    assert resumes(output) == RESUMES
    assert "--deterministic" not in output
    assert outcome == expected


@pytest.mark.parametrize("flags", ["", f"--nproc 2 {ON_NCCL}"])
def test_steps_and_snapshots_never_make_the_host_wait(cli, flags):
    output, _ = train_with_snapshots(
        cli, "t", f"{flags} --max-restarts 0", width=WIDE, forbids_sync=True
    )
    assert "trained on cuda" in output


def test_without_deterministic_kernels_a_resume_claims_no_bits(cli):
    output, _ = train_with_snapshots(cli, "t", mishaps=[("kill", 0, 9)])
    assert "GPU kernels may round differently" in output
    (checkpoint,) = cli.json("checkpoints", "t")
    assert '"GPU type": "NVIDIA' in (ROOT / checkpoint["path"] / "manifest.json").read_text()


def test_a_short_chaos_campaign():
    words = ["--gpu", "--faults", "3", "--subjects", "trial"]
    subprocess.run([sys.executable, ROOT / "tools/chaos/campaign.py", *words], check=True)
