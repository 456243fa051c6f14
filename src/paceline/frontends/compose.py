"""Choose the frontend for a target, and apply the options that all of them share."""

import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from paceline.common.redaction import ARGUMENT_VARIABLE, REDACTED, looks_secret, split_off_secrets
from paceline.common.yaml_file import Document, read_documents
from paceline.errors import InvalidValue, UsageError, did_you_mean
from paceline.frontends.determined.compose import compose_config, revise_config
from paceline.frontends.manifest import compose_manifest, revise_manifest
from paceline.frontends.script import (
    compose_command,
    compose_function,
    compose_module,
    compose_script,
    revise_script,
)
from paceline.job.notification import URL_VARIABLE, checked_url
from paceline.job.options import Options
from paceline.job.plan import DataMount
from paceline.job.spec import Job, Submission, TargetKind
from paceline.kubeflow.documents import is_manifest

_DATA = re.compile(r"(?P<source>.+):(?P<path>(?:/(?!/)|\./)[^:]*)")
_SIGNED = re.compile(
    r"[?&][-\w]*(sig|signature|token|key|credential|password|auth)=", re.IGNORECASE
)
_TAKEN = ("/", "/bin", "/dev", "/etc", "/lib", "/opt", "/paceline", "/tmp", "/usr")


def data_mounts(texts: Sequence[str], launch: int) -> list[DataMount]:
    mounts: list[DataMount] = []
    for index, text in enumerate(texts):
        if looks_secret("", text) or _SIGNED.search(text):
            raise InvalidValue(
                "a URL of --data holds a password or a signature, which would be stored with the "
                "run. Store its files by `paceline data push NAME URL`, and give NAME."
            )
        if not (parts := _DATA.fullmatch(text)):
            raise InvalidValue(
                f"--data {text} does not say where the files go. Write SOURCE:/PATH, or "
                "SOURCE:./PATH for a place in the working folder."
            )
        path = os.path.normpath(parts["path"])
        if path in (*_TAKEN, ".") or path.startswith(("..", "/paceline/")):
            raise InvalidValue(f"--data cannot go to {parts['path']}. Give a folder of its own.")
        if other := next((each for each in mounts if _overlap(each.path, path)), None):
            raise InvalidValue(
                f"two --data go to {min(other.path, path)}. Give each its own folder."
            )
        source = parts["source"].removeprefix("file://")
        is_path = "://" not in source and ("/" in source or source.startswith((".", "~")))
        source = str(Path(source).expanduser().absolute()) if is_path else source
        mounts.append(DataMount(source, path, launch, index))
    return mounts


def _overlap(one: str, other: str) -> bool:
    return PurePosixPath(one).is_relative_to(other) or PurePosixPath(other).is_relative_to(one)


@dataclasses.dataclass(frozen=True)
class Module:
    name: str


def compose(
    target: Path | Module | Sequence[str] | Callable[..., object],
    context: Path | None,
    options: Options,
) -> Submission:
    if options.test and options.max_restarts is None:
        options = dataclasses.replace(options, max_restarts=0)
    if not isinstance(target, Path):
        if context is not None and not os.path.isdir(context):  # noqa: PTH112
            raise InvalidValue(
                f"context is the folder with the code, and {context} is none. A cluster's context "
                "is kube_context."
            )
        if isinstance(target, Module):
            return _finished(compose_module(target.name, context, options), options)
        if not callable(target):
            return _finished(compose_command(target, context, options), options)
        if options.config:
            raise InvalidValue("config changes an experiment config. A function takes args.")
        return _finished(compose_function(target, context, options), options)
    documents = documents_of(target, context)
    if is_manifest(documents):
        return _finished(compose_manifest(documents, target, context, options), options)
    if documents:
        return _finished(compose_config(documents, target, context, options), options)
    return _finished(compose_script(target, context, options), options)


def revise(job: Job, options: Options) -> Submission:
    """Return the next launch of a stored job, with the options applied."""
    if not Path(job.plan.workdir).is_dir():
        raise UsageError(
            f"{job.plan.workdir}, where {job.name} runs, is gone. Restore that folder."
        )
    plan = dataclasses.replace(
        job.plan, launch=job.plan.launch + 1, suspended=False, interrupted=False, shipped=None
    )
    frontend = (
        revise_manifest if job.manifest else revise_config if plan.experiment else revise_script
    )
    return _finished(frontend(dataclasses.replace(job, plan=plan), options), options)


def kind_of(target: object, context: Path | None) -> TargetKind:
    documents = documents_of(target, context) if isinstance(target, Path) else []
    return "manifest" if is_manifest(documents) else "config" if documents else "script"


def documents_of(target: Path, context: Path | None) -> list[Document]:
    """Return the YAML documents of a config or a manifest. A script has none."""
    _check_paths(target, context)
    if target.suffix.lower() not in (".yaml", ".yml", ".json"):
        return []
    if documents := read_documents(target):
        return documents
    raise UsageError(f"{target} is empty. Give a manifest, or an experiment config.")


