"""The front doors: make a Job of a script or an experiment config, and revise one for a resume."""

import contextlib
import dataclasses
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline.errors import InvalidValue, UsageError, did_you_mean
from paceline.job.experiment import ReadConfig, read_config
from paceline.job.job import Job, Source
from paceline.job.names import dns_safe
from paceline.job.options import MAX_RANKS, Options
from paceline.job.source_check import parse_source
from paceline.job.yaml_file import Document, from_plain, read_documents
from paceline.masking import REDACTED, looks_secret
from paceline.plan import DEFAULT_KEEP_LATEST, Plan, Program


@dataclass(frozen=True)
class Composed:
    job: Job
    secret_values: dict[str, str]
    notes: list[str] = field(default_factory=list)


def compose(target: Path, context: Path | None, options: Options) -> Composed:
    _check_paths(target, context)
    code = (context or target.parent).absolute()
    source = Source(str(target.absolute()), str(code.resolve()))
    changes = options.plan_changes()
    if options.test:
        changes.setdefault("max_restarts", 0)
    if target.suffix.lower() not in (".yaml", ".yml", ".json"):
        _refuse_overrides(options)
        plan = Plan(_script(target, options), str(Path.cwd()), secrets.randbelow(2**31))
        job = Job(dns_safe(target.stem), dataclasses.replace(plan, **changes), source)
        return _with_environment(job, {}, options, [])
    read = read_config(_only_document(target), options.config, context or target.parent)
    config, seed = read.config, read.config.reproducibility.experiment_seed
    plan = Plan(
        read.entrypoint.program, str(code), secrets.randbelow(2**31) if seed is None else seed
    )
    plan = dataclasses.replace(plan, **changes)
    notes = list(read.entrypoint.notes)
    plan = dataclasses.replace(plan, **{**_from_config(read, plan, options, notes), **changes})
    if ignored := config.keys_without_effect():
        notes.append(f"these keys of {target} have no effect here: {', '.join(ignored)}.")
    if (code / "startup-hook.sh").exists():
        notes.append("startup-hook.sh is not run: the current Python environment is used as it is.")
    if read.holds_secrets:
        source = dataclasses.replace(source, withheld=[str(target.resolve())])
    job = Job(dns_safe(config.name or code.resolve().name), plan, source)
    return _with_environment(job, read.variables(), options, notes)


def revise(job: Job, options: Options) -> Composed:
    """The next launch of a stored job."""
    before, changes = job.plan, options.plan_changes()
    if not Path(before.workdir).is_dir():
        raise UsageError(f"{before.workdir}, where {job.name} runs, is gone. Restore that folder.")
    plan = dataclasses.replace(before, **changes, launch=before.launch + 1, suspended=False)
    notes: list[str] = []
    variables: dict[str, str] = {}
    if before.experiment is None:
        _refuse_overrides(options)
        script = Path(before.workdir, before.program.target)
        _check_paths(script, None)
        if before.program.kind == "script":
            parse_source(script)
        if options.args is not None:
            changes["program"] = dataclasses.replace(plan.program, args=list(options.args))
    else:
        old, new = (
            read_config(
                Document("the run's config", from_plain(before.experiment.config)),
                o,
                Path(before.workdir),
            )
            for o in ((), options.config)
        )
        # Only what --config changes: the flags of earlier launches still hold.
        was, now = _from_config(old, plan, Options(), []), _from_config(new, plan, options, [])
        changes = {**{key: value for key, value in now.items() if was[key] != value}, **changes}
        variables = {k: v for k, v in new.variables().items() if old.variables().get(k) != v}
        variables = {**_secrets_in_config(job), **variables}
    job = dataclasses.replace(job, plan=dataclasses.replace(plan, **changes))
    return _with_environment(job, variables, options, notes)


