"""Stores for the dashboard to show, made with the store's own writers, and a way to ask it."""

import contextlib
import http.client
import json
import random
import shutil
from urllib.parse import urlencode

from support.cli import ROOT, wait_for
from support.servers import serving

from paceline.common.records import to_json
from paceline.job.status import Cause, RunStatus, State
from paceline.store.attempts import End, Outcome, PodId, Start
from paceline.store.metrics import MetricsWriter, Report
from paceline.store.runs import Store
from paceline.ui.server import listen

RECORDED = ROOT / "tests/formats/v1/store"
JOB = Store(RECORDED).run("line").read_job()


def copy_recorded():
    """The runs `line` and `double`, and the search `halving`."""
    shutil.copytree(RECORDED, Store().folder.path, dirs_exist_ok=True)


def made_run(name, job=None, **status):
    run = Store().run(name)
    run.job.write({**JOB, "name": name, **(job or {})}, durable=False)
    set_status(run, **status)
    return run


def set_status(run, **status):
    known = {"created": 1.7e9, "state": State.SUCCEEDED, **status}
    run.status.write(to_json(RunStatus(run.name, **known)), durable=False)


def add_attempt(run, number, outcome, step, message=None, launch=1):
    files, time = run.attempts.files(number), 1.7e9 + 10 * number
    files.start.create(Start(number, launch, time, [PodId(0, "worker-0", "a")], 2, "127.0.0.1", 1))
    files.end.create(End(time + 9, Outcome(outcome), step, message and Cause("signal", message)))


def training(step, values, name="loss"):
    mean = sum(values) / len(values) if None not in values else values[-1]
    return Report("training", step, {name: mean, "batches": step}, {name: values})


def configured(name, hparams, **status):
    """A run from a config, whose searcher's metric is `val_loss`."""
    config = {"searcher": {"name": "single", "metric": "val_loss"}, "hyperparameters": hparams}
    plan = {**JOB["plan"], "experiment": {"config": config, "hparams": hparams}}
    return made_run(name, {"plan": plan}, **status)


def many_runs(count):
    """With the conditions of a real run, which are most of what there is to parse."""
    conditions = Store(RECORDED).run("line").status.read()["conditions"]
    for number in range(count):
        made_run(f"run-{number}", created=1.7e9 + number, step=3, conditions=conditions)


def long_run(name, points, per_report=100):
    """Its loss is below 1, but for one spike of 50 in the middle."""
    run, draw = made_run(name, step=points), random.Random(1).random
    writer = MetricsWriter(run.metrics, 0, 0)
    for step in range(per_report, points + 1, per_report):
        values = [draw() for _ in range(per_report)]
        writer.write(training(step, [50.0, *values[1:]] if step == points // 2 else values))
    return run


def add_model(name, alias=None, **about):
    models = Store().models
    number = models.next_number(name)
    version = models.publish(name, f"files-{number}", [], about, number)
    if alias:
        models.set_alias(version, alias)


class Visitor:
    def __init__(self, server):
        self.port, self.token, self.address = server.server_address[1], server.token, server.address

    def request(self, path, method="GET", **headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def get(self, topic, status=200, **query):
        """As strict about JSON as a browser is, and as patient as the page."""

        def answered():
            path = f"/api/{topic}?{urlencode(query)}"
            response = self.request(path, Authorization=f"Bearer {self.token}")
            return response.status != 202 and response

        response = wait_for(answered)
        assert response.status == status, response.text
        return json.loads(response.text, parse_constant=_refuse)


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


@contextlib.contextmanager
def dashboard(store=None):
    with serving(listen(0, store)) as server:
        yield Visitor(server)
