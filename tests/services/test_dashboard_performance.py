"""In Chromium: a run's page shows its pace and resources, and names what slows it."""

import dataclasses

from playwright.sync_api import expect
from support.browser import card
from ui.stores import add_attempt, made_run

from paceline.store.attempts import PodReport
from paceline.store.usage import GpuUsage, PodUsage, RankTimes, Resources


def test_a_page_has_the_pace_the_resources_and_the_slow_rank(page, visit):
    add_attempt(run := made_run("train", step=1000), 1, "succeeded", 1000)
    visit("run?name=train")
    expect(card(page, "Attempts")).to_be_visible()
    expect(page.get_by_text("Throughput")).to_have_count(0)

    fast = RankTimes(0, 1000, 50.0, 64_000, 1.0, 20.0, 0.5, [0.39, 0.4, 0.41])
    slow = dataclasses.replace(fast, rank=1, ranks_seconds=0.0, slack=[0.0, 0.0, 0.01])
    resources = Resources(3.5, 8.0, 6 * 10**9, 32 * 10**9, [GpuUsage("0", 0.9, 10**10, 8 * 10**10)])
    files = run.attempts.files(1)
    report = files.report(files.start.read().members[0])
    report.create(PodReport([], usage=PodUsage([fast, slow], resources)))
    page.reload()
    pace = page.locator(".card", has_text="Throughput")
    expect(pace.locator("dd")).to_have_text(["2,560 rows/s, 20 steps/s", "2%", "20%", "1%"])
    expect(page.locator(".card", has_text="CPU cores").locator("td")).to_have_text(
        ["worker-0", "3.5 of 8", "6 GB of 32 GB", "GPU 0: 90% busy, peak 10 GB of 80 GB"]
    )
    expect(page.locator(".notice")).to_contain_text("Slow rank: rank 1 (worker-0) is always last")
