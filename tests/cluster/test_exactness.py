"""The same bits on a cluster as on a laptop, whatever happens."""

import collections
import json
import re

import pytest
from support import faults
from support.runs import outcome
from support.site import trainee, wait_for_line

import paceline


@pytest.mark.xdist_group("drains")
def test_the_example_ends_with_a_local_runs_bits_through_every_fault(
    cli, site, on_a_store, undisturbed
):
    assert faults.train_through_faults(cli, site, on_a_store) == undisturbed()


@pytest.mark.parametrize(
    "on_either_store", [pytest.param("claim", marks=pytest.mark.thorough), "s3"], indirect=True
)
def test_an_elastic_job_of_2_then_3_then_2_pods_trains_every_row_once_an_epoch(
    cli, on_either_store
):
    halts = [["wait", 0, 7], ["wait", 0, 17]]
    cli(*trainee(f"{on_either_store} --nodes 2 --detach", mishaps=halts, say_rows=True, rows=58))
    run = paceline.get_run("t")
    for nodes, step in ((3, 7), (2, 17)):
        wait_for_line(run, f"mishap wait at {step}")
        cli("scale", "t", nodes)
    status = run.wait(200)
    assert (status.state, status.restarts) == ("Succeeded", 0)
    assert [attempt["ranks"] for attempt in cli.json("describe", "t")["attempts"]] == [2, 3, 2]
    epochs = collections.defaultdict(list)
    for said in filter(None, (re.fullmatch(r"epoch (\d+) rows (.*)", x.text) for x in run.logs())):
        epochs[said[1]] += json.loads(said[2])
    assert [sorted(rows) for rows in epochs.values()] == [list(range(58))] * 6


@pytest.mark.thorough
def test_a_job_with_a_range_starts_without_the_pod_that_finds_no_node(cli, site):
    site.create("ResourceQuota", "three", spec={"hard": {"pods": "3"}})  # one is the helper
    output = cli(*trainee("--on k8s --nodes 2:3"))
    assert "exceeded quota" in output
    assert cli.json("describe", "t")["attempts"][0]["ranks"] == 2


@pytest.mark.thorough
def test_a_run_goes_from_the_laptop_to_the_cluster_and_back(cli, on_a_store):
    cli(*trainee("--nodes 2", name="unbroken"))
    cli(*trainee("--nodes 2 --detach", mishaps=[["wait", 0, 7], ["wait", 0, 17]]))
    wait_for_line(paceline.get_run("t"), "mishap wait at 7")
    cli("stop", "t")

    cli("resume", "t", *on_a_store.split(), "--detach")
    run = paceline.get_run("t")
    assert "://" in run.path
    wait_for_line(run, "mishap wait at 17")
    assert "Suspended at step" in cli("stop", "t")
    store = run.path.removesuffix("/runs/t")

    assert "resuming at step" in cli("resume", "t", "--on", "local")
    assert outcome() == outcome("unbroken")
    assert "has moved to" in cli("describe", "t", "--store", store, status=2)
    cli("rm", "t")
    assert "no run is named" in cli("describe", "t", "--store", store, status=2)