def _finished(submission: Submission, options: Options) -> Submission:
    job = submission.job
    if job.manifest is None and (options.mounts or options.entrypoint):
        raise InvalidValue("--mount and --entrypoint stand in for a manifest's image. Remove them.")
    job.check_size()
    if options.data and job.manifest:
        raise InvalidValue(
            "a manifest keeps its own pods, so it takes no --data. Fill its claim by `paceline "
            "data pull URI claim://NAME/FOLDER`, or give the files by --mount."
        )
    if options.data:
        mounts = data_mounts(options.data, job.plan.launch)
        job = dataclasses.replace(job, plan=dataclasses.replace(job.plan, data=mounts))
    job, in_arguments = _without_secret_arguments(job)
    given = {
        **job.source.env,
        **{name: str(value) for name, value in (options.env or {}).items()},
        **in_arguments,
    }
    submission, job, url = _with_notification(submission, job, options)
    given |= url
    for name in (*given, *options.secrets):
        if not name or set(name) & set("=,\0"):
            shown = name.partition("=")[0]
            raise InvalidValue(f"'{shown}' must be just a variable's name. Use --secret NAME.")
    names = sorted(
        {
            *job.source.secrets,
            *options.secrets,
            *(name for name, value in given.items() if looks_secret(name, value)),
        }
    )
    values = {name: given.get(name, os.environ.get(name)) for name in names}
    if missing := [name for name, value in values.items() if value is None]:
        if missing[0].startswith(ARGUMENT_VARIABLE):
            raise InvalidValue(
                "the arguments hold a secret, which is never stored with a run. Give them again "
                f"after --: {' '.join(job.plan.program.args)}"
            )
        raise InvalidValue(
            f"the secret {missing[0]} is not set, and its value is never stored with a run. "
            f"Run `export {missing[0]}=...` first."
        )
    env = {name: value for name, value in given.items() if name not in names}
    if absent := next((path for path in options.include if not Path(path).exists()), None):
        raise InvalidValue(f"there is no {absent} to include. Check the path.")
    includes = [*job.source.includes, *(os.path.abspath(path) for path in options.include)]  # noqa: PTH100 - a link keeps its name
    source = dataclasses.replace(job.source, env=env, secrets=names, includes=includes)
    job = dataclasses.replace(job.suspended() if options.paused else job, source=source)
    secret_variables = {name: value or "" for name, value in values.items()}
    return dataclasses.replace(submission, job=job, secret_variables=secret_variables)


def _with_notification(
    submission: Submission, job: Job, options: Options
) -> tuple[Submission, Job, dict[str, str]]:
    """Return the variable of the URL too. Unlike another secret, a resume can do without it."""
    url, others = options.notify, [name for name in job.source.secrets if name != URL_VARIABLE]
    if url is None and not job.manifest:
        url = os.environ.get(URL_VARIABLE) or None
    if url is None and URL_VARIABLE in job.source.secrets:
        submission = submission.with_notes("the URL of --notify is never stored. Give it again.")
    variable = {} if url is None else {URL_VARIABLE: checked_url(url)}
    source = dataclasses.replace(job.source, secrets=[*others, *variable])
    return submission, dataclasses.replace(job, source=source), variable


def _without_secret_arguments(job: Job) -> tuple[Job, dict[str, str]]:
    """Take secrets out of the arguments. Return the environment variables that carry them."""
    args, variables = split_off_secrets(job.plan.program.args)
    count = sum(word.count(REDACTED) for word in args)
    needed = {f"{ARGUMENT_VARIABLE}{number + 1}" for number in range(count)}
    kept = [n for n in job.source.secrets if n in needed or not n.startswith(ARGUMENT_VARIABLE)]
    source = dataclasses.replace(job.source, secrets=sorted({*kept, *variables}))
    plan = dataclasses.replace(job.plan, program=dataclasses.replace(job.plan.program, args=args))
    return dataclasses.replace(job, plan=plan, source=source), variables


def _check_paths(target: Path, context: Path | None) -> None:
    if not os.path.exists(target):  # noqa: PTH110 - Path.exists raises for a name that is too long
        siblings = target.parent.iterdir() if os.path.isdir(target.parent) else ()  # noqa: PTH112
        guess = did_you_mean(target.name, (path.name for path in siblings))
        raise InvalidValue(f"there is no file {target}.{guess or ' Check the path.'}")
    if not target.is_file():
        raise InvalidValue(f"{target} is not a file. Give a script, a config or a manifest.")
    if context is not None and not os.path.isdir(context):  # noqa: PTH112
        raise InvalidValue(
            f"{context} is not a folder. CONTEXT is the folder with the code; a script's own "
            "arguments go after --."
        )
