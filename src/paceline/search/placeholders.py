"""Put a trial's hyperparameters into its command line, where the entrypoint says `{NAME}`."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from paceline.plan import Plan
from paceline.search import space

_PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}\s]+)\}")
_IN_A_SHELL = re.compile(rf"""{_PLACEHOLDER.pattern}|\\.|['"]""", re.DOTALL)


def filled_arguments(plan: Plan) -> list[str]:
    program = plan.program
    values = dict(_named(plan.experiment.hparams)) if plan.experiment else {}
    if (program.target, program.args[:1]) == ("sh", ["-c"]):
        return ["-c", _filled_for_a_shell(program.args[1], values), *program.args[2:]]
    return [_PLACEHOLDER.sub(lambda m: values.get(m[1], m[0]), word) for word in program.args]


def unused_values(plan: Plan) -> str | None:
    """What to tell a trial whose script reads no hyperparameter, unless its entrypoint has them."""
    assert plan.experiment is not None
    passed = {name for word in plan.program.args for name in _PLACEHOLDER.findall(word)}
    varied = space.varied(plan.experiment.config["hyperparameters"], plan.experiment.hparams)
    unused = [name for name in varied if not any(f"{name}.".startswith(f"{p}.") for p in passed)]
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
    """A quote that is open at a placeholder is closed around it, so a value always stays text."""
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
