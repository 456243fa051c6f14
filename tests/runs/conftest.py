import pytest
from support.cli import Cli
from support.runs import outcome, trainee


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The outcome of the trainee on three ranks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PACELINE_HOME", str(tmp_path_factory.mktemp("undisturbed")))
        Cli()(*trainee("--nproc 3"))
        return outcome()
