"""The dashboard in a real Chromium. `pytest -s -k painted` prints the times in its manual."""

import math
import os
import re
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect
from support.browser import drag_across
from support.cli import wait_for
from support.serving import served
from ui import stores
from ui.stores import add_attempt, add_model, made_run, set_status, training

from paceline.backends import lock
from paceline.job.status import Cause, State
from paceline.store.logs import LogWriter
from paceline.store.metrics import MetricsWriter

MARKUP = "<img src=x onerror=alert(1)>&amp;\"'#?"


def test_the_list_is_filtered_sorted_and_kept_in_the_address(page, visit):
    visit("runs")
    expect(page.locator(".empty")).to_contain_text("paceline run train.py")
    made_run("alpha", created=1)
    made_run("beta", created=2, state=State.FAILED, cause=Cause("signal", "out of memory"))
    names = page.locator("a.name")
    expect(names).to_have_text(["beta", "alpha"])
    page.get_by_role("button", name="Created").click()
    expect(names).to_have_text(["alpha", "beta"])
    page.get_by_label("Filter runs").fill("MEMORY")
    page.reload()
    expect(names).to_have_text(["beta"])
    page.get_by_role("button", name="Succeeded").click()
    expect(page.locator(".empty")).to_contain_text("No run fits")


def test_names_logs_metrics_and_causes_stay_text(page, visit):
    run = made_run(MARKUP, state=State.FAILED, cause=Cause("exception", MARKUP, traceback=MARKUP))
    LogWriter(run.logs, "worker-0", 0, 1).write([f"\x1b[31m<script>alert(1)</script>{MARKUP}"])
    MetricsWriter(run.metrics, 0, 0).write(training(2, [1.0, 2.0], MARKUP))
    add_model("net", run=MARKUP, hparams={MARKUP: MARKUP})
    visit("runs")
    page.get_by_role("link", name=MARKUP).click()
    for place in ("h1", ".cause .message", ".cause pre"):
        expect(page.locator(place)).to_have_text(MARKUP)
    expect(page.locator(".chart h2")).to_contain_text(MARKUP)
    expect(page.locator(".entry .text")).to_have_text(f"<script>alert(1)</script>{MARKUP}")
    expect(page.locator("main img, main script")).to_have_count(0)
    visit("models")
    expect(page.locator(".node a")).to_have_text(MARKUP)
    expect(page.locator("main img")).to_have_count(0)


def test_a_live_run_shows_its_restart_and_its_end_without_a_reload(page, visit):
    run = made_run("train", state=State.RUNNING, step=4, total_steps=6)
    held, log = lock.acquire(run), LogWriter(run.logs, "worker-0", 0, 1)
    first = MetricsWriter(run.metrics, 0, 0)
    first.write(training(2, [4.0, 3.0]))
    first.write(training(4, [2.5, 2.25]))
    log.write(["before"])
    visit("run?name=train")
    expect(page.locator(".title .badge")).to_have_text("Running")
    expect(page.locator(".last")).to_have_text("2.3750")

    add_attempt(run, 1, "failed", 4, "rank 1 was killed")
    MetricsWriter(run.metrics, 0, 1).write(training(6, [2.5, 2.25, 1.5, 0.75]))
    log.write(["after"])
    add_attempt(run, 2, "succeeded", 6)
    set_status(run, step=6, restarts=1, wall_seconds=20, train_seconds=15)
    os.close(held)
    expect(page.locator(".title .badge")).to_have_text("Succeeded")
    expect(page.locator(".mark text")).to_have_text("restart")
    expect(page.locator(".chart .dot")).to_have_count(6)
    expect(page.locator(".entry .text")).to_have_text(["before", "after"])
    expect(page.locator(".tile", has_text="Goodput")).to_contain_text("75%")
    expect(page.locator(".card:has(h2:text-is('Ranks')) tbody tr")).to_have_count(2)


def test_odd_values_are_drawn_on_either_scale(page, visit):
    writer = MetricsWriter(made_run("odd").metrics, 0, 0)
    odd = [[1, math.nan, math.inf], [math.nan] * 3, [0.0] * 3, [1.7e308, -1.7e308, 5e-324]]
    for number, values in enumerate(odd):
        writer.write(training(3, values, f"m{number}"))
    visit("run?name=odd")
    expect(page.locator(".not-finite")).to_have_count(2)
    page.get_by_label("Log scale").check()
    expect(page.locator(".last")).to_have_text(["NaN", "NaN", "0", "0"])
    assert "NaN" not in "".join(svg.inner_html() for svg in page.locator(".plot svg").all())


