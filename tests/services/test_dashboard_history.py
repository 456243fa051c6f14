"""In Chromium: what has happened to a run, in its attempts, its marks and its logs."""

import pytest
from playwright.sync_api import expect
from support.browser import card, column
from support.cli import write
from ui.stores import add_attempt, copy_recorded, made_run, training

from paceline.job.plan import Parent
from paceline.store import logs
from paceline.store.logs import LogWriter
from paceline.store.metrics import MetricsWriter
from paceline.store.runs import Store
from paceline.store.searches import RungDecision

LOOP = """
    import pathlib, torch
    from paceline.pytorch import Loop

    loop = Loop(metric="score", smaller_is_better=False)
    model = loop.wrap_model(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = torch.utils.data.DataLoader(torch.ones(10, 1), batch_size=1)
    for epoch in loop.epochs(4):
        for batch in loop.batches(loader):
            if loop.step == 22 and not pathlib.Path("mended").exists():
                raise ValueError("bad batch")
            optimizer.zero_grad()
            (loss := model(batch).square().mean()).backward()
            optimizer.step()
            loop.log(loss=loss)
        loop.validate(loader, lambda batch: {"score": (0.25, 0.75, 0.5, 0.125)[epoch]})
"""


@pytest.mark.thorough
def test_a_real_loop_shows_the_step_that_raised_its_resume_its_best_and_its_fork(page, visit, cli):
    cli("run", write("train.py", LOOP), "--max-restarts", 0, status=1)
    assert "raised in step 22: ValueError" in cli("describe", "train")
    write("mended", "")
    cli("resume", "train")
    visit("run?name=train")
    expect(page.locator(".chart").first.locator(".mark text")).to_have_text(["resumed"])
    page.locator(".below summary", has_text="raised in step 22: ValueError: bad batch").click()
    expect(page.locator(".below pre")).to_contain_text('raise ValueError("bad batch")')
    visit("compare?name=train")
    expect(column(page, "Best score")).to_have_text(["0.7500"])

    cli("fork", "train", "--step", 20, "--name", "branch")
    visit("run?name=branch")
    expect(page.locator(".parent")).to_have_text("Forked from train at step 20")
    expect(page.locator(".chart").first.locator(".mark text")).to_have_text(["forked"])


def test_a_fork_links_to_its_parent_while_that_exists(page, visit):
    parent = made_run("train")
    fork = made_run("branch", created=1.8e9, parent=Parent("train", 1, 20, "c"))
    MetricsWriter(fork.metrics, 0, 0).write(training(30, [1.0] * 30))
    visit("run?name=branch")
    expect(page.locator(".mark text")).to_have_text(["forked"])
    page.locator(".parent a").click()
    expect(page.locator("h1")).to_have_text("train")
    parent.remove()
    made_run("train", created=4e9)
    page.go_back()
    expect(page.locator(".parent")).to_have_text("Forked from train at step 20")
    expect(page.locator(".parent a")).to_have_count(0)


def test_every_attempt_has_its_whole_cause_and_the_mark_of_what_followed(page, visit, cli):
    run, long = made_run("train"), f"it failed {'at length ' * 40}to the end"
    MetricsWriter(run.metrics, 0, 0).write(training(50, [1.0] * 50))
    add_attempt(run, 1, "failed", 10, f"\x1b[31m{long}\x1b[0m")
    add_attempt(run, 2, "failed", 20, "it gave up")
    add_attempt(run, 3, "succeeded", 30, launch=2)
    add_attempt(run, 4, "preempted", 40, launch=3)
    add_attempt(run, 5, "succeeded", 50, launch=3)
    visit("run?name=train")
    expect(page.locator(".mark text")).to_have_text(["restart", "resumed", "resumed", "preempted"])
    causes = card(page, "Attempts").locator(".below td")
    expect(causes).to_have_text(["it gave up", long])
    assert causes.last.evaluate(
        "e => e.scrollWidth <= e.clientWidth && e.scrollHeight <= e.clientHeight"
    )
    assert long in cli("describe", "train")


def test_a_trial_that_was_stopped_at_a_rung_says_so_everywhere(page, visit, cli):
    copy_recorded()
    search = Store().run("halving").search
    search.decision("halving.1", 0).write(RungDecision(False, 1))
    Store().run("halving").folder.delete("search/verdicts/halving.1.rung-1.json")
    titles = {"run?name=halving": "halving", "run?name=halving.1": "halving.1"}
    for view, title in {**titles, "compare?name=halving.1": "Compare"}.items():
        visit(view)
        expect(page.locator("h1")).to_have_text(title)
        expect(page.locator(".badge", has_text="Stopped at rung 1").first).to_be_visible()
    expect(page.locator(".badge", has_text="Succeeded")).to_have_count(0)
    assert "Succeeded" not in cli("describe", "halving.1")


def test_the_filter_searches_the_whole_log(page, visit, monkeypatch):
    monkeypatch.setattr(logs, "_BYTES_SEARCHED_AT_ONCE", 50_000)
    log = LogWriter(made_run("train").logs, "worker-0", 0, 1)
    noise = [f"step {step}" for step in range(2000)]
    log.write(
        ["an early Warning", *noise, "a \x1b[1mwarn\x1b[0ming", "x" * 9000 + " warning", *noise]
    )
    visit("run?name=train&find=WARNING")
    found = ["an early Warning", "a warning", f"…{'x' * 79} warning"]
    expect(page.locator(".entry .text")).to_have_text(found)
    log.write(["a late warning"])
    page.get_by_label("Filter lines").fill("late")
    expect(page.locator(".entry .text")).to_have_text(["a late warning"])


def test_no_terminal_escape_shows_as_junk(page, visit):
    lines = [
        "\x1b[38:5:196mplain\x1b[m",
        "\x1b]8;;https://example.test\x1b\\plain\x1b]8;;\x1b\\",
        "\x1b]0;a title\x07plain\x07",
        "\x1b(B\x1b7\x1b[?25l\x1b[2 q\x1b[>4;2mplain\x1b8\x1b=",
        "\x1bPq#0\x1b\\\x9b1mplain\x0f\x00",
        "10%\b\b\bplain\x1b[3",
    ]
    LogWriter(made_run("train").logs, "worker-0", 0, 1).write(lines)
    visit("run?name=train")
    expect(page.locator(".entry .text")).to_have_count(len(lines))
    assert page.locator(".entry .text").all_text_contents() == ["plain"] * len(lines)
