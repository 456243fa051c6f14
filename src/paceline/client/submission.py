"""`submit` and `render`: from a target and options to a run, or to what would be sent for one."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from paceline.backends.table import FORMS
from paceline.calls.call import pack
from paceline.client.checkpoints import with_warm_start
from paceline.client.code import code_files, pack_code
from paceline.client.configure import configure
from paceline.client.locations import PathLike
from paceline.client.run import Run
from paceline.client.starting import start
from paceline.common.records import Json
from paceline.errors import InvalidValue, store_errors
from paceline.frontends.compose import Module, compose, kind_of
from paceline.job.names import dns_safe
from paceline.job.options import Options
from paceline.job.spec import Submission
from paceline.store.runs import Store

Target = PathLike | Sequence[str] | Callable[..., object]


class Rendered(NamedTuple):
    objects: list[Json]
    notes: list[str]
    """What does not carry over into the form."""


def submit(
    target: Target,
    context: PathLike | None = None,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    module: bool = False,
    name: str | None = None,
    detach: bool = True,
    **options: Any,
) -> Run:
    """Start a script, a config, a manifest or a function, as `paceline run` does, and return.

    A list of strings is a command, and with `module` the target names a module, as after -m. A
    function is called in every rank with `args` and `kwargs`. With `detach=False`, a local run is
    killed if this process ends first.

    `options` are the flags of `paceline run` and the keys of a profile, such as `nproc=2`,
    `env={"A": "1"}`, `on=`, `store=` and `profile=`. A profile's `context` is `kube_context` here.
    """
    wanted, folder = resolved(target, module), None if context is None else Path(context)
    chosen, backend = configure({**options, "args": args}, kind_of(wanted, folder))
    with store_errors():
        submission = composed(wanted, folder, chosen, args, kwargs, backend.local)
        submission = dataclasses.replace(_named(submission, name), detach=detach)
        return Run(backend, start(backend, submission, chosen, name))


def render(
    target: PathLike,
    context: PathLike | None = None,
    *,
    to: str,
    name: str | None = None,
    **options: Any,
) -> Rendered:
    """Return the objects that would be sent, in the form `to`, and start nothing."""
    if to not in FORMS:
        raise InvalidValue(f"--to is '{to}'. Give one of {', '.join(FORMS)}.")
    path, folder = Path(target), None if context is None else Path(context)
    kind = kind_of(path, folder)
    chosen, backend = configure({**options, "on": FORMS[to]}, kind)
    if kind == "manifest":
        return Rendered(*backend.render_manifest(path, chosen, name, to))
    submission = backend.fit(_named(compose(path, folder, chosen), name), chosen)
    code = pack_code(submission.job, code_files(submission.job, backend.local))
    request = backend.render(submission, code, to)
    return Rendered(request.objects, request.notes)


def resolved(
    target: Target, is_module: bool
) -> Path | Module | Sequence[str] | Callable[..., object]:
    if callable(target) or isinstance(target, list | tuple):
        return target
    if not isinstance(target, str | os.PathLike):
        raise InvalidValue(f"submit takes a function, a file's path or a command, not {target!r}.")
    return Module(str(target)) if is_module else Path(target)


def composed(
    wanted: Path | Module | Sequence[str] | Callable[..., object],
    context: Path | None,
    options: Options,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    local: Store,
) -> Submission:
    """Return the job with a function's call, or with the checkpoint that a config starts from."""
    if callable(wanted):
        call = pack(wanted, args, kwargs or {})
        submission = compose(wanted, context, dataclasses.replace(options, args=()))
        return dataclasses.replace(submission, call=call)
    if kwargs:
        raise InvalidValue("kwargs are for a function. Give a script its arguments by args.")
    return with_warm_start(compose(wanted, context, options), local)


def _named(submission: Submission, name: str | None) -> Submission:
    return submission if name is None else submission.with_job(name=dns_safe(name), given_name=name)
