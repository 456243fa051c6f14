"""What every backend must do, seen through the Python API alone."""

import pytest

import paceline
from paceline.client import list_runs
from paceline.errors import UsageError
from support.cli import wait_for, write

TESTED_IN = {
    "local": "tests/backends/test_contract.py",
    "k8s": "tests/cluster/test_contract.py",
    "slurm": "tests/slurm/test_commands.py",
}

SCRIPT = """
import os, pathlib, sys, time

print("launch", sys.argv[1], "has rank", os.environ["RANK"], "of", os.environ["WORLD_SIZE"])
outcome = pathlib.Path(os.environ["PACELINE_OUTPUT"], sys.argv[1])
while not outcome.exists():
    time.sleep(0.05)
if outcome.read_text() == "fail":
    raise ValueError("told to fail")
"""


def check_contract(on):
    def has_printed(text):
        wait_for(lambda: any(text in line.text for line in run.logs()), pause=0.2)

    def end(launch, outcome):
        move = f'cd "$PACELINE_OUTPUT" && printf {outcome} > draft && mv draft {launch}'
        run.exec(["sh", "-c", move])  # its own end may be cut off by the pod's
        return run.wait()

    # A paused run exists, has its name to itself, and starts nothing.
    options = {"on": on, "name": "job", "nodes": "1:2", "max_restarts": 0}
    run = paceline.submit(write("t.py", SCRIPT), args=["a"], paused=True, **options)
    assert run.wait().state == "Suspended" and not list(run.logs())
    assert [(each.name, each.number) for each in list_runs()] == [("job", 1)]
    with pytest.raises(UsageError, match="a run named job exists"):
        paceline.submit("t.py", **options)

    # An active run can be scaled and stopped, and neither resumed nor deleted.
    run.resume()
    has_printed("launch a has rank 1 of 2")
    wait_for(lambda: paceline.get_run("job").status().state == "Running", pause=0.2)
    for change in (run.resume, run.remove):
        with pytest.raises(UsageError, match="still active"):
            change()
    assert run.exec(["sh", "-c", "exit 7"]) == 7
    run.scale(1)
    has_printed("launch a has rank 0 of 1")
    assert run.stop().state == "Suspended"

    # A failure comes with its cause, and a resume takes changes.
    run.resume(args=["b"], nodes=1)
    has_printed("launch b")
    status = end("b", "fail")
    assert status.state == "Failed" and "ValueError: told to fail" in status.cause.message
    run.resume(args=["c"])
    has_printed("launch c")
    assert end("c", "pass").state == "Succeeded"

    # With force, an active run is deleted too, and its name is free again.
    run.resume(args=["d"]).remove(force=True)
    assert list_runs() == []
    paceline.submit("t.py", paused=True, **options).remove()
