import os
import shutil
from pathlib import Path

import pytest
from support.cli import Cli, wait_for
from support.runs import outcome, trainee


@pytest.fixture(scope="session")
def undisturbed_store(tmp_path_factory):
    """A store with the run `t`: the trainee on three ranks."""
    store = tmp_path_factory.mktemp("undisturbed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PACELINE_HOME", str(store))
        Cli()(*trainee("--nproc 3"))
    return store


@pytest.fixture(scope="session")
def undisturbed(undisturbed_store):
    """The outcome of that run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PACELINE_HOME", str(undisturbed_store))
        return outcome()


@pytest.fixture
def finished_run(undisturbed_store, own_folders):
    """A copy of that run in the test's own store."""
    shutil.copytree(undisturbed_store, os.environ["PACELINE_HOME"])


@pytest.fixture
def small_cgroup():
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = next((line.split(":")[2] for line in lines if ":memory:" in line), None)
    group = Path(f"/sys/fs/cgroup/memory{own}/paceline-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError:
        pytest.skip("needs the right to make a cgroup (v1)")
    (group / "memory.limit_in_bytes").write_text(str(2**30))
    yield group
    wait_for(lambda: not (group / "cgroup.procs").read_text())
    group.rmdir()
