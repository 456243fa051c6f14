"""Commands that look at runs."""

import contextlib
import sys
from typing import Annotated

import typer
from typer import Argument, Option

from paceline.cli import parameters as p
from paceline.cli import text
from paceline.common.console import byte_size
from paceline.common.records import to_json
from paceline.errors import InvalidValue, PacelineError, Unreachable
from paceline.job.status import State


def ls(as_json: p.AsJson = False, store: p.StoreUrl = None) -> None:
    """List the runs, oldest first."""
    from paceline.client import list_runs
    from paceline.client.views import status_json
    from paceline.job.status import describe_size, describe_state, describe_step

    statuses = list_runs(store, on_error=lambda error: print(f"paceline: {error}", file=sys.stderr))
    if as_json:
        text.print_json([status_json(status) for status in statuses])
        return
    rows = [
        (
            *(s.name, s.number or None, describe_state(s), describe_step(s), describe_size(s)),
            *(s.restarts, text.age(s.created), s.cluster or "local"),
        )
        for s in statuses
    ]
    print(text.table([("NAME", "ID", "STATE", "STEP", "SIZE", "RESTARTS", "AGE", "ON"), *rows]))
    for status in (status for status in statuses if status.problems):
        print(f"paceline: {status.name} is held up: {status.problems[0]}", file=sys.stderr)


def describe(name: p.RunName, as_json: p.AsJson = False, store: p.StoreUrl = None) -> None:
    """Show a run's state, pace, resources and the cause of its latest failure."""
    from paceline.cli import describe
    from paceline.client import get_run
    from paceline.client.views import run_json, status_json

    run = get_run(name, store=store)
    status = run.status()
    try:
        facts = run_json(run, status) if as_json else describe.as_text(run, status)
    except Unreachable:
        if not status.is_waiting_for_pods:
            raise
        facts = status_json(status) if as_json else describe.in_brief(status)
    text.print_json(facts) if as_json else print(facts)


def logs(
    name: p.RunName,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the run ends.")] = False,
    rank: Annotated[int | None, Option(metavar="N", min=0, help="Only this rank.")] = None,
    pod: p.Pod = None,
    tail: p.Tail = None,
    as_json: p.AsJson = False,
    store: p.StoreUrl = None,
) -> None:
    """Print what the ranks and pods have printed. With --json, one object a line."""
    from paceline.client import get_run
    from paceline.client.run import log_text

    run = get_run(name, store=store)
    status = run.status()
    attempts = [] if status.is_waiting_for_pods else run.files.attempts.history()
    sizes = [status.nodes * status.nproc, *(attempt.start.world_size for attempt in attempts)]
    if rank is not None and (status.is_manifest or rank >= max(sizes)):
        raise InvalidValue(f"{run.name} has no rank {rank}. Leave out --rank, or use --pod.")
    for line in run.logs(follow=follow, tail=tail, rank=rank, pod=pod):
        if as_json:
            text.print_json(to_json(line), indent=None)
        else:
            print(log_text(line, rank is None and max(sizes) > 1), flush=follow)


def metrics(
    names: Annotated[list[str], Argument(metavar="RUN...", help="Several are compared.")],
    metric: Annotated[
        list[str] | None, Option("--metric", "-m", metavar="NAME", help="Show and plot only these.")
    ] = None,
    every_row: Annotated[bool, Option("--all", help="Do not thin a long table.")] = False,
    as_json: p.AsJson = False,
    store: p.StoreUrl = None,
) -> None:
    """Show a run's metrics as a table and a plot, or several runs' on one plot."""
    from paceline.cli import charts, performance
    from paceline.client import get_run

    runs = [get_run(name, store=store) for name in names]
    reports = charts.select({run.name: run.metrics() for run in runs}, metric)
    for run in runs:
        if not reports[run.name] and (trials := run.trials()):
            raise InvalidValue(
                f"{run.name} is a search. Name one of its trials, such as {trials[0].name}."
            )
    if as_json:
        listed = {name: [*map(to_json, own)] for name, own in reports.items()}
        text.print_json(listed if names[1:] else listed[runs[0].name])
        return
    if names[1:]:
        print(charts.compare(reports, plot_all=bool(metric)))
    else:
        print(charts.render(reports[runs[0].name], every_row, plot_all=bool(metric)))
    with contextlib.suppress(Unreachable):  # metrics need only the store, and not the cluster
        for part in [] if metric else performance.of_runs({r.name: r.performance() for r in runs}):
            print(f"\n{part}")


def checkpoints(name: p.RunName, as_json: p.AsJson = False, store: p.StoreUrl = None) -> None:
    """List a run's checkpoints, oldest first."""
    from paceline.client import get_run
    from paceline.client.views import checkpoints_json
    from paceline.store.metrics import describe as describe_metrics

    run = get_run(name, store=store)
    listed = checkpoints_json(run)
    if as_json:
        text.print_json(listed)
        return
    rows: list[tuple[object, ...]] = [
        (
            *(each["step"], each["id"], byte_size(each["size"])),
            " ".join(tag for tag in ("latest", "best") if each[tag]) or None,
            describe_metrics(each["validation"] or {}) or None,
        )
        for each in listed
    ]
    header: tuple[str, ...] = ("STEP", "ID", "SIZE", "KEPT AS", "VALIDATION")
    if any(each["training"] > 1 for each in listed):
        header = ("TRAINING", *header)
        rows = [(each["training"], *row) for each, row in zip(listed, rows, strict=True)]
    if any("trial" in each for each in listed):
        rows = [(each["trial"], *row) for each, row in zip(listed, rows, strict=True)]
        print(
            text.table([("TRIAL", *header), *rows]),
            f"\nin {run.path}/runs/TRIAL/checkpoints",
            sep="\n",
        )
    else:
        print(text.table([header, *rows]), f"\nin {run.path}/checkpoints", sep="\n")


def wait(
    name: p.RunName,
    timeout: Annotated[float | None, Option(metavar="SECONDS", min=0, help="Give up then.")] = None,
    as_json: p.AsJson = False,
    store: p.StoreUrl = None,
) -> None:
    """Wait until a run ends or is suspended. Exits 0 only if it succeeded."""
    from paceline.cli import describe
    from paceline.client import get_run
    from paceline.client.views import status_json

    try:
        status = get_run(name, store=store).wait(timeout)
    except TimeoutError as error:
        raise PacelineError(str(error)) from None
    if as_json:
        text.print_json(status_json(status))
    else:
        print("\n".join(describe.closing_lines(status)))
    raise typer.Exit(0 if status.state is State.SUCCEEDED else 1)


def download(
    name: p.RunName,
    folder: Annotated[str, Argument(metavar="DIR", help="A new or empty folder.")],
    store: p.StoreUrl = None,
) -> None:
    """Copy a run's output, checkpoints, metrics, logs and code."""
    from paceline.client import get_run

    run = get_run(name, store=store)
    run.download(folder)
    print(f"copied {run.name} to {folder}")
