"""Commands that start, change or end runs."""

import os
import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

from paceline.cli import parameters as p
from paceline.common.determined import path_with_this_python, python_path_with_alias
from paceline.errors import InvalidValue, did_you_mean

RunTarget = Annotated[
    str | None, Argument(metavar="[TARGET]", help="A script, an experiment config or a manifest.")
]
RunModule = Annotated[
    str | None, Option("--module", "-m", metavar="MODULE", help="Run it as `python -m` does.")
]


@p.with_flags(lambda: p.start_flags(p.job_flags()))
def run(
    call: typer.Context,
    target: RunTarget = None,
    context: p.Context = None,
    module: RunModule = None,
    name: p.Name = None,
    detach: p.Detach = False,
    store: p.StoreUrl = None,
    **options: Any,
) -> None:
    """Start a run and follow it. After -- come a script's arguments or, alone, a command."""
    from paceline.cli.follow import Follower
    from paceline.client import submit
    from paceline.client.locations import is_remote
    from paceline.common.console import tell

    wanted = what_to_run(call, target, context, module)
    with Follower(detach) as follower:
        started = submit(**wanted, name=name, store=store, detach=detach, **options)
        if store and not is_remote(store):
            tell(f"other commands find this run with --store {store}.")
        if options.get("paused") and not detach:
            tell(f"{started.name} is Suspended. Start it with `paceline resume {started.name}`.")
            return
        raise typer.Exit(follower.follow(started))


def what_to_run(
    call: typer.Context, target: str | None, context: str | None, module: str | None
) -> dict[str, Any]:
    """Return the keywords of `submit` that name the program."""
    _refuse_strays(call, [target or "", context or "", *call.args])
    if (module and context) or not (module or target or call.obj):
        raise InvalidValue("give one thing to run: a file, -m MODULE, or a command after --.")
    return {
        "target": module or target or call.obj,
        "context": target if module else context,
        "args": (call.obj or ()) if module or target else (),
        "module": bool(module),
    }


def _refuse_strays(call: typer.Context, argv: list[str]) -> None:
    """The parser's own error would not say that a script's arguments go after --."""
    if strays := [*(arg for arg in argv if arg.startswith("-")), *call.args]:
        stray = strays[0]
        flags = [flag for parameter in call.command.params for flag in parameter.opts]
        guess = did_you_mean(stray, flags)
        raise InvalidValue(
            f"{call.info_name} does not take {stray}. A script's own arguments go after --.{guess}"
        )


@p.with_flags(lambda: p.start_flags(p.job_flags(on_resume=True)))
def resume(
    call: typer.Context,
    name: p.RunName,
    detach: p.Detach = False,
    store: p.StoreUrl = None,
    **options: Any,
) -> None:
    """Continue a suspended, failed or finished run.

    What is not given stays as it was. Arguments after -- replace the script's. Another --on,
    --store or -n moves the run there.
    """
    from paceline.cli.follow import Follower
    from paceline.client.lookup import get_run_to_move

    found, destination = get_run_to_move(name, store)
    with Follower(detach, after=found) as follower:
        found.resume(args=call.obj, store=destination, detach=detach, **options)
        raise typer.Exit(follower.follow(found))


@p.with_flags(lambda: p.start_flags(p.job_flags(on_resume=True)))
def fork(
    call: typer.Context,
    parent: p.RunName,
    step: Annotated[
        int | None, Option(metavar="N", min=0, help="The newest checkpoint up to this step.")
    ] = None,
    checkpoint: Annotated[str | None, Option(metavar="ID", help="Or this one.")] = None,
    name: p.Name = None,
    detach: p.Detach = False,
    store: p.StoreUrl = None,
    **options: Any,
) -> None:
    """Start a new run from a run's checkpoint, by default its newest.

    It takes what resume takes, and leaves the run as it is.
    """
    from paceline.cli.follow import Follower
    from paceline.client.lookup import get_run_to_move

    found, destination = get_run_to_move(parent, store)
    options |= {"args": call.obj, "store": destination}
    with Follower(detach) as follower:
        new = found.fork(step=step, checkpoint=checkpoint, name=name, detach=detach, **options)
        raise typer.Exit(follower.follow(new))


def stop(
    name: p.RunName,
    kill: Annotated[bool, Option("--kill", help="Do not save first.")] = False,
    store: p.StoreUrl = None,
) -> None:
    """Suspend the run. The Trainer and Loop save first, at one agreed step."""
    from paceline.cli.describe import closing_lines
    from paceline.client import get_run

    run = get_run(name, store=store)
    print("\n".join(closing_lines(status := run.stop(kill=kill))))
    for newest in run.checkpoints()[-1:] if status.state == "Suspended" else ():
        if newest.step < (status.step or 0):
            print(f"Its newest checkpoint is of step {newest.step}, so it goes on from there.")


def scale(
    name: p.RunName,
    nodes: Annotated[
        int, Argument(metavar="N", min=1, help="Within the run's MIN:MAX, if it has one.")
    ],
    store: p.StoreUrl = None,
) -> None:
    """Change the number of nodes of an active run."""
    from paceline.client import get_run

    found = get_run(name, store=store)
    found.scale(nodes)
    print(f"{found.name} is changing to {nodes} node{'s' * (nodes != 1)}")


def rm(
    names: Annotated[list[str], Argument(metavar="RUN...", help="Their exact names, or numbers.")],
    force: Annotated[bool, Option("--force", "-f", help="Kill an active run first.")] = False,
    forget: Annotated[
        bool, Option("--forget", help="Drop only this machine's pointer to a run on a cluster.")
    ] = False,
    store: p.StoreUrl = None,
) -> None:
    """Delete runs, with their logs and checkpoints."""
    from paceline.client import get_run, lookup

    if forget:
        for name in names:
            print(f"forgot {lookup.forget(name, store=store)}. Its job and files are untouched.")
        return
    runs = [get_run(name, store=store) for name in names]
    for found in runs:
        found.check_exact_name()
    for found in {found.name: found for found in runs}.values():
        found.remove(force=force)
        print(f"removed {found.name}")


def shell(
    call: typer.Context, name: p.RunName, pod: p.Pod = None, store: p.StoreUrl = None
) -> None:
    """Open a shell where a run's ranks work, or run the command that follows --."""
    from paceline.client import get_run

    raise typer.Exit(get_run(name, store=store).exec(call.obj or (), pod=pod))


def exec_(command: Annotated[list[str], Argument(metavar="-- COMMAND...")]) -> None:
    """Run a command with `import determined` meaning paceline."""
    variables = {
        **os.environ,
        "PATH": path_with_this_python(os.environ),
        "PYTHONPATH": python_path_with_alias(os.environ),
    }
    sys.stdout.flush()
    try:
        os.execvpe(command[0], command, variables)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "it is empty"
        raise InvalidValue(f"'{command[0]}' cannot be run: {reason}. Check its name.") from None
