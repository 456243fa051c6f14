"""Make a Job of a function. The function itself travels apart, in `Composed.call`."""

import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path

from paceline.job.job import Composed, Job, Source
from paceline.job.names import dns_safe
from paceline.job.options import Options
from paceline.plan import CALL_MODULE, Plan, Program, draw_seed


def compose_function(
    function: Callable[..., object], context: Path | None, options: Options
) -> Composed:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    plan = Plan(Program("module", CALL_MODULE), str(Path.cwd()), draw_seed())
    plan = dataclasses.replace(plan, **options.plan_changes())
    source = Source(f"function {name}", str((context or _folder_of(function)).resolve()))
    return Composed(Job(dns_safe(name), plan, source, given_name=name))


def _folder_of(function: Callable[..., object]) -> Path:
    """That of the script or package that defines it. In a notebook, the current one."""
    top = sys.modules.get((getattr(function, "__module__", None) or "").partition(".")[0])
    file = getattr(top, "__file__", None)
    if not file or not Path(file).is_file() or file.startswith((sys.prefix, sys.base_prefix)):
        return Path.cwd()
    return Path(file).absolute().parents[Path(file).name == "__init__.py"]
