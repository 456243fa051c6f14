"""Make a Job of a script, and revise one for a resume."""

import dataclasses
import os
from pathlib import Path

from paceline.errors import InvalidValue
from paceline.job.job import Composed, Job, Source
from paceline.job.names import dns_safe
from paceline.job.options import Options
from paceline.job.source_check import parse_source
from paceline.plan import CALL_MODULE, Plan, Program, draw_seed


def compose_script(target: Path, context: Path | None, options: Options) -> Composed:
    _refuse_overrides(options)
    plan = Plan(_script(target, options), str(Path.cwd()), draw_seed())
    source = Source(str(target.absolute()), str((context or target.parent).resolve()))
    plan = dataclasses.replace(plan, **options.plan_changes())
    return Composed(Job(dns_safe(target.stem), plan, source))


def revise_script(job: Job, options: Options) -> Composed:
    _refuse_overrides(options)
    program = job.plan.program
    if program.kind == "script":
        parse_source(Path(job.plan.workdir, program.target))
    if options.args is not None and program.target == CALL_MODULE:
        raise InvalidValue("a function keeps its arguments. Submit it again for others.")
    if options.args is not None:
        program = dataclasses.replace(program, args=[str(arg) for arg in options.args])
    plan = dataclasses.replace(job.plan, **options.plan_changes(), program=program)
    return Composed(dataclasses.replace(job, plan=plan))


def _script(target: Path, options: Options) -> Program:
    args = [str(arg) for arg in options.args or ()]
    if target.suffix != ".py" and os.access(target, os.X_OK):
        return Program("command", str(target.absolute()), args)
    if target.suffix not in (".py", ""):
        raise InvalidValue(
            f"{target} is no Python script (.py), executable, config or manifest (.yaml, .json)."
        )
    parse_source(target)
    return Program("script", str(target), args)


def _refuse_overrides(options: Options) -> None:
    if options.config:
        raise InvalidValue(
            "--config changes an experiment config. A script takes arguments after --."
        )
