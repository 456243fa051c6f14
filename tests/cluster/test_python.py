"""Functions on the cluster, from a real kernel."""

import pytest
from support import notebooks


@pytest.mark.thorough
def test_the_example_notebook_runs(cli, monkeypatch):
    monkeypatch.setenv("EXAMPLE_ON", "k8s")
    notebooks.check_example()


@pytest.mark.thorough
def test_what_a_notebook_defines_runs_and_raises_on_the_cluster(cli):
    notebooks.check_cells("k8s")
