"""Commands that work on files, and start nothing."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from paceline.cli import parameters as p
from paceline.cli.cluster_options import with_cluster_options
from paceline.common.yaml_file import as_yaml


def check(
    files: Annotated[
        list[str], Argument(metavar="FILE...", help="Manifests or experiment configs.")
    ],
    as_json: p.AsJson = False,
) -> None:
    """Find what a cluster would refuse, or trip over. Exits 1 only for errors."""
    from paceline.cli.text import print_json
    from paceline.common.console import counted
    from paceline.common.records import to_json
    from paceline.frontends.check import check_file

    findings = [finding for file in files for finding in check_file(Path(file))]
    errors = sum(finding.severity == "error" for finding in findings)
    if as_json:
        print_json([to_json(finding) for finding in findings])
    else:
        tally = f"{counted(errors, 'error')}, {counted(len(findings) - errors, 'warning')}"
        print(*findings, tally, sep="\n")
    raise typer.Exit(1 if errors else 0)


@with_cluster_options
def render(
    call: typer.Context,
    target: p.Target,
    context: p.Context = None,
    to: Annotated[
        str, Option(metavar="FORM", help="pytorchjob, job, trainjob or pods.")
    ] = "pytorchjob",
    nproc: p.Nproc = None,
    nodes: p.Nodes = None,
    name: p.Name = None,
    max_restarts: p.MaxRestarts = None,
    config: p.Overrides = None,
    env: p.Variables = None,
    store: p.StoreUrl = None,
    as_json: p.AsJson = False,
    **cluster: Any,
) -> None:
    """Print what would be submitted. What cannot carry over is said on standard error."""
    from paceline.cli.text import print_json
    from paceline.client import rendering
    from paceline.job.options import Options

    options = Options(
        call.obj, None, nodes, max_restarts, config=config or (), env=p.parse_variables(env)
    )
    folder, profile = Path(context) if context else None, cluster.pop("profile", None)
    rendered = rendering.render(
        Path(target), folder, options, to, name, store, profile, cluster, nproc
    )
    if as_json:
        print_json({"apiVersion": "v1", "kind": "List", "items": rendered.objects})
    else:
        print(as_yaml(rendered.objects), end="")
    for note in rendered.notes:
        print(f"paceline: {note}", file=sys.stderr)
