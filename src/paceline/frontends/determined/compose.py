"""Make a Job of an experiment config, and revise one for a resume."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from paceline.common.redaction import looks_secret, split_off_secrets
from paceline.common.yaml_file import Document, from_plain, read_documents
from paceline.errors import InvalidValue, UsageError
from paceline.frontends.determined.config import (
    ReadConfig,
    only_document,
    parse_config,
    read_config,
)
from paceline.frontends.determined.environment import final_of, requirements_of
from paceline.frontends.determined.schema import ExperimentConfig
from paceline.frontends.determined.searcher import search_of
from paceline.frontends.script import as_its_source_says
from paceline.job.names import dns_safe
from paceline.job.options import MAX_RANKS, Options
from paceline.job.plan import DEFAULT_KEEP_LATEST, HOOK_FILE, Plan, draw_seed
from paceline.job.spec import Job, Origin, Submission

_ONE_TRIAL = ("searcher.name=single",)


def compose_config(
    documents: list[Document], target: Path, context: Path | None, options: Options
) -> Submission:
    code, changes = context or target.parent, options.plan_changes()
    read = read_config(
        only_document(documents), [*options.config, *(_ONE_TRIAL if options.test else ())], code
    )
    seed = read.config.reproducibility.experiment_seed
    plan = Plan(
        read.entrypoint.program, str(code.absolute()), draw_seed() if seed is None else seed
    )
    plan, notes = dataclasses.replace(plan, **changes), [*read.notes, *read.entrypoint.notes]
    plan = dataclasses.replace(plan, **{**_from_config(read, plan, options, notes), **changes})
    plan = dataclasses.replace(plan, has_hook=(code / HOOK_FILE).is_file())
    withheld = [str(target.resolve())] if read.holds_secrets else []
    source = Origin(
        str(target.absolute()),
        str(code.resolve()),
        read.variables(options.has_gpus),
        withheld=withheld,
    )
    name = read.config.name or code.resolve().name
    return _submission(Job(dns_safe(name), plan, source, given_name=name), options, notes)


def revise_config(job: Job, options: Options) -> Submission:
    """Apply only what --config changes, so that the flags of earlier launches still hold."""
    assert job.plan.experiment is not None
    stored, changes = job.plan.experiment.config, options.plan_changes()
    plan = dataclasses.replace(job.plan, **changes)
    old, new = (
        read_config(Document("the run's config", from_plain(stored)), overrides, Path(plan.workdir))
        for overrides in ((), options.config)
    )
    was, now = _from_config(old, plan, Options(), []), _from_config(new, plan, options, [])
    _check_same_search(was, now)
    changes = {**{key: value for key, value in now.items() if was[key] != value}, **changes}
    if any(
        each.startswith("max_restarts=") for each in options.config
    ):  # the stored one has all keys
        changes.setdefault("restarts_were_asked", new.config.max_restarts > 0)
    variables = {k: v for k, v in new.variables().items() if old.variables().get(k) != v}
    env = {**job.source.env, **_secrets_in_config(job), **variables}
    source = dataclasses.replace(job.source, env=env)
    notes = list(new.notes)
    before, after = was["experiment"].hparams, now["experiment"].hparams
    if changed := [name for name in after if name in before and after[name] != before[name]]:
        notes.append(f"the trial gets new values for {', '.join(changed)}.")
    plan = dataclasses.replace(plan, **changes, has_hook=Path(plan.workdir, HOOK_FILE).is_file())
    return _submission(dataclasses.replace(job, plan=plan, source=source), options, notes)


def _submission(job: Job, options: Options, notes: list[str]) -> Submission:
    assert job.plan.experiment is not None
    config = ExperimentConfig.model_validate(job.plan.experiment.config)
    return Submission(
        job, notes=notes, requirements=requirements_of(config, bool(options.has_gpus))
    )


def _check_same_search(was: dict[str, Any], now: dict[str, Any]) -> None:
    """Refuse changes that would rank ended trials beside those of a different search."""

    def essence(parts: dict[str, Any]) -> object:
        config = parts["experiment"].config
        free = ["max_concurrent_trials", *["max_trials"] * (config["searcher"]["name"] == "random")]
        searcher = {key: value for key, value in config["searcher"].items() if key not in free}
        return parts["search"] and (searcher, config["hyperparameters"])

    is_shorter = was["search"] and now["search"] and now["search"].trials < was["search"].trials
    if essence(was) != essence(now) or is_shorter:
        raise InvalidValue(
            "a search keeps its searcher and hyperparameters, apart from max_concurrent_trials and "
            "more random trials. Start a new one, or train one trial on by `resume SEARCH.N`."
        )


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
    file = Path(plan.workdir, program.target) if program.kind == "script" else None
    told = as_its_source_says(dataclasses.replace(plan, program=program), file)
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
        "search": search_of(config, read.document),
        "final": final_of(config),
        "rank_variables": told.rank_variables or read.entrypoint.per_slot,
        "imports_trainer": told.imports_trainer or bool(read.entrypoint.trial_class),
        "max_restarts": config.max_restarts,
        "restarts_were_asked": "max_restarts" in config.model_fields_set
        and config.max_restarts > 0,
        "grace_seconds": config.preemption_timeout,
        "keep_latest": max(storage.save_trial_latest, DEFAULT_KEEP_LATEST),
        "keep_best": max(storage.save_trial_best, storage.save_experiment_best, 1),
    }


def _secrets_in_config(job: Job) -> dict[str, str]:
    """Read the secrets from the user's file again, since the stored config masks them."""
    with contextlib.suppress(UsageError, IndexError):
        if job.source.withheld:
            read = parse_config(read_documents(Path(job.source.target))[0])
            variables = read.variables() | split_off_secrets(read.entrypoint.program.args)[1]
            return {name: value for name, value in variables.items() if looks_secret(name, value)}
    return {}
