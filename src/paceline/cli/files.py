"""Commands that work on files, and start nothing."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from paceline.backends.table import FORMS
from paceline.cli import parameters as p
from paceline.cli.text import print_json
from paceline.common.console import counted, tell
from paceline.common.records import to_json

_RENDERED = ("nproc", "nodes", "max_restarts", "config", "env")


def check(
    files: Annotated[
        list[str], Argument(metavar="FILE...", help="Manifests or experiment configs.")
    ],
    as_json: p.AsJson = False,
) -> None:
    """Find what a cluster would refuse, or trip over. Exits 1 only for errors."""
    from paceline.frontends.check import check_file

    findings = [finding for file in files for finding in check_file(Path(file))]
    errors = sum(finding.severity == "error" for finding in findings)
    if as_json:
        print_json([to_json(finding) for finding in findings])
    else:
        tally = f"{counted(errors, 'error')}, {counted(len(findings) - errors, 'warning')}"
        print(*findings, tally, sep="\n")
    raise typer.Exit(1 if errors else 0)


@p.with_flags(lambda: p.job_flags(*_RENDERED) | p.backend_flags())
def render(
    call: typer.Context,
    target: p.Target,
    context: p.Context = None,
    to: Annotated[str, Option(metavar="FORM", help=f"{', '.join(FORMS)}.")] = next(iter(FORMS)),
    name: p.Name = None,
    store: p.StoreUrl = None,
    as_json: p.AsJson = False,
    **options: Any,
) -> None:
    """Print what would be submitted. What cannot carry over is said on standard error."""
    from paceline import client
    from paceline.common.yaml_file import as_yaml

    objects, notes = client.render(
        target, context, to=to, name=name, args=call.obj, store=store, **options
    )
    if as_json:
        print_json({"apiVersion": "v1", "kind": "List", "items": objects})
    elif "script" in objects[0]:
        print(objects[0]["script"], end="")
    else:
        print(as_yaml(objects), end="")
    tell(*notes)
