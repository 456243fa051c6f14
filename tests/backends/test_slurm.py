"""What needs no Slurm: its times, its script and its reasons."""

import os
import subprocess

import pytest
from support.cli import write
from support.servers import webhook

import paceline
from paceline.backends.slurm import commands
from paceline.backends.slurm.backend import why_pending
from paceline.backends.slurm.settings import seconds_in
from paceline.client import render
from paceline.errors import UsageError
from paceline.job.notification import URL_VARIABLE


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 5400),
        ("1:30", 90),
        ("4:00:05", 14405),
        ("2-12", 216000),
        ("1-0:1", 86460),
        ("UNLIMITED", None),
    ],
)
def test_slurms_times_are_read(text, seconds):
    assert seconds_in(text) == seconds


def test_a_profile_becomes_directives_and_each_gpu_gets_a_rank():
    keys = (
        'partition = "a b"\nmemory = "64G"\ntime = 240\ngpu_type = "a100"\nsetup = "module load x"'
    )
    write("paceline.toml", f"[profiles.default]\n{keys}")
    options = {"nodes": "2:4", "gpus": 8, "sbatch": ["-C x|y"]}
    script = render(write("t.py", ""), to="sbatch", **options).objects[0]["script"]
    expected = [
        "--nodes=2-4",
        "--cpus-per-task=32",
        "--gres=gpu:a100:8",
        "--mem=65536M",
        "--time=240",
    ]
    for line in (*expected, '"--partition=a b"', '-C "x|y"'):
        assert f"\n#SBATCH {line}\n" in script
    assert "\nmodule load x\n" in script and '"nproc": 8' in script


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "4h"}, "Give minutes, or a time such as 4:00:00"),
        ({"partition": "a\ntouch made"}, "Give one line"),
        ({"sbatch": ["--array=1-9"]}, "paceline must set itself"),
        ({"sbatch": ["--test-only"]}, "paceline must set itself"),
        ({"time": 1, "save_seconds": 500}, "leaves nothing of --time"),
        ({"sbatch": ["exclusive"]}, "Give a flag of sbatch"),
        ({"setup": ["export HF_TOKEN=hf_" + "a1" * 16]}, "holds a secret"),
    ],
)
def test_what_cannot_go_into_a_script_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        render(write("t.py", ""), to="sbatch", **options)


def test_set_up_lines_print_no_secret_and_one_that_fails_is_posted():
    write("keys.sh", "export HF_TOKEN=dummy-exported-1\nDB_PASSWORD=dummy-assigned-2")
    lines = [
        "set -x; trap : EXIT",
        ". ./keys.sh",
        'echo "$HF_TOKEN" "$API_KEY" >&2',
        "absent-command && :",
    ]
    script = render(write("t.py", ""), to="sbatch", setup=lines).objects[0]["script"]
    with webhook() as hook:
        variables = {**os.environ, "API_KEY": "dummy-inherited-3", URL_VARIABLE: hook.url}
        done = subprocess.run(["bash", "-c", script], env=variables, capture_output=True, text=True)
    assert done.returncode == 1 and "dummy" not in done.stdout + done.stderr
    assert "\n******** ********\n" in done.stdout and "command not found" in done.stdout
    assert [each["text"][:35] for each in hook.messages] == ["t Failed: --setup line 4 has failed"]


def test_a_store_that_only_this_machine_has_is_named_at_once(monkeypatch):
    monkeypatch.setattr(commands, "call", lambda *_: "n1 elsewhere\n")
    with pytest.raises(UsageError, match=r"the nodes cannot see /tmp/absent.*PACELINE_HOME"):
        paceline.submit(write("t.py", ""), on="slurm", store="/tmp/absent")


def test_a_reason_is_put_in_plain_words():
    facts = {"JobId": "7", "Reason": "QOSGrpGRES", "StartTime": "2027-01-02T03:04:05"}
    assert str(why_pending(facts)) == (
        "job 7 is pending: your other jobs, or your group's, use up a limit (QOSGrpGRES). Slurm "
        "expects to start it by 2027-01-02 03:04."
    )
