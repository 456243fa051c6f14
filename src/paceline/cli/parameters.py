"""Arguments and options that several commands share.

The flags of a job's options and of the backends' settings are made from their declarations.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from paceline.backends.table import BACKENDS, settings_class
from paceline.errors import InvalidValue
from paceline.job.options import OPTIONS, Flag

RunName = Annotated[
    str, Argument(metavar="RUN", help="A run's name or number. For reading, a prefix will do.")
]
Target = Annotated[
    str, Argument(metavar="TARGET", help="A script, an experiment config or a manifest.")
]
Context = Annotated[str | None, Argument(metavar="[CONTEXT]", help="The folder with the code.")]
Name = Annotated[str | None, Option("--name", metavar="NAME", help="The run's name.")]
StoreUrl = Annotated[
    str | None,
    Option(
        "--store",
        metavar="URL",
        help="A folder [default: $PACELINE_HOME], or for a cluster claim://NAME or s3://BUCKET/FOLDER.",
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Pod = Annotated[str | None, Option("--pod", metavar="POD", help="Only this pod, such as worker-1.")]
Tail = Annotated[int | None, Option(metavar="N", min=0, help="Start N lines back.")]
CatalogName = Annotated[str | None, Argument(metavar="[NAME]", help="Only this one.")]
Reference = Annotated[
    str, Argument(metavar="NAME[:VERSION]", help="A number or an alias. [default: the latest]")
]
LocalPort = Annotated[int, Option(metavar="N", min=0, max=65535, help="[default: any]")]
Every = Annotated[bool, Option("--all", help="Every version of NAME.")]
KubeContext = Annotated[
    str | None, Option("--context", metavar="C", help="The kubeconfig's context.")
]
Detach = Annotated[
    bool, Option("--detach", "-d", help="Return at once. The run outlives the terminal.")
]


Command = Callable[..., None]
Flags = dict[str, Flag]
"""By the keyword that each becomes."""

_PROFILE = Flag(str, "--profile", "NAME", "A profile of paceline.toml.")
_ON = Flag(str, "--on", "|".join(BACKENDS), "Where to run.")
_STORE = Flag(str, "--store", "URL", "A folder, claim://NAME or s3://BUCKET/FOLDER.")
_TYPES: dict[type, Any] = {dict: list[str], list: list[str]}
_FLAGS_OF: dict[Command, Callable[[], Flags]] = {}


def job_flags(*names: str, on_resume: bool = False) -> Flags:
    """Return the flags of these options of a job, or else of all."""
    return {
        name: declared.flag
        for name, declared in OPTIONS.items()
        if declared.flag and (name in names or not names) and (declared.on_resume or not on_resume)
    }


def backend_flags(*keywords: str) -> Flags:
    """Return --profile and the flags of these settings, or else of all. This imports pydantic."""
    flags = {"profile": _PROFILE}
    for model in map(settings_class, BACKENDS):
        for keyword, key in model.keywords().items():
            if (flag := model.flag(key)) and (keyword in keywords or not keywords):
                flags.setdefault(keyword, flag)
    return flags


def pod_flags(but: tuple[str, ...] = ()) -> Flags:
    return backend_flags(*(name for name in settings_class("k8s").keywords() if name not in but))


def start_flags(job: Flags) -> Flags:
    """Return the flags of a command that starts a launch with these options."""
    return {**job, "on": _ON, **backend_flags()}


def namespace_flags() -> Flags:
    return backend_flags("kube_context", "namespace")


def store_flags() -> Flags:
    on = dataclasses.replace(_ON, help="Whose store: this machine's, or the cluster's.")
    image = Flag(str, "--image", "IMAGE", "For the pod through which a claim is reached.")
    return {"on": on, "store": _STORE, **namespace_flags(), "image": image}


def with_flags(flags: Callable[[], Flags]) -> Callable[[Command], Command]:
    """Declare that a command takes these flags, as its `**` argument. See `expanded`."""

    def declare(command: Command) -> Command:
        _FLAGS_OF[command] = flags
        return command

    return declare


def expanded(command: Command) -> Command:
    """Return the command with its declared flags in its signature, where typer finds them.

    Only the command that is asked for is expanded, so that the others do not wait for its imports.
    """
    if command not in _FLAGS_OF:
        return command
    flags, signature = _FLAGS_OF[command](), inspect.signature(command)
    parameters = [
        *(each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD),
        *(_parameter(keyword, flag) for keyword, flag in flags.items()),
    ]

    @functools.wraps(command)
    def with_given_flags(**values: Any) -> None:
        own = {key: value for key, value in values.items() if key not in flags}
        given = {key: _value(flags[key], values[key]) for key in flags if values[key] is not None}
        command(**own, **given)

    with_given_flags.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    with_given_flags.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_given_flags


def _parameter(keyword: str, flag: Flag) -> inspect.Parameter:
    option = Option(*flag.names.split(), metavar=flag.metavar, help=flag.help)
    annotation = Annotated[_TYPES.get(flag.kind, flag.kind) | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        keyword, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _value(flag: Flag, parsed: Any) -> Any:
    if flag.kind is bool:
        return not flag.name.startswith("--no-")
    if flag.kind is not dict:
        return parsed
    if bare := [entry for entry in parsed if "=" not in entry]:
        raise InvalidValue(
            f"{flag.name} {bare[0]} has no value. Write {flag.name} NAME=value, or --secret NAME."
        )
    return dict(entry.split("=", 1) for entry in parsed)
