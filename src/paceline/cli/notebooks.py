"""`paceline notebook`."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from typer import Argument

from paceline.cli import parameters as p
from paceline.cli import text
from paceline.common.records import Json
from paceline.errors import InvalidValue

if TYPE_CHECKING:
    from paceline.backends.kubernetes.settings import Settings
    from paceline.kube.api import Cluster

app = typer.Typer(help="JupyterLab in a pod.", no_args_is_help=True)

_Name = Annotated[
    str | None, Argument(metavar="[NAME]", help="[default: your login on this machine]")
]


@app.command()
@p.with_flags(lambda: p.job_flags("secrets") | p.pod_flags())
def start(name: _Name = None, store: p.StoreUrl = None, **cluster: Any) -> None:
    """Start a notebook, and wait until it answers."""
    from paceline.workspace import notebooks

    place, settings = cluster_and_settings({**cluster, "store": store})
    notebooks.start(place, name := _checked(name), settings)
    print(
        f"the notebook {name} is ready in {place.namespace}. Next: paceline notebook connect {name}"
    )


@app.command()
@p.with_flags(p.namespace_flags)
def connect(name: _Name = None, port: p.LocalPort = 0, **cluster: Any) -> None:
    """Print a notebook's address on this machine, and forward to it until Ctrl-C."""
    from paceline.job.plan import NOTEBOOK_PORT
    from paceline.workspace import notebooks

    place, own = cluster_and_settings(cluster)[0], _checked(name)
    forward(
        place,
        lambda: notebooks.ready_pod(place, own),
        NOTEBOOK_PORT,
        port,
        lambda: f"/lab?token={notebooks.token_of(place, own)}",
    )


@app.command()
@p.with_flags(p.namespace_flags)
def stop(name: _Name = None, **cluster: Any) -> None:
    """Delete a notebook's pod. Its files, and the jobs that it has sent, stay."""
    from paceline.workspace import notebooks

    notebooks.stop(cluster_and_settings(cluster)[0], name := _checked(name))
    print(f"stopped {name}")


@app.command()
@p.with_flags(p.namespace_flags)
def ls(as_json: p.AsJson = False, **cluster: Any) -> None:
    """List the notebooks of a namespace."""
    from paceline.common.records import to_json
    from paceline.workspace import notebooks

    found = notebooks.listed(cluster_and_settings(cluster)[0])
    if as_json:
        text.print_json([to_json(each) for each in found])
        return
    rows = [
        (
            n.name,
            "yes" if n.is_ready else "no",
            text.age(n.created),
            n.image,
            n.owner.split(":")[-1],
        )
        for n in found
    ]
    print(text.table([("NAME", "READY", "AGE", "IMAGE", "OWNER"), *rows]))


def cluster_and_settings(given: dict[str, Any]) -> "tuple[Cluster, Settings]":
    """Return the Kubernetes cluster that the flags and the profile choose, and their settings."""
    from paceline.client.configure import settings_for
    from paceline.kube.api import Cluster

    settings = cast("Settings", settings_for({**given, "on": "k8s"}))
    return Cluster(settings.context, settings.namespace), settings


def forward(
    cluster: "Cluster", pod: Callable[[], Json], remote: int, port: int, path: Callable[[], str]
) -> None:
    """Print the address of a pod's port on this machine, and forward to it until Ctrl-C."""
    from paceline.kube.streams import Forwarder
    from paceline.kubeflow.api_objects import name_of

    with (
        contextlib.suppress(KeyboardInterrupt),
        Forwarder(cluster, lambda: name_of(pod()), remote, port) as way,
    ):
        print(f"http://127.0.0.1:{way.server_address[1]}{path()}", flush=True)
        way.serve_forever()


def _checked(name: str | None) -> str:
    import getpass

    from paceline.job.names import dns_safe

    if name is not None and dns_safe(name) != name:
        raise InvalidValue(f"'{name}' cannot name a notebook. Try {dns_safe(name)}.")
    return name or dns_safe(getpass.getuser())
