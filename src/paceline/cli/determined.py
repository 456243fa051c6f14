"""Determined's commands, as other names for ours. With `alias det=paceline`, habits hold."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from paceline.cli import lifecycle, reading
from paceline.cli import parameters as p
from paceline.errors import InvalidCall

if TYPE_CHECKING:
    from paceline.client import Run
    from paceline.store.folder import Folder

experiment = typer.Typer(help="Determined's commands for experiments.", no_args_is_help=True)
trial = typer.Typer(help="Determined's commands for trials.", no_args_is_help=True)
checkpoint = typer.Typer(help="Checkpoints by their ids.", no_args_is_help=True)

_Id = Annotated[str, Argument(metavar="ID", help="A run's number or name.")]
_Follow = Annotated[bool, Option("--follow", "--follow-first-trial", "-f", help="Follow the logs.")]
_Folder = Annotated[
    Path | None, Option("--output-dir", "-o", metavar="DIR", help="[default: checkpoints]")
]


@experiment.command()
@p.with_flags(lambda: p.start_flags(p.job_flags("config", "include", "paused", "env", "secrets")))
def create(
    config_file: Annotated[str, Argument(metavar="CONFIG", help="An experiment config.")],
    context: p.Context = None,
    follow: _Follow = False,
    test: Annotated[bool, Option("--test", "--test-mode", "-t", help="One batch only.")] = False,
    local: Annotated[bool, Option("--local", help="The same as --on local.")] = False,
    store: p.StoreUrl = None,
    **options: Any,
) -> None:
    """Start an experiment, as `run --detach` does."""
    from paceline.cli.follow import Follower
    from paceline.client import submit

    with Follower(detach=False, only_watches=not test) as follower:
        options |= {"on": "local"} if local else {}
        run = submit(config_file, context, test=test, store=store, **options)
        print(f"Created experiment {run.number}", flush=True)
        if (follow or test) and not options.get("paused"):
            raise typer.Exit(follower.follow(run, with_first_trial=True))


@experiment.command("list")
def list_(
    every: Annotated[bool, Option("--all", "-a", hidden=True)] = False,
    as_json: p.AsJson = False,
    store: p.StoreUrl = None,
) -> None:
    """The same as `ls`."""
    reading.ls(as_json, store)


@experiment.command("list-trials")
def list_trials(name: _Id, as_json: p.AsJson = False, store: p.StoreUrl = None) -> None:
    """The trials, best first."""
    from paceline.cli import describe, text
    from paceline.client.views import trials_json

    trials = trials_json(_get(name, store))
    text.print_json(trials) if as_json else print(describe.table_of(trials))


@experiment.command()
def config(name: _Id, as_json: p.AsJson = False, store: p.StoreUrl = None) -> None:
    """The config, with its defaults filled in."""
    from paceline.cli.text import print_json
    from paceline.common.yaml_file import as_yaml

    run = _get(name, store)
    if (stored := run.files.plan().experiment) is None:
        raise InvalidCall(f"{run.name} was not made from an experiment config. Use `describe`.")
    print_json(stored.config) if as_json else print(as_yaml([stored.config]), end="")


@experiment.command()
def logs(name: _Id, follow: _Follow = False, tail: p.Tail = None, store: p.StoreUrl = None) -> None:
    """The logs of the first trial."""
    first = next(iter(_get(name, store).trials()), None)
    reading.logs(first.name if first else name, follow, tail=tail, store=store)


@experiment.command()
def download(
    name: _Id,
    top_n: Annotated[int, Option(metavar="N", min=1, help="Of so many trials.")] = 1,
    folder: _Folder = None,
    store: p.StoreUrl = None,
) -> None:
    """Copy the best checkpoints, each into a folder named by its id."""
    from paceline.client.views import standings

    run = _get(name, store)
    saved = [(each.run, each.checkpoint) for each in standings(run) if each.checkpoint]
    if not saved:
        raise InvalidCall(f"{run.name} has no checkpoint yet.")
    for files, best in saved[:top_n]:
        _copy(files.checkpoints.folder / best.id, (folder or Path("checkpoints")) / best.id)


@experiment.command()
def kill(name: _Id, store: p.StoreUrl = None) -> None:
    """Stop without a save."""
    lifecycle.stop(name, kill=True, store=store)


@experiment.command("continue")
@p.with_flags(lambda: p.job_flags("config"))
def continue_(name: _Id, follow: _Follow = False, store: p.StoreUrl = None, **options: Any) -> None:
    """The same as `resume --detach`."""
    from paceline.cli.follow import Follower

    run = _get(name, store)
    with Follower(not follow, after=run, only_watches=True) as follower:
        raise typer.Exit(follower.follow(run.resume(**options)))


@experiment.command("set", context_settings={"ignore_unknown_options": True})
def set_(argv: Annotated[list[str] | None, Argument()] = None) -> None:
    """Not here: pause, and continue with --config."""
    raise InvalidCall(
        "a running experiment cannot be changed. Use `e pause ID`, then `e continue ID --config "
        "KEY=VALUE`, such as resources.max_slots=4."
    )


@trial.command("download")
def download_of_trial(
    name: _Id,
    best: Annotated[bool, Option("--best/--latest", help="Which checkpoint.")] = True,
    uuid: Annotated[str | None, Option(metavar="ID", help="This checkpoint.")] = None,
    folder: _Folder = None,
    store: p.StoreUrl = None,
) -> None:
    """Copy one checkpoint of a trial."""
    from paceline.store.checkpoints import best_first

    run = _get(name, store)
    if run.trials():
        raise InvalidCall(f"{run.name} is a search. Use `e download`, or an id from `e lt {name}`.")
    saved = [each for each in run.checkpoints() if uuid in (None, each.id)]
    if not (chosen := [*(best_first(saved) if best else ()), *saved[-1:]]):
        raise InvalidCall(f"{run.name} has no such checkpoint. See `checkpoints {run.name}`.")
    _copy(run.files.checkpoints.folder / chosen[0].id, folder or Path("checkpoints", chosen[0].id))


@checkpoint.command("download")
def download_checkpoint(
    uuid: Annotated[str, Argument(metavar="UUID")], folder: _Folder = None, store: p.StoreUrl = None
) -> None:
    """Copy a checkpoint of any run."""
    from paceline.client.checkpoints import find_checkpoint

    _copy(find_checkpoint(uuid, store), folder or Path("checkpoints", uuid))


def _get(name: str, store: str | None) -> "Run":
    from paceline.client import get_run

    return get_run(name, store=store)


def _copy(source: "Folder", target: Path) -> None:
    from paceline.client.checkpoints import download_checkpoint

    download_checkpoint(source, target)
    print(target)


def delete(
    name: _Id, yes: Annotated[bool, Option("--yes", hidden=True)] = False, store: p.StoreUrl = None
) -> None:
    """The same as `rm`."""
    lifecycle.rm([name], store=store)


_ALIASES: dict[typer.Typer, dict[str, Any]] = {
    experiment: {
        "describe": reading.describe,
        "wait": reading.wait,
        "delete": delete,
        "list-checkpoints": reading.checkpoints,
        "pause": lifecycle.stop,
        "cancel": lifecycle.stop,
        "activate": continue_,
    },
    trial: {"describe": reading.describe, "logs": reading.logs, "kill": kill},
}
for group, commands in _ALIASES.items():
    for alias, command in commands.items():
        group.command(alias)(command)
_SHORT: dict[str, Any] = {"ls": list_, "lt": list_trials, "lc": reading.checkpoints}
for alias, command in _SHORT.items():
    experiment.command(alias, hidden=True)(command)
