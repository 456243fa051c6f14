"""From a config's hyperparameters to each trial's values, plan and argv."""

import dataclasses
import functools
import json
import math
import operator
import random
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from paceline.job.plan import Experiment, Plan, Trial
from paceline.search.halving import bracket_order

Place = tuple[str, ...]


_PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}\s]+)\}")
_IN_A_SHELL = re.compile(rf"""{_PLACEHOLDER.pattern}|\\.|['"]""", re.DOTALL)
MOST_DRAWS = 100
"""How often one trial is drawn again while InvalidHP rejects its values."""


def ranges(group: dict[str, Any], place: Place = ()) -> Iterator[tuple[Place, dict[str, Any]]]:
    """Yield each hyperparameter that has a `type`, in the order of the config."""
    for key, value in group.items():
        if isinstance(value, dict):
            yield from [((*place, key), value)] if "type" in value else ranges(value, (*place, key))


def draw(group: dict[str, Any], seed: int) -> dict[str, Any]:
    """Draw values. Each depends on the seed and its own name, so changing one leaves the rest."""
    values = {}
    for place, spec in ranges(group):
        kind = spec["type"]
        generator = random.Random(f"{seed} {'.'.join(map(str, ('hyperparameters', *place)))}")
        if kind in ("const", "categorical"):
            values[place] = spec["val"] if kind == "const" else generator.choice(spec["vals"])
        elif kind == "int":
            values[place] = generator.randint(spec["minval"], spec["maxval"])
        else:
            drawn = generator.uniform(spec["minval"], spec["maxval"])
            values[place] = spec["base"] ** drawn if kind == "log" else drawn
    return _filled(group, values)


def grid_size(group: dict[str, Any]) -> int:
    return math.prod(_count(spec) for _, spec in ranges(group))


def grid_point(group: dict[str, Any], index: int) -> dict[str, Any]:
    """Return the grid's point `index`, from 0. The last hyperparameter changes fastest."""
    values = {}
    for place, spec in reversed(list(ranges(group))):
        index, own = divmod(index, _count(spec))
        values[place] = _grid_value(spec, own)
    return _filled(group, values)


def varied(group: dict[str, Any], hparams: dict[str, Any]) -> dict[str, Any]:
    """Return a trial's values of the hyperparameters that the search varies, by dotted name."""
    return {
        ".".join(map(str, place)): functools.reduce(operator.getitem, place, hparams)
        for place, spec in ranges(group)
        if spec["type"] != "const"
    }


def _count(spec: dict[str, Any]) -> int:
    if spec["type"] in ("const", "categorical"):
        return 1 if spec["type"] == "const" else len(spec["vals"])
    most = spec["maxval"] - spec["minval"] + 1 if spec["type"] == "int" else spec["count"]
    return int(min(spec["count"], most))


def _grid_value(spec: dict[str, Any], index: int) -> Any:
    kind, count = spec["type"], _count(spec)
    if kind in ("const", "categorical"):
        return spec["val"] if kind == "const" else spec["vals"][index]
    share = index / (count - 1) if count > 1 else 0.5
    value = spec["minval"] * (1 - share) + spec["maxval"] * share
    if kind == "int":
        return int(math.copysign(math.floor(abs(value) + 0.5), value))  # half away from zero
    return float(spec["base"] ** value if kind == "log" else value)


def _filled(group: dict[str, Any], values: dict[Place, Any], place: Place = ()) -> dict[str, Any]:
    def value_of(own: Place, written: Any) -> Any:
        if own in values:
            return values[own]
        return _filled(written, values, own) if isinstance(written, dict) else written

    return {key: value_of((*place, key), written) for key, written in group.items()}


def program_args(plan: Plan) -> list[str]:
    """Return the program's arguments, with each `{NAME}` replaced by that hyperparameter."""
    program = plan.program
    values = dict(_named(plan.experiment.hparams)) if plan.experiment else {}
    if (program.target, program.args[:1]) == ("sh", ["-c"]):
        return ["-c", _filled_for_a_shell(program.args[1], values), *program.args[2:]]
    return [_PLACEHOLDER.sub(lambda m: values.get(m[1], m[0]), arg) for arg in program.args]


def unused_values(plan: Plan) -> str | None:
    """Return the error for a script that reads no hyperparameter, unless its argv has them all."""
    assert plan.experiment is not None
    passed = {name for arg in plan.program.args for name in _PLACEHOLDER.findall(arg)}
    names = varied(plan.experiment.config["hyperparameters"], plan.experiment.hparams)
    unused = [name for name in names if not any(f"{name}.".startswith(f"{p}.") for p in passed)]
    if not unused:
        return None
    return (
        f"the search varies {', '.join(unused)}, which never reached the script, so its trials "
        f"would be alike. Add `--{unused[0]} {{{unused[0]}}}` to the entrypoint, or read "
        "paceline.get_cluster_info().trial.hparams before training."
    )


def _named(hparams: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in hparams.items():
        yield f"{prefix}{name}", value if isinstance(value, str) else json.dumps(value)
        if isinstance(value, Mapping):
            yield from _named(value, f"{prefix}{name}.")


def _filled_for_a_shell(text: str, values: Mapping[str, str]) -> str:
    """Fill a shell command. An open quote is closed around each value, so that it stays text."""
    quote = ""

    def fill(found: re.Match[str]) -> str:
        nonlocal quote
        if found[1] in values:
            return f"{quote}{shlex.quote(values[found[1]])}{quote}"
        if found[0] in ("'", '"') and quote in ("", found[0]):
            quote = "" if quote else found[0]
        elif (found[0], quote) == ("\\'", "'"):  # no escape, in single quotes
            quote = ""
        return found[0]

    return _IN_A_SHELL.sub(fill, text)


def trial_name(search_name: str, place: int, draw_number: int = 1) -> str:
    return f"{search_name}.{place}" + (f".{draw_number}" if draw_number > 1 else "")


def trial_plan(plan: Plan, place: int, draw_number: int) -> Plan:
    """Derive a trial's plan from the seed, alike on every pod. Both numbers count from 1."""
    search, experiment = plan.search, plan.experiment
    assert search is not None and experiment is not None
    seed = random.Random(f"{plan.seed} trial {place} {draw_number}").randrange(2**31)
    declared = experiment.config["hyperparameters"]
    hparams = grid_point(declared, place - 1) if search.is_grid else draw(declared, seed)
    bracket = bracket_order(search.brackets)[place - 1]
    return dataclasses.replace(
        plan,
        seed=seed,
        number=plan.number + place,
        experiment=Experiment(experiment.config, hparams),
        search=None,
        trial=Trial(plan.number, place, bracket),
        suspended=False,
    )
