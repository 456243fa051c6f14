"""Metrics as a table and as plots in the terminal."""

import collections
import dataclasses
import itertools
import math
import shutil
import statistics
from collections.abc import Mapping, Sequence

import plotille

from paceline.cli.text import table
from paceline.errors import InvalidValue, did_you_mean
from paceline.store.metrics import COUNTERS, Report, format_value, merged

_MOST_ROWS = 20
_PLOT_HEIGHT = 10
_COLOURS = ("blue", "red", "green", "yellow", "magenta", "cyan")

Points = list[tuple[int, float]]


def select(runs: dict[str, list[Report]], names: Sequence[str] | None) -> dict[str, list[Report]]:
    if not names or not (known := _names([r for reports in runs.values() for r in reports])):
        return runs
    for name in names:
        if name not in known:
            who, has = (
                ("the run has", "It has") if len(runs) == 1 else ("the runs have", "They have")
            )
            guess = did_you_mean(name, known) or f" {has} {', '.join(known)}."
            raise InvalidValue(f"{who} no metric '{name}'.{guess}")
    return {run: _narrowed(reports, names) for run, reports in runs.items()}


def _narrowed(reports: list[Report], names: Sequence[str]) -> list[Report]:
    narrowed = (
        dataclasses.replace(
            report,
            metrics={k: v for k, v in report.metrics.items() if k in names},
            per_step={k: v for k, v in report.per_step.items() if k in names},
        )
        for report in reports
    )
    return [report for report in narrowed if report.metrics]


def render(reports: list[Report], every_row: bool, plot_all: bool) -> str:
    if not reports:
        return (
            "No metrics have been reported. They come from a trainer's logs, a Loop or TensorBoard."
        )
    parts = []
    for fit, group in dict.fromkeys((report.fit, report.group) for report in reports):
        own = [report for report in reports if (report.fit, report.group) == (fit, group)]
        own = merged(_by_step(own))
        names = _names(own)
        shown = own if every_row else own[:: -math.ceil(len(own) / _MOST_ROWS)][::-1]
        rows = [(r.step, *(format_value(r.metrics.get(n))[:40] for n in names)) for r in shown]
        title = _title(fit, group)
        if len(shown) < len(own):
            title += f": {len(shown)} of {len(own)} reports (--all shows every one)"
        parts.append(f"{title}\n{table([('step', *names), *rows])}")
        plotted = names[: None if plot_all else 1]
        parts += filter(None, (_plot(name, {"": _points(own, name)}) for name in plotted))
    return "\n\n".join(parts)


def compare(runs: Mapping[str, list[Report]], plot_all: bool) -> str:
    """Show each run's latest values, and the runs' curves on one plot."""
    everything, parts = [report for reports in runs.values() for report in reports], []
    for fit, group in dict.fromkeys((report.fit, report.group) for report in everything):
        own = [
            merged(_by_step([r for r in reports if (r.fit, r.group) == (fit, group)]))
            for reports in runs.values()
        ]
        names, rows = _names([report for reports in own for report in reports]), []
        for key, (run, reports) in enumerate(zip(runs, own, strict=True), 1):
            latest = {name: value for report in reports for name, value in report.metrics.items()}
            values = (format_value(latest.get(name))[:40] or None for name in names)
            rows.append((f"[{key}] {run}", reports[-1].step if reports else None, *values))
        parts.append(f"{_title(fit, group)}\n{table([('run', 'step', *names), *rows])}")
        for name in names[: None if plot_all else 1]:
            curves = {str(key): _points(reports, name) for key, reports in enumerate(own, 1)}
            parts += filter(None, [_plot(name, curves)])
    return "\n\n".join(parts) or render([], False, False)


def _title(fit: int, group: str) -> str:
    return f"{group} (training {fit + 1})" if fit > 0 else group


def _by_step(reports: list[Report]) -> list[Report]:
    """Sort by step, since each TensorBoard tag may count its own. Keep rounds of steps apart."""
    rounds, last = collections.Counter[str](), dict[str, int]()

    def place(report: Report) -> tuple[int, int]:
        name = next(iter(report.metrics), "")
        rounds[name] += report.step < last.get(name, report.step)
        last[name] = report.step
        return rounds[name], report.step

    return sorted(reports, key=place)


def _names(reports: Sequence[Report]) -> list[str]:
    names = dict.fromkeys(name for report in reports for name in report.metrics)
    return [name for name in names if name not in COUNTERS]


def _points(reports: Sequence[Report], name: str) -> Points:
    return [
        (step, float(value))
        for report in reports
        for values in [report.per_step.get(name) or [report.metrics.get(name)]]
        for step, value in enumerate(values, report.step - len(values) + 1)
        if isinstance(value, int | float) and math.isfinite(value) and abs(value) < 1e300
    ]


def _plot(title: str, curves: Mapping[str, Points]) -> str | None:
    """A curve's key, unless it is empty, is written at its end."""
    if all(len(points) < 2 for points in curves.values()):
        return None
    width = max(min(shutil.get_terminal_size().columns - 14, 100), 20)
    means = {key: _thinned(points, width) for key, points in curves.items() if points}
    values = [value for points in means.values() for _, value in points]
    steps = [step for points in curves.values() for step, _ in points]
    low, high, first, last = min(values), max(values), min(steps), max(steps)
    canvas = plotille.Canvas(width, _PLOT_HEIGHT, xmin=0, ymin=0, xmax=1.001, ymax=1.001)
    marks: dict[int, str] = collections.defaultdict(str)
    for key, points in means.items():
        colour = _COLOURS[(int(key) - 1) % len(_COLOURS)] if key else None
        scaled = [
            ((s - first) / (last - first or 1), (v - low) / (high - low or 1)) for s, v in points
        ]
        for start, end in itertools.pairwise([scaled[0], *scaled]):
            canvas.line(*start, *end, color=colour)
        marks[_PLOT_HEIGHT - 1 - int(scaled[-1][1] / 1.001 * _PLOT_HEIGHT)] += key and f" [{key}]"
    labels = [format_value(high), *[""] * (_PLOT_HEIGHT - 2), format_value(low)]
    rows = enumerate(zip(labels, canvas.plot().splitlines(), strict=True))
    lines = [f"{label:>10} |{row}{marks[index]}" for index, (label, row) in rows]
    axis = f"{'step':>10}  {first}{last:>{width - len(str(first))}}"
    return "\n".join([title, *lines, axis])


def _thinned(points: Points, count: int) -> Points:
    size = math.ceil(len(points) / count)
    chunks = [points[start : start + size] for start in range(0, len(points), size)]
    return [(chunk[-1][0], statistics.fmean(value for _, value in chunk)) for chunk in chunks]
