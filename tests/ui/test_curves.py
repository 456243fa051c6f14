"""Metrics as curves."""

import math
import random
from pathlib import Path

import pytest
from ui.stores import long_run, made_run, training

from paceline.store import segments
from paceline.store.curves import BUCKETS, Curves, Span
from paceline.store.metrics import MetricsWriter, Report, read_metrics


@pytest.mark.parametrize("seed", range(5))
def test_through_any_restarts_the_curve_is_the_stored_history(seed, monkeypatch):
    monkeypatch.setattr(segments, "_LOCAL_SEGMENT_BYTES", 400)
    draw, folder, count = random.Random(seed), made_run("train").metrics, 0
    curves = Curves(folder)
    for _ in range(6):
        writer = MetricsWriter(folder, 0, draw.randint(0, count))
        for _ in range(draw.randint(0, 5)):
            writer.write(training(3 * writer.count + 3, [draw.random() for _ in range(3)]))
            if draw.random() < 0.3:
                curves.read(Span())
        count = writer.count
        stored = [value for report in read_metrics(folder) for value in report.per_step["loss"]]
        for read in (curves.read(Span()), Curves(folder).read(Span())):
            points = [pair for c in read for pair in zip(c["steps"], c["mean"], strict=True)]
            assert points == list(enumerate(stored, 1))


def test_thinning_keeps_a_spike_and_zooming_finds_its_step(ui):
    long_run("long", 40_000)
    (curve,) = ui.get("curves", name="long")["curves"]
    assert (curve["points"], len(curve["steps"]), max(curve["high"])) == (40_000, BUCKETS, 50)
    (near,) = ui.get("curves", name="long", first=19_900, last=19_999)["curves"]
    assert (near["points"], near["steps"][near["mean"].index(50)]) == (100, 19_901)
    assert ui.get("curves", name="long", first=1e9)["curves"][0]["steps"] == []


def test_what_is_no_finite_number_leaves_a_gap_or_is_left_out(ui):
    writer = MetricsWriter(made_run("train").metrics, 0, 0)
    writer.write(training(6, [1.0, math.nan, None, math.inf, 1.7e308, -math.inf]))
    writer.write(Report("validation", 6, {"text": "\ud800", "list": [1], "huge": 10**400, "n": 2}))
    loss, other = ui.get("curves", name="train")["curves"]
    assert (loss["steps"], loss["mean"]) == ([1, 2, 4, 5, 6], [1, None, None, 1.7e308, None])
    assert (loss["not_finite"], loss["report"]["value"]) == ([2, 4, 6], "-Infinity")
    assert (other["name"], other["mean"]) == ("n", [2])


def test_a_line_is_read_once_and_only_when_it_is_whole():
    folder = made_run("train").metrics
    writer, curves = MetricsWriter(folder, 0, 0), Curves(folder)
    for step in (1, 2):
        writer.write(training(step, [float(step)]))
    (segment,) = Path(folder.path).glob("*.jsonl")
    whole = segment.read_bytes()
    segment.write_bytes(whole[:-9])
    assert curves.read(Span())[0]["mean"] == [1]
    segment.write_bytes(whole.replace(b"[1.0]", b"[9.0]"))
    assert curves.read(Span())[0]["mean"] == [1, 2]


def test_each_call_of_fit_has_its_own_curves():
    folder = made_run("train").metrics
    for fit in (0, 1):
        MetricsWriter(folder, fit, 0).write(training(1, [float(fit)]))
    assert [(c["fit"], c["mean"]) for c in Curves(folder).read(Span())] == [(0, [0]), (1, [1])]