def test_runs_and_trials_are_compared(page, visit):
    stores.copy_recorded()
    visit("runs")
    for name in ("line", "halving"):
        page.get_by_label(f"Compare {name}").check()
    page.get_by_role("link", name="Compare 2 runs").click()
    expect(page.locator("a.name")).to_have_text(["line", re.compile(r"halving\.\d")])
    lines = page.locator(".chart", has_text="training").first.locator(".line")
    expect(lines).to_have_count(2)

    visit("run?name=halving")
    expect(page.locator(".scatter").first.locator(".dot")).to_have_count(2)
    expect(lines).to_have_count(2)
    page.get_by_label("Draw halving.1").uncheck()
    expect(lines).to_have_count(1)


def test_a_model_leads_back_to_its_run(page, visit):
    stores.copy_recorded()
    data = [{"source": "digits:2", "digest": "d" * 64}]
    add_model("net", "production", run="line", checkpoint="c", step=3, code="e" * 64, data=data)
    visit("models")
    stages = ["digits:2", "e" * 64, "line", "step 3", "net:1"]
    expect(page.locator(".node strong")).to_have_text(stages)
    expect(page.locator(".tag")).to_have_text("production")
    page.get_by_role("link", name="line", exact=True).click()
    expect(page.locator(".card:has(h2:text-is('Checkpoints'))")).to_contain_text("latest")


def test_a_models_request_can_be_copied_and_is_answered(page, visit, cli):
    import torch

    import paceline

    network = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 5), torch.nn.AdaptiveAvgPool1d(1))
    paceline.models.register("net", network, example=torch.randn(4, 2, 20), alias="production")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    visit("models")
    for text in ("input FP32 [-1, 2, -1]", "output FP32 [-1, 3, 1]", "serve net:production"):
        expect(page.locator(".version")).to_contain_text(text)
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    copied = page.evaluate("navigator.clipboard.readText()")
    with served(cli, "net:production") as server:
        program = copied.replace("http://127.0.0.1:8000", server.root)
        assert b"'shape': [1, 3, 1]" in subprocess.check_output([sys.executable, "-c", program])


def test_errors_say_what_to_do_in_light_and_dark(page, visit):
    made_run("train")
    visit("run?name=trian")
    expect(page.locator(".notice")).to_contain_text("Did you mean 'train'?")
    for scheme, colour in (("light", "rgb(245, 246, 249)"), ("dark", "rgb(13, 16, 23)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("html")).to_have_css("background-color", colour)


@pytest.fixture
def paint(page, cli):
    """Open a view on a server just started, and print the time to the frame that shows it."""
    commands = []

    def measure(view, selector):
        commands.append(command := cli.start("ui", "--port", 0))
        address = wait_for(lambda: re.search(r"http://\S+(?=\n)", command.output))[0]
        page.add_init_script(
            f"""window.painted = new Promise((resolve) => {{
                const look = () => requestAnimationFrame(document.querySelector({selector!r})
                    ? () => resolve(performance.now() / 1000) : look);
                look();
            }})"""
        )
        page.goto(f"{address}#/{view}")
        cold = page.evaluate("painted")
        page.reload()
        print(f"\n{view}: {cold:.2f} s at first, {page.evaluate('painted'):.2f} s again")

    yield measure
    for command in commands:
        command.process.send_signal(signal.SIGTERM)
        command.process.wait()


def test_a_thousand_runs_are_painted(page, paint):
    stores.many_runs(1000)
    paint("runs", "a.name")
    expect(page.get_by_role("button", name="All")).to_contain_text("1,000")
    page.get_by_label("Filter runs").fill("run-123")
    expect(page.locator("a.name")).to_have_text(["run-123"])


def test_a_million_points_are_painted_with_their_spike(page, paint):
    stores.long_run("long", 10**6)
    paint("run?name=long", "path.line")
    expect(page.locator(".tick", has_text=re.compile("^[45]0$")).last).to_be_visible()
    drag_across(page.locator(".plot"), 100, 300)
    expect(page.locator(".tick", has_text="0.5")).to_be_visible()  # the spike is outside now
    expect(page.locator(".tip")).to_contain_text("steps")
