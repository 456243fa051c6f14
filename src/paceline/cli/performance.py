"""A run's pace, waits and resources as text, for `describe` and `metrics`."""

import time
from collections.abc import Mapping

from paceline.cli import text
from paceline.client.performance import NodeResources, Performance, Waits
from paceline.common.console import byte_size

_NODES_SHOWN = 16


def summary(performance: Performance | None) -> dict[str, str | None]:
    """Return labelled lines, of which those that are not known are empty."""
    if performance is None:
        return {}
    rates = {"rows/s": performance.rows_per_second, "steps/s": performance.steps_per_second}
    left = performance.seconds_left
    return {
        "Pace": ", ".join(f"{_rate(rate)} {unit}" for unit, rate in rates.items() if rate),
        "Time left": None
        if left is None
        else f"{text.duration(left)}, until {text.moment(time.time() + left)}",
        "Waiting for": ", ".join(
            f"{what} {share}" for what, share in _shares(performance.waits).items() if share
        ),
    }


def details(performance: Performance | None) -> list[str]:
    """Return a table of the nodes, and a paragraph for each bottleneck."""
    if performance is None:
        return []
    nodes = [_nodes(performance)] if performance.nodes else []
    return [*nodes, *(f"Slow {each.kind}: {each.message}" for each in performance.bottlenecks)]


def of_runs(runs: Mapping[str, Performance | None]) -> list[str]:
    """Return the paragraphs that end `metrics`."""
    known = {name: each for name, each in runs.items() if each}
    if len(runs) == 1:
        (only,) = runs.values()
        lines = [(f"{label}:", value) for label, value in summary(only).items() if value]
        return [*([text.table(lines)] if lines else []), *details(only)]
    rows = [
        (
            *(name, _rate(each.rows_per_second), _rate(each.steps_per_second)),
            None if each.seconds_left is None else text.duration(each.seconds_left),
            *_shares(each.waits).values(),
        )
        for name, each in known.items()
        if each.steps_per_second
    ]
    header = ("run", "rows/s", "steps/s", "time left", "data", "other ranks", "saves")
    return [
        *([f"pace and waits\n{text.table([header, *rows])}"] if rows else []),
        *(f"Slow {b.kind} in {n}: {b.message}" for n, p in known.items() for b in p.bottlenecks),
    ]


def _rate(rate: float | None) -> str | None:
    return None if rate is None else f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def _shares(waits: Waits) -> dict[str, str | None]:
    shares = {"data": waits.data, "other ranks": waits.ranks, "saves": waits.saves}
    return {what: _percent(share) for what, share in shares.items()}


def _used(used: int | None, limit: int | None) -> str | None:
    return None if used is None else byte_size(used) + (f" of {byte_size(limit)}" if limit else "")


def _nodes(performance: Performance) -> str:
    nodes, memory = performance.nodes, "MEMORY" if performance.is_live else "PEAK MEMORY"
    header = ("POD", "CPU CORES", memory, "GPU USE", f"GPU {memory}")
    width = 5 if any(node.resources.gpus for node in nodes) else 3
    table = text.table([row[:width] for row in (header, *map(_row, nodes[:_NODES_SHOWN]))])
    more = len(nodes) - _NODES_SHOWN
    return f"{table}\nand {more:,} more, which `describe --json` lists" if more > 0 else table


def _row(node: NodeResources) -> tuple[str | None, ...]:
    own = node.resources
    fullest = max(own.gpus, key=lambda gpu: gpu.memory_bytes or 0, default=None)
    return (
        node.pod,
        f"{own.cpu_cores:.1f} of {own.cpu_limit:g}",
        _used(own.memory_bytes, own.memory_limit),
        " ".join(_percent(gpu.utilization) or "-" for gpu in own.gpus) or None,
        _used(fullest.memory_bytes, fullest.memory_limit) if fullest else None,
    )
