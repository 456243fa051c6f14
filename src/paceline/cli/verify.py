"""The command that checks whether a script comes back from a kill."""

import signal
import sys
from typing import Annotated, Any

import typer
from typer import Option

from paceline.cli import parameters as p
from paceline.cli.lifecycle import RunModule, RunTarget, what_to_run
from paceline.cli.text import print_json
from paceline.common.process import as_status
from paceline.common.records import to_json


@p.with_flags(lambda: p.start_flags(p.job_flags()))
def verify(
    call: typer.Context,
    target: RunTarget = None,
    context: p.Context = None,
    module: RunModule = None,
    steps: Annotated[
        int | None,
        Option(metavar="N", help="Steps in each run. [default: 12, or on into a near epoch]"),
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="NAME", help="A variable or metric that may differ.")
    ] = None,
    timeout: Annotated[
        float | None,
        Option(metavar="SECONDS", help="The longest wait for a step. [default: 600]"),
    ] = None,
    as_json: p.AsJson = False,
    name: Annotated[str | None, Option(hidden=True)] = None,
    detach: Annotated[bool, Option("--detach", "-d", hidden=True)] = False,
    store: p.StoreUrl = None,
    **options: Any,
) -> None:
    """Check in a few steps that a killed run equals an undisturbed one.

    It takes what `run` takes, trains on this machine in a scratch store, and exits with 0 only if
    the runs are identical.
    """
    from paceline import client

    # An exit puts the user's files back, and removes the scratch store.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda caught, _: sys.exit(as_status(-caught)))
    if timeout is not None:
        options["timeout"] = timeout
    wanted = what_to_run(call, target, context, module)
    verdict = client.verify(**wanted, steps=steps, ignore=ignore or (), store=store, **options)
    if as_json:
        print_json(to_json(verdict))
    else:
        print(verdict)
    raise typer.Exit(0 if verdict else 1)
