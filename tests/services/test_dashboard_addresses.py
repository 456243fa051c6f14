"""In Chromium: an address means one run and one view of it, and polling stays out of the way."""

import re

import pytest
from playwright.sync_api import expect
from support.browser import checked_page, drag_across
from ui.stores import add_model, copy_recorded, made_run, set_status, training

from paceline.store.logs import LogWriter
from paceline.store.metrics import MetricsWriter


def test_an_address_never_shows_another_run(page, visit):
    first, _ = made_run("cfg", step=11), made_run("cfg-2", step=22)
    page.clock.install()
    visit("compare?name=cfg&name=cfg-2")
    expect(page.locator("a.name")).to_have_text(["cfg", "cfg-2"])
    comparison = page.url
    visit("run?name=cfg")
    expect(page.locator(".tile").first).to_contain_text("11")
    own = page.url

    first.remove()
    page.clock.fast_forward(5000)
    expect(page.locator(".notice")).to_contain_text("no run is named 'cfg'")
    expect(page.locator(".tile").first).to_be_hidden()
    page.goto(comparison)
    expect(page.locator("main .notice")).to_contain_text("cfg is left out")
    expect(page.locator("a.name")).to_have_text(["cfg-2"])

    made_run("cfg", step=33, created=1.8e9)
    page.reload()
    expect(page.locator("main .notice")).to_contain_text("another run has taken its name")
    expect(page.locator("a.name")).to_have_text(["cfg-2"])
    page.goto(own)
    page.get_by_role("link", name="Look for a run that is named cfg now").click()
    expect(page.locator(".tile").first).to_contain_text("33")


def test_ticks_outlast_a_reload_and_back_and_are_cleared_while_hidden(page, visit):
    runs = {name: made_run(name) for name in ("a", "b", "c", "other")}
    visit("runs")
    for name in "abc":
        page.get_by_label(f"Compare {name}").check()
    page.get_by_label("Filter runs").fill("other")
    page.get_by_role("link", name="Compare 3 runs").click()
    expect(page.locator("h1")).to_have_text("Compare")
    page.go_back()
    page.reload()
    expect(page.locator("a.name")).to_have_text(["other"])
    page.get_by_label("Untick a").click()
    runs["b"].remove()
    made_run("b", created=1.8e9)
    expect(page.locator(".chip")).to_have_text([re.compile("^c ")])
    page.get_by_label("Compare other").check()
    page.get_by_role("button", name="Clear").click()
    expect(page.get_by_label("Compare other")).not_to_be_checked()
    assert "tick" not in page.url


def test_a_runs_view_is_the_same_after_a_reload_after_back_and_in_another_browser(
    page, visit, browser
):
    run = made_run("train")
    writer = MetricsWriter(run.metrics, 0, 0)
    for name in (*(f"loss_{number}" for number in range(12)), "other"):
        writer.write(training(100, [float(step) for step in range(1, 101)], name))
    for rank in (0, 1):
        LogWriter(run.logs, "worker-0", rank, 1).write([f"wanted {rank}", "noise"])
    visit("run?name=train")
    drag_across(page.locator(".plot").first, 150, 250)
    expect(page.locator(".plot").first.locator(".dot").nth(9)).to_be_attached()
    page.get_by_label("Log scale").check()
    page.get_by_label("Filter metrics").fill("loss")
    page.get_by_label("Source of the logs").select_option("rank 1")
    page.get_by_label("Filter lines").fill("wanted")
    expect(page.locator(".entry .text")).to_have_text(["wanted 1"])
    ticks = page.locator(".tick").all_text_contents()
    page.evaluate("scrollTo(0, 600)")
    expect(page).to_have_url(re.compile("y=600"))

    def check(shown):
        expect(shown.locator(".tick")).to_have_text(ticks)
        expect(shown.get_by_label("Log scale")).to_be_checked()
        expect(shown.locator(".entry .text")).to_have_text(["wanted 1"])
        expect(shown.locator("html")).to_have_js_property("scrollTop", 600)

    page.reload()
    check(page)
    visit("models")
    expect(page.locator("h1")).to_have_text("Models")
    page.go_back()
    check(page)
    with checked_page(browser) as other:
        other.goto(page.url)
        check(other)


def test_the_drawn_trials_are_kept_in_the_address(page, visit):
    copy_recorded()
    visit("run?name=halving")
    for name, left in (("halving.1", 1), ("halving.2", 0)):
        page.get_by_label(f"Draw {name}").uncheck()
        page.reload()
        expect(page.get_by_role("checkbox", name="Draw")).to_have_count(2)
        expect(page.get_by_role("checkbox", name="Draw", checked=True)).to_have_count(left)


@pytest.mark.parametrize("device", ["mouse", "keyboard"])
def test_a_poll_between_press_and_release_does_not_swallow_the_click(page, visit, device):
    run = made_run("train", step=1)
    visit("runs")
    box = page.get_by_label("Compare train")
    box.hover()
    box.focus()
    keys = [" "] if device == "keyboard" else []
    getattr(page, device).down(*keys)
    set_status(run, step=2)
    with page.expect_response(lambda r: "/api/runs" in r.url and r.json()["runs"][0]["step"] == 2):
        pass
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    getattr(page, device).up(*keys)
    expect(page.locator(".progress")).to_have_text("2")
    expect(box).to_be_checked()


def test_models_refresh_and_keep_their_filter_and_open_versions(page, visit):
    for name in ("net", "net", "other"):
        add_model(name)
    visit("models")
    page.get_by_label("Filter models").fill("net")
    page.get_by_text("v1", exact=True).click()
    page.get_by_text("v2", exact=True).click()
    add_model("net")
    opened = page.locator(".version[open] summary strong")
    expect(opened).to_have_text(["v3", "v1"])
    page.reload()
    expect(opened).to_have_text(["v3", "v1"])
