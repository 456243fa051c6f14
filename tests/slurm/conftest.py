import os
import subprocess

import pytest
from support.cli import wait_for


def command(*words):
    return subprocess.check_output(list(map(str, words)), text=True).strip()


@pytest.fixture(autouse=True)
def slurm(cli):
    """Runs one of Slurm's commands. Each test has the whole bed."""
    if not os.environ.get("TESTSLURM_INSIDE"):
        pytest.skip("`make test-slurm` runs this")
    yield command
    command("scancel", "--user", os.getuid())
    wait_for(lambda: not command("squeue", "-h"), pause=0.2)
