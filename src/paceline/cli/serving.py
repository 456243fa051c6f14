"""`paceline serve` and `paceline deployment`."""

import contextlib
from typing import Annotated, Any

import typer
from typer import Argument, Option

from paceline.cli import parameters as p
from paceline.cli import text
from paceline.cli.notebooks import cluster_and_settings, forward
from paceline.common.console import tell
from paceline.serving.options import FLAGS, TOKEN_VARIABLE

app = typer.Typer(help="The models that are served on a cluster.", no_args_is_help=True)

_Name = Annotated[str, Argument(metavar="NAME", help="As `deployment ls` shows it.")]


def _flags() -> p.Flags:
    return (
        FLAGS | p.store_flags() | p.job_flags("env", "secrets") | p.pod_flags(but=("form", "queue"))
    )


@p.with_flags(_flags)
def serve(
    reference: p.Reference,
    replicas: Annotated[int | None, Option(metavar="N", help="On a cluster. [default: 1]")] = None,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="The deployment's.")] = None,
    render: Annotated[
        str | None, Option(metavar="FORM", help="Only print it, as a deployment or for kserve.")
    ] = None,
    **options: Any,
) -> None:
    """Serve a registered model over HTTP, here or with --on k8s, and follow its alias."""
    from paceline import models
    from paceline.common.yaml_file import as_yaml

    with contextlib.suppress(KeyboardInterrupt):
        result = models.serve(reference, replicas=replicas, name=name, render=render, **options)
        if isinstance(result, list):
            print(as_yaml(result), end="")
        elif result:
            print(
                f"serving {result.model} at {result.address} in the cluster. To reach it from "
                f"here: paceline deployment connect {result.name}"
            )


@app.command()
@p.with_flags(p.namespace_flags)
def ls(as_json: p.AsJson = False, **cluster: Any) -> None:
    """List the deployments of a namespace."""
    from paceline.common.records import to_json
    from paceline.workspace import deployments

    found = deployments.listed(cluster_and_settings(cluster)[0])
    if as_json:
        text.print_json([to_json(each) for each in found])
        return
    rows = [
        (d.name, d.model, f"{d.ready}/{d.replicas}", text.age(d.created), d.address) for d in found
    ]
    print(text.table([("NAME", "MODEL", "READY", "AGE", "ADDRESS"), *rows]))


@app.command()
@p.with_flags(p.namespace_flags)
def connect(name: _Name, port: p.LocalPort = 0, **cluster: Any) -> None:
    """Print a deployment's address on this machine, and forward to a replica until Ctrl-C."""
    from paceline.workspace import deployments

    place = cluster_and_settings(cluster)[0]
    found = deployments.find(place, name)
    if deployments.token_of(place, found.name):
        tell(f"callers send `Authorization: Bearer $(paceline deployment token {found.name})`.")
    path = f"/v2/models/{found.model.partition(':')[0]}"
    forward(place, lambda: deployments.ready_pod(place, name), found.port, port, lambda: path)


@app.command()
@p.with_flags(p.namespace_flags)
def token(name: _Name, **cluster: Any) -> None:
    """Print the token that a deployment's callers must send."""
    from paceline.errors import NotFound
    from paceline.workspace import deployments

    place = cluster_and_settings(cluster)[0]
    if (found := deployments.token_of(place, deployments.find(place, name).name)) is None:
        raise NotFound(f"{name} has no {TOKEN_VARIABLE}, and answers without one.")
    print(found)


@app.command()
@p.with_flags(p.namespace_flags)
def logs(
    name: _Name,
    follow: Annotated[bool, Option("--follow", "-f", help="Until Ctrl-C.")] = False,
    tail: p.Tail = None,
    **cluster: Any,
) -> None:
    """Print the logs of a deployment's replicas."""
    from paceline.workspace import deployments

    with contextlib.suppress(KeyboardInterrupt):
        for pod, line in deployments.log_lines(
            cluster_and_settings(cluster)[0], name, tail, follow
        ):
            print(f"[{pod}] {line}", flush=True)


@app.command()
@p.with_flags(p.namespace_flags)
def stop(name: _Name, **cluster: Any) -> None:
    """Delete a deployment, once its replicas have answered what they have accepted."""
    from paceline.workspace import deployments

    deployments.stop(cluster_and_settings(cluster)[0], name)
    print(f"stopped {name}")
