"""Start a new run from one of another run's checkpoints."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from paceline.backends.base import Backend, Handle
from paceline.client.configure import configure_resume
from paceline.client.moving import former_homes
from paceline.client.starting import Inheritance, start
from paceline.client.trials import as_single
from paceline.common.console import listed
from paceline.errors import CheckpointNotFound, InvalidCall, InvalidValue
from paceline.frontends.compose import revise
from paceline.job.names import dns_safe
from paceline.job.plan import Parent
from paceline.job.spec import Job
from paceline.store.checkpoints import CheckpointManifest
from paceline.store.forks import copy_up_to
from paceline.store.runs import RunFolder


def fork(
    old: Backend[Any],
    handle: Handle,
    step: int | None,
    checkpoint: str | None,
    name: str | None,
    detach: bool,
    keywords: Mapping[str, Any],
) -> tuple[Backend[Any], Handle]:
    """The fork is the next launch of the parent's job, so it takes what a resume takes."""
    parent, stored = handle.files, Job.from_json(handle.files.read_job())
    if stored.plan.search:
        raise InvalidCall(f"{parent.name} is a search. Fork a trial, such as {parent.name}.1.")
    chosen = _chosen(parent, step, checkpoint)
    homes = [*(former_homes(handle.entry) if handle.entry else ()), old.pointer]
    options, backend = configure_resume(keywords, stored.kind, old.local, homes)
    job = dataclasses.replace(
        as_single(stored) if stored.plan.trial else stored,
        name=dns_safe(f"{parent.name[:34]}-fork" if name is None else name),
        given_name=name,
        cluster=None,
    ).with_plan(parent=Parent(parent.name, stored.plan.number, chosen.step, chosen.id))
    submission = dataclasses.replace(revise(job, options), detach=detach)
    submission = submission.with_notes(
        f"forking {parent.name} at its checkpoint of step {chosen.step}."
    )
    inheritance = Inheritance(stored, old, functools.partial(copy_up_to, parent, chosen))
    return backend, start(backend, submission, options, name, inheritance)


def _chosen(run: RunFolder, step: int | None, checkpoint: str | None) -> CheckpointManifest:
    if step is not None and checkpoint is not None:
        raise InvalidValue("give --step or --checkpoint, not both.")
    if not (published := run.checkpoints.published()):
        raise CheckpointNotFound(f"{run.name} has no checkpoint to fork from. Use `paceline run`.")
    fitting = [
        each
        for each in published
        if each.id.startswith(checkpoint or "") and (step is None or each.step <= step)
    ]
    if checkpoint is not None and len(fitting) != 1:
        raise CheckpointNotFound(
            f"'{checkpoint}' is not the id of one checkpoint of {run.name}. `paceline checkpoints "
            f"{run.name}` lists them."
        )
    if not fitting:
        steps = listed([str(each.step) for each in published], 8)
        raise CheckpointNotFound(
            f"{run.name} has kept no checkpoint up to step {step}, only those of {steps}. Give one "
            "of these. With --keep-checkpoints, a run keeps more."
        )
    return fitting[-1]
