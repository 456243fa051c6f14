"""`paceline operator`."""

from typing import Annotated

import typer
from typer import Option

from paceline.cli import parameters as p

app = typer.Typer(help="An optional operator for Kubeflow's PyTorchJobs.", no_args_is_help=True)

_Namespace = Annotated[
    str | None,
    Option(
        *("--namespace", "-n"),
        metavar="NAME",
        help="Where the operator lives. [default: the one it watches, else paceline-system]",
    ),
]
_Watch = Annotated[str | None, Option(metavar="NAME", help="Only this namespace. [default: all]")]
_Gang = Annotated[
    str | None, Option(metavar="NAME", help="Make PodGroups: volcano, or a coscheduler's name.")
]


@app.command()
def install(
    image: Annotated[
        str, Option("--image", metavar="IMAGE", help="Any with python3, pydantic and kubernetes.")
    ],
    watch: _Watch = None,
    namespace: _Namespace = None,
    gang_scheduler: _Gang = None,
    pull_secret: Annotated[str | None, Option(metavar="SECRET", help="For the image.")] = None,
    replicas: Annotated[int, Option(metavar="N", min=1, max=9, help="One leads.")] = 1,
    only_print: Annotated[bool, Option("--print", help="Print the objects instead.")] = False,
    context: p.KubeContext = None,
) -> None:
    """Install or upgrade the CRD, the operator and its rights."""
    from paceline.common.yaml_file import as_yaml
    from paceline.kube.api import Cluster
    from paceline.operator import installation

    home = _home(namespace, watch, image=image, pull_secret=pull_secret)
    wanted = installation.Installation(image, home, watch, gang_scheduler, pull_secret, replicas)
    if only_print:
        print(as_yaml(wanted.objects()), end="")
        return
    installation.install(Cluster(context, home), wanted)
    print(f"the operator is ready in {home}, and watches {watch or 'all namespaces'}")


@app.command()
def uninstall(
    watch: _Watch = None, namespace: _Namespace = None, context: p.KubeContext = None
) -> None:
    """Remove the operator. Jobs and their pods stay."""
    from paceline.kube.api import Cluster
    from paceline.operator import installation

    home = _home(namespace, watch)
    left = installation.uninstall(Cluster(context, home), home)
    print(f"removed the operator from {home}. {left}".strip())


@app.command()
def run(
    watch: _Watch = None,
    namespace: _Namespace = None,
    gang_scheduler: _Gang = None,
    context: p.KubeContext = None,
) -> None:
    """Run the operator here, as you, until Ctrl-C. The cluster needs the CRD."""
    from paceline.errors import InvalidValue
    from paceline.kube.api import Cluster
    from paceline.operator import installation, service

    cluster = Cluster(context, home := _home(namespace, watch))
    if cluster.get("Namespace", home) is None:
        raise InvalidValue(f"there is no namespace {home} for the Lease. Give one by -n.")
    installation.refuse_overlap(cluster, home, watch)
    service.serve(cluster, watch, gang_scheduler, port=None)


def _home(namespace: str | None, watch: str | None, **more: str | None) -> str:
    from paceline.backends.kubernetes.settings import Settings
    from paceline.client.configure import checked
    from paceline.operator.installation import DEFAULT_NAMESPACE

    checked(Settings, {"namespace": watch}, namespace="--watch")
    checked(Settings, {"namespace": namespace, **more})
    return namespace or watch or DEFAULT_NAMESPACE
