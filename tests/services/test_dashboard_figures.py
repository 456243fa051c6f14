"""In Chromium: every number on the dashboard is right, whole, and says what it is."""

import re

import pytest
from playwright.sync_api import expect
from support.browser import card, column
from ui.stores import add_model, configured, copy_recorded, made_run, training

from paceline.store.metrics import MetricsWriter, Report
from paceline.store.runs import Store

IS_INSIDE = """(label) => {
    const [own, plot] = [label, label.closest("svg")].map((each) => each.getBoundingClientRect());
    return own.left >= plot.left && own.right <= plot.right;
}"""


def test_a_chart_has_the_value_of_the_command_line_and_says_of_which_steps(page, visit, cli):
    writer = MetricsWriter(made_run("train").metrics, 0, 0)
    writer.write(training(1000, [2.5] * 1000))
    writer.write(training(1100, [2.5] * 98 + [0.25, 0.125]))
    writer.write(Report("validation", 1100, {"accuracy": 0.012345}))
    visit("run?name=train")
    expect(page.locator(".last")).to_have_text(shown := ["2.4537", "0.0123"])
    expect(page.locator(".of-steps")).to_have_text(
        ["mean of steps 1,001\N{EN DASH}1,100", "at step 1,100"]
    )
    table = cli("metrics", "train")
    assert all(re.search(rf"1100 +{value}\b", table) for value in shown), table
    plot = page.locator(".plot").first
    plot.hover(position={"x": plot.bounding_box()["width"] - 5, "y": 100})
    expect(plot.locator(".tip")).to_contain_text(
        "0.9583mean of steps 1,098\N{EN DASH}1,100, from 0.1250 to"
    )


def test_hyperparameters_are_never_rounded_or_hidden(page, visit):
    for name, beta, salt in (("a", 0.99995, 2**63), ("b", 0.99999, 2**63 + 1)):
        hparams = {"adam": {"beta": beta}, "epochs": ord(name), "salt": salt}
        configured(name, hparams)
        add_model(name, hparams=hparams)
    visit("compare?name=a&name=b")
    expect(column(page, "adam.beta")).to_have_text(["0.99995", "0.99999"])
    expect(column(page, "salt")).to_have_text([str(2**63), str(2**63 + 1)])
    visit("models")
    expect(card(page, "a").locator("dd .pairs > span")).to_have_text(
        ["adam.beta 0.99995", "epochs 97", f"salt {2**63}"]
    )


def test_a_search_tells_close_numbers_and_long_names_apart(page, visit, cli):
    copy_recorded()
    names = [f"organisation/a-family-of-models/with-a-long-name-{size}" for size in "ab"]
    for trial, beta, name in zip(
        Store().run("halving").trials(), (0.99995, 0.99999), names, strict=True
    ):
        job = trial.read_job()
        experiment = job["plan"]["experiment"]
        experiment["hparams"] = {"beta": beta, "net": name}
        choice = {"type": "categorical", "vals": names}
        experiment["config"]["hyperparameters"] = {"beta": choice, "net": choice}
        trial.job.write(job)
    visit("run?name=halving")
    assert sorted(column(page, "beta").all_text_contents()) == ["0.99995", "0.99999"]
    expect(page.locator(".scatter .remark span")).to_have_text([f"#1 {names[0]}", f"#2 {names[1]}"])
    assert "beta 0.99995" in cli("describe", "halving")


@pytest.mark.parametrize("scale", ["", "&log=1"])
def test_axis_labels_are_whole_and_distinct(page, visit, scale):
    writer = MetricsWriter(made_run("train").metrics, 0, 0)
    ranges = [
        (123456789012, 123456799012),
        (1e-4, 1.00001e-4),
        (-1.0000001, -1),
        (1e20, 1.00001e20),
    ]
    for number, values in enumerate(ranges):
        writer.write(training(123_456_789, list(values), f"m{number}"))
    visit(f"run?name=train&from=123456780&to=123456790{scale}")
    expect(page.locator(".line")).to_have_count(len(ranges))
    for plot in page.locator(".plot").all():
        for axis in "xy":
            labels = plot.locator(f".tick.{axis}").all_text_contents()
            assert len(set(labels)) == len(labels) > 1, labels
    assert all(page.locator(".tick").evaluate_all(f"(all) => all.map({IS_INSIDE})"))
    expect(page.locator(".tick.y").first).to_have_text("123.45679B")


def test_a_log_scale_leaves_out_what_is_not_positive_and_says_so(page, visit):
    writer = MetricsWriter(made_run("train").metrics, 0, 0)
    writer.write(training(5, [10.0, 1.0, -5.0, 0.0, 0.1], "mixed"))
    writer.write(training(5, [-1.0, -2.0], "negative"))
    visit("run?name=train")
    mixed, negative = (page.locator(".chart", has_text=name) for name in ("mixed", "negative"))
    expect(mixed.locator(".dot")).to_have_count(5)
    page.get_by_label("Log scale").check()
    expect(mixed.locator(".dot")).to_have_count(3)
    expect(mixed).to_contain_text("leaves out values of 0 or less")
    expect(negative).to_contain_text("this scale is linear")
    expect(negative.locator(".dot")).to_have_count(2)


def test_the_best_value_is_that_of_all_validations_that_were_kept(page, visit):
    ranked_by = {"metric": "accuracy", "smaller_is_better": False}
    for run, name in ((configured("config", {}), "val_loss"), (made_run("loop"), "accuracy")):
        first = MetricsWriter(run.metrics, 0, 0, ranked_by)
        for step, value in enumerate((0.5, 0.2305, 0.75, 0.1, 0.9), 1):
            first.write(Report("validation", step, {name: value}))
        MetricsWriter(run.metrics, 0, 3, ranked_by).write(Report("validation", 4, {name: 0.317}))
    visit("compare?name=config&name=loop")
    expect(column(page, "Best val_loss")).to_have_text(["0.2305", "\N{EN DASH}"])
    expect(column(page, "Best accuracy")).to_have_text(["\N{EN DASH}", "0.7500"])


def test_among_many_metrics_no_group_is_crowded_out(page, visit):
    writer = MetricsWriter(configured("train", {}).metrics, 0, 0)
    many = {f"layer_{number}": 1.0 for number in range(30)}
    writer.write(Report("training", 1, {**many, "loss": 1.0}))
    writer.write(Report("validation", 1, {**many, "val_loss": 1.0}))
    visit("run?name=train")
    expect(page.locator(".chart", has_text="validation")).to_have_count(12)
    expect(page.locator(".chart", has_text="loss")).to_have_count(2)
    page.get_by_role("button", name="Show more charts (38 left)").click()
    page.reload()
    expect(page.locator(".chart")).to_have_count(62)
