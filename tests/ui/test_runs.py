"""The list, a run's facts and the models, as the page gets them."""

import http.server
import json
import math
import threading
import time
from pathlib import Path

import pytest
from support.cli import wait_for
from support.servers import serving
from ui.stores import add_model, copy_recorded, made_run, set_status, training

from paceline.job.status import State
from paceline.store.metrics import MetricsWriter
from paceline.store.runs import Pointer
from paceline.ui import api


def states(ui):
    return {run["name"]: run["state"] for run in ui.get("runs")["runs"]}


def test_the_list_follows_the_store(ui):
    assert states(ui) == {}
    first, second = made_run("a"), made_run("b", state=State.RUNNING)
    assert states(ui) == {"a": "Succeeded", "b": "Failed"}  # nothing holds the lock of b
    set_status(first, state=State.SUSPENDED)
    second.remove()
    assert states(ui) == {"a": "Suspended"}


def test_a_run_that_cannot_be_read_hides_no_other(ui):
    made_run("good")
    made_run("newer").folder.write("status.json", b'{"format": "paceline.status", "version": 9}')
    answer = ui.get("runs")
    assert [run["name"] for run in answer["runs"]] == ["good"]
    assert "Upgrade paceline" in answer["notices"][0]


def test_a_run_has_its_ranks_attempts_and_checkpoints(ui):
    copy_recorded()
    run = ui.get("run", name="line")
    assert [(rank["rank"], rank["exit_code"]) for rank in run["ranks"]] == [(0, 0)]
    assert [attempt["outcome"] for attempt in run["attempts"]] == ["succeeded"]
    assert [(each["step"], each["latest"]) for each in run["checkpoints"]] == [(3, True)]
    assert 0 < run["goodput"] < 1


def test_a_search_has_its_trials_and_each_has_curves(ui):
    copy_recorded()
    names = [trial["name"] for trial in ui.get("run", name="halving")["ranking"]]
    assert sorted(names) == ["halving.1", "halving.2"]
    assert ui.get("run", name=names[0])["search"] == "halving"
    assert ui.get("curves", name=names[0])["curves"] != ui.get("curves", name=names[1])["curves"]
    assert "no trial 7" in ui.get("run", 404, name="halving.7")["error"]


def test_a_new_run_under_an_old_name_shows_nothing_of_the_old(ui):
    for created, loss in ((1.0, 5.0), (2.0, 7.0)):
        run = made_run("train", created=created)
        MetricsWriter(run.metrics, 0, 0).write(training(1, [loss]))
        assert ui.get("curves", name="train")["curves"][0]["mean"] == [loss]
        run.remove()


def test_a_model_points_only_to_the_run_that_it_came_from(ui):
    made_run("train")
    made_run("later", created=time.time() + 100)
    add_model("net", "production", run="train", metrics={"loss": math.nan})
    add_model("net", run="removed")
    add_model("net", run="later")
    models = ui.get("models")["models"]
    assert [bool(model["run_ref"]) for model in models] == [True, False, False]
    assert models[0]["aliases"] == ["production"]
    assert models[0]["about"]["metrics"] == {"loss": "NaN"}


class Silent(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.is_over.wait()
        self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def far_run():
    """A run on a cluster whose server says nothing until the test is over."""
    with serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Silent)) as server:
        server.is_over = threading.Event()
        config = {
            "current-context": "far",
            "contexts": [{"name": "far", "context": {"cluster": "far", "user": "me"}}],
            "clusters": [{"name": "far", "cluster": {"server": server.url}}],
            "users": [{"name": "me", "user": {"token": "dummy"}}],
        }
        (kubeconfig := Path("kubeconfig").absolute()).write_text(json.dumps(config))
        settings = {"context": "far", "namespace": "team", "store": "claim://runs"}
        job = {"cluster": {"id": "abc", "created": 1.0, "settings": settings, "kind": "Job"}}
        run = made_run("far", job, state=State.RUNNING, cluster="far/team", step=7)
        run.pointer.write(Pointer("claim://runs", settings, str(kubeconfig)))
        yield kubeconfig
        server.is_over.set()
        wait_for(lambda: all(thread.name != "task" for thread in threading.enumerate()))


def test_a_silent_cluster_holds_up_nothing(far_run, ui, monkeypatch):
    monkeypatch.setattr(api, "_SLOW_SECONDS", 0)
    made_run("near")
    add_model("net")
    assert states(ui) == {"far": "Running", "near": "Succeeded"}
    assert "far/team are shown as last seen: it is slow" in ui.get("runs")["notices"][0]
    assert ui.get("run", name="near")["is_brief"] is False
    models = ui.get("models")
    assert (len(models["models"]), models["waiting"]) == (1, ["claim://runs in far/team"])
    monkeypatch.setattr(api, "TIMEOUT_SECONDS", 0.05)
    far = ui.get("run", name="far")
    assert (far["step"], far["is_pending"]) == (7, True)
    assert ui.request(f"/api/logs?name=far&token={ui.token}").status == 202


def test_a_cluster_that_cannot_be_asked_is_named_with_the_reason(far_run, request):
    far_run.write_text(far_run.read_text().replace('"far"', '"other"'))
    ui = request.getfixturevalue("ui")
    assert wait_for(lambda: [n for n in ui.get("runs")["notices"] if "context" in n])
    assert "cannot be read" in wait_for(lambda: ui.get("models")["notices"])[0]
    assert states(ui) == {"far": "Running"}
