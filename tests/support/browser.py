"""A real Chromium, for the tests of the dashboard."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

QUIET = "--disable-background-networking --disable-component-update --disable-sync --no-first-run"

expect.set_options(timeout=20_000)


@contextlib.contextmanager
def chromium():
    path = shutil.which("chromium") or pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET.split())


@contextlib.contextmanager
def checked_page(browser):
    """The test fails on any exception in the page, breach of its policy, or foreign request."""
    page, faults = browser.new_page(viewport={"width": 1360, "height": 900}), []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or faults.append(r.url))
    page.on("console", lambda m: "Failed to load resource" in m.text or faults.append(m.text))
    with contextlib.closing(page):
        yield page
    assert faults == []


def drag_across(plot, start, end):
    """`start` and `end` are pixels from the plot's left edge."""
    plot.locator(".line").first.wait_for(state="attached")
    plot.hover(position={"x": start, "y": 100})
    plot.page.mouse.down()
    plot.hover(position={"x": end, "y": 100})
    plot.page.mouse.up()


def card(page, title):
    return page.locator(f".card:has(h2:text-is('{title}'))")


def column(page, heading):
    """The cells below a heading of the page's first table."""
    table = page.locator("table").first
    place = table.get_by_role("columnheader", name=heading, exact=True).evaluate("h => h.cellIndex")
    return table.locator(f"td:nth-child({place + 1})")
