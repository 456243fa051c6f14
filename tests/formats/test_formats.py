"""What a released format has stored opens, whole, in every later release.

`v1/store` was written by `paceline run line.py --seed 1 -- 3` in `v1/project`, by a run of
`halving.yaml`, and by `submit(double, args=[21])`. Never regenerate it: a new format
gets a folder of its own.
"""

import os
import shutil
from pathlib import Path

import pytest

import paceline

V1 = Path(__file__).with_name("v1")


def test_a_run_in_the_first_formats_is_read_and_resumed(cli):
    home = Path(shutil.copytree(V1 / "store", os.environ["PACELINE_HOME"]))
    shutil.copy(V1 / "project/line.py", ".")
    job = home / "runs/line/job.json"
    job.write_text(job.read_text().replace("/project", str(Path.cwd())))

    described = cli.json("describe", "line")
    assert (described["state"], described["step"], described["checkpoint"]["step"]) == (
        "Succeeded",
        3,
        3,
    )
    assert "validation at step 3" in cli("logs", "line")
    assert "resuming at step 3" in cli("resume", "line", "--", 8)
    cli("run", "line.py", "--name", "unbroken", "--seed", 1, "--", 8)
    resumed, unbroken = (cli.json("metrics", name) for name in ("line", "unbroken"))
    assert [report["step"] for report in resumed] == [3, 3, 8, 8]
    assert resumed[-1]["metrics"] == pytest.approx(unbroken[-1]["metrics"], abs=1e-12)


def test_a_search_and_a_call_in_the_first_formats_are_read_and_resumed(cli):
    home = Path(shutil.copytree(V1 / "store", os.environ["PACELINE_HOME"]))
    shutil.copy(V1 / "project/line.py", ".")
    job = home / "runs/double/job.json"
    job.write_text(job.read_text().replace("/project", str(Path.cwd())))
    ranking = cli.json("describe", "halving")["ranking"]
    assert [(trial["name"], trial["step"]) for trial in ranking] == [
        ("halving.2", 4),
        ("halving.1", 4),
    ]
    assert paceline.get_run("double").result() == paceline.get_run("double").resume().result() == 42