def _from_config(
    read: ReadConfig, plan: Plan, options: Options, notes: list[str]
) -> dict[str, Any]:
    config, program = read.config, read.entrypoint.program
    slots, storage = max(config.resources.slots_per_trial, 1), config.checkpoint_storage
    place = ("resources", "slots_per_trial")
    if options.args:
        raise InvalidValue(
            "arguments after -- are for a script. Put them in the config's entrypoint."
        )
    if slots > MAX_RANKS:
        raise read.document.error(place, f"slots_per_trial is over {MAX_RANKS}. Lower it.")
    if slots > 1 and not read.entrypoint.per_slot and options.nproc is None:
        notes.append(
            f"the entrypoint names no launcher, so it runs once a node, not in {slots} slots. "
            "Pass --nproc, or start it with `python3 -m determined.launch.torch_distributed`."
        )
    nproc = max(slots // plan.max_nodes, 1) if read.entrypoint.per_slot else 1
    if read.entrypoint.per_slot and options.nproc is None and nproc * plan.max_nodes != slots:
        notes.append(
            f"{slots} slots do not divide over {plan.max_nodes} nodes: each node has {nproc}."
        )
    return {
        "program": program,
        "experiment": read.experiment(plan.seed),
        "nproc": nproc,
        "max_restarts": config.max_restarts,
        "grace_seconds": config.preemption_timeout,
        "keep_latest": max(storage.save_trial_latest, DEFAULT_KEEP_LATEST),
        "keep_best": max(storage.save_trial_best, storage.save_experiment_best, 1),
    }


def _with_environment(
    job: Job, from_config: dict[str, str], options: Options, notes: list[str]
) -> Composed:
    if job.plan.nproc * job.plan.max_nodes > MAX_RANKS:
        raise InvalidValue(f"that is over {MAX_RANKS} ranks. Lower --nproc or --nodes.")
    given = {**job.source.env, **from_config, **{k: str(v) for k, v in options.env.items()}}
    for name in (*given, *options.secrets):
        if not name or set(name) & set("=,\0"):
            shown = name.partition("=")[0]
            raise InvalidValue(f"'{shown}' must be just a variable's name. Use --secret NAME.")
    names = sorted({*job.source.secrets, *options.secrets, *filter(looks_secret, given)})
    values = {name: given.get(name, os.environ.get(name)) for name in names}
    if missing := [name for name, value in values.items() if value is None]:
        raise InvalidValue(
            f"the secret {missing[0]} is not set, and its value is never stored with a run. "
            f"Run `export {missing[0]}=...` first."
        )
    env = {name: value for name, value in given.items() if name not in names}
    job = dataclasses.replace(job, source=dataclasses.replace(job.source, env=env, secrets=names))
    return Composed(job, {name: value or "" for name, value in values.items()}, notes)


def _secrets_in_config(job: Job) -> dict[str, str]:
    """The stored config has them masked, so they are read from the user's file again."""
    with contextlib.suppress(UsageError):
        if job.source.withheld:
            read = read_config(_only_document(Path(job.source.target)), (), Path(job.plan.workdir))
            return {k: v for k, v in read.variables().items() if looks_secret(k) and v != REDACTED}
    return {}


def _script(target: Path, options: Options) -> Program:
    args = [str(arg) for arg in options.args or ()]
    if target.suffix != ".py" and os.access(target, os.X_OK):
        return Program("command", str(target.absolute()), args)
    if target.suffix not in (".py", ""):
        raise InvalidValue(
            f"{target} is not a Python script (.py), an executable or an experiment config (.yaml)."
        )
    parse_source(target)
    return Program("script", str(target), args)


def _only_document(path: Path) -> Document:
    documents = read_documents(path)
    if not documents:
        raise UsageError(f"{path} is empty. An experiment config needs entrypoint and searcher.")
    if any(document.find(("apiVersion",))[1] for document in documents):
        raise UsageError(f"{path} is a Kubernetes manifest. Give a script or an experiment config.")
    if len(documents) > 1:
        raise documents[1].error((), "a second document starts here. A config has one: remove ---.")
    return documents[0]


def _check_paths(target: Path, context: Path | None) -> None:
    if not os.path.exists(target):  # noqa: PTH110 - Path.exists raises for a name that is too long
        siblings = target.parent.iterdir() if os.path.isdir(target.parent) else ()  # noqa: PTH112
        guess = did_you_mean(target.name, (path.name for path in siblings))
        raise InvalidValue(f"there is no file {target}.{guess or ' Check the path.'}")
    if not target.is_file():
        raise InvalidValue(f"{target} is not a file. Give a script or an experiment config.")
    if context is not None and not os.path.isdir(context):  # noqa: PTH112
        raise InvalidValue(
            f"{context} is not a folder. CONTEXT is the folder with the code; a script's own "
            "arguments go after --."
        )


def _refuse_overrides(options: Options) -> None:
    if options.config:
        raise InvalidValue(
            "--config changes an experiment config. A script takes arguments after --."
        )
