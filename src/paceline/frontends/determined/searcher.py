"""Check a config's `hyperparameters`, and turn its `searcher` into the plan of a search."""

import math
from typing import Any

from paceline.common.yaml_file import Document, dotted
from paceline.errors import did_you_mean
from paceline.frontends.determined.schema import ExperimentConfig
from paceline.job.plan import Bracket, Search
from paceline.search import halving, space
from paceline.search.space import ranges

_KEYS = {
    "const": ("val",),
    "int": ("minval", "maxval"),
    "double": ("minval", "maxval"),
    "log": ("base", "minval", "maxval"),
    "categorical": ("vals",),
}

MAX_TRIALS = 10_000

_COUNTERS = {"batch": "batches", "epoch": "epochs", "record": "records"}


def check(group: dict[str, Any], document: Document) -> None:
    for own, spec in ranges(group):
        place = ("hyperparameters", *own)
        if problem := _problem(spec):
            raise document.error(place, f"{dotted(place)} {problem}")


def _problem(spec: dict[str, Any]) -> str | None:
    kind = str(spec["type"])
    if kind not in _KEYS:
        return (
            f"has the unknown type '{kind}'.{did_you_mean(kind, _KEYS)} For a plain mapping with "
            "a key 'type', write {type: const, val: ...}."
        )
    needed = _KEYS[kind]
    if unknown := [str(key) for key in spec if key not in (*needed, "type", "count")]:
        return f"has the unknown key '{unknown[0]}'.{did_you_mean(unknown[0], needed)}"
    if missing := [key for key in needed if key not in spec]:
        return f"is of type {kind}, and needs {' and '.join(missing)}."
    if kind == "categorical" and not (isinstance(spec["vals"], list) and spec["vals"]):
        return "needs a list of at least one value in vals."
    if "minval" in needed:
        allowed = (int,) if kind == "int" else (int, float)
        if any(type(spec[key]) not in allowed for key in needed):
            return f"needs {'whole ' if kind == 'int' else ''}numbers in {', '.join(needed)}."
        if not spec["minval"] <= spec["maxval"] or spec.get("base", 1) <= 0:
            return "needs minval at most maxval" + (
                ", and a base above 0." if "base" in spec else "."
            )
        if not all(abs(spec[key]) < 1e300 for key in needed) or (
            kind == "log" and max(spec[k] * math.log10(spec["base"]) for k in needed[1:]) > 300
        ):
            return "is too large" + (": its bounds are exponents." if kind == "log" else ".")
    return None


def search_of(config: ExperimentConfig, document: Document) -> Search | None:
    """Plan the search, for one trial at a time. The backend raises that to what it can hold."""
    searcher = config.searcher

    def needed(key: str, example: str) -> int:
        if not (value := getattr(searcher, key)):
            problem = f"the searcher {searcher.name} needs {key}. Add, say, {key}: {example}."
            raise document.error(("searcher",), problem)
        return int(value)

    if searcher.name == "single":
        return None
    trials = _grid_size(config, document) if searcher.name == "grid" else needed("max_trials", "16")
    if trials > MAX_TRIALS:
        raise document.error(("searcher",), f"that is over {MAX_TRIALS:,} trials. Search fewer.")
    slots = max(config.resources.slots_per_trial, 1)
    by_slots = max((config.resources.max_slots or trials * slots) // slots, 1)
    most = min(searcher.max_concurrent_trials or trials, trials, by_slots)
    if searcher.name in ("random", "grid"):
        return Search([Bracket(trials, [])], most, is_grid=searcher.name == "grid")
    unit, length = next(iter((searcher.max_length or {"": 0}).items()))
    max_time = searcher.max_time or length or needed("max_time", "1000")
    if not (metric := searcher.time_metric or unit):
        raise document.error(("searcher",), "max_time needs a time_metric, such as batches.")
    if searcher.name == "async_halving":
        counts = [needed("num_rungs", "3")]
    else:
        counts = searcher.bracket_rungs or halving.rung_counts(
            max_time, trials, searcher.divisor, searcher.max_rungs, searcher.mode
        )
    brackets = halving.brackets(counts, max_time, trials, searcher.divisor)
    return Search(
        brackets, most, divisor=searcher.divisor, time_metric=_COUNTERS.get(metric, metric)
    )


def length_of(config: ExperimentConfig) -> dict[str, int] | None:
    """Return `max_length`, or the length that `max_time` implies."""
    searcher = config.searcher
    unit = _COUNTERS.get(searcher.time_metric or "", searcher.time_metric)
    if searcher.max_time and unit in _COUNTERS.values():
        return searcher.max_length or {str(unit): searcher.max_time}
    return searcher.max_length


def _grid_size(config: ExperimentConfig, document: Document) -> int:
    for place, spec in space.ranges(config.hyperparameters):
        if "minval" in spec and (type(spec.get("count")) is not int or spec["count"] < 1):
            own = ("hyperparameters", *place)
            raise document.error(own, f"a grid needs a count in {dotted(own)}. Add, say, count: 3.")
    return space.grid_size(config.hyperparameters)
