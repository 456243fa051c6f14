"""`paceline project`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from paceline.cli import parameters as p
from paceline.cli import text
from paceline.cli.notebooks import cluster_and_settings
from paceline.common.console import tell
from paceline.errors import InvalidValue

if TYPE_CHECKING:
    from paceline.kube.api import Cluster

app = typer.Typer(
    help="Projects: a namespace with a quota, a store and members.", no_args_is_help=True
)

_Project = Annotated[str, Argument(metavar="PROJECT", help="Its namespace is p-PROJECT.")]
_Member = Annotated[str, Argument(metavar="NAME", help="As the cluster's login names the user.")]
_Group = Annotated[bool, Option("--group", help="NAME is a group of the login.")]
_Amount = Annotated[str | None, Option(metavar="AMOUNT", help="The quota. [default: no limit]")]


@app.command()
def create(
    name: _Project,
    workspace: Annotated[
        str | None, Option(metavar="NAME", help="A label that groups projects. [default: default]")
    ] = None,
    cpu: _Amount = None,
    memory: _Amount = None,
    gpus: _Amount = None,
    storage: _Amount = None,
    store_size: Annotated[str | None, Option(metavar="SIZE", help="[default: 50Gi]")] = None,
    storage_class: Annotated[str | None, Option(metavar="NAME", help="For the store.")] = None,
    registry_login: Annotated[
        Path | None, Option(metavar="FILE", help="Docker's config.json, for a pull secret.")
    ] = None,
    pod_security: Annotated[
        str | None,
        Option(metavar="LEVEL", help="Or restricted, or privileged. [default: baseline]"),
    ] = None,
    context: p.KubeContext = None,
) -> None:
    """Make a project, or change what is given of one."""
    from paceline.backends.kubernetes.settings import Settings
    from paceline.client.configure import checked
    from paceline.workspace import projects
    from paceline.workspace.projects import Project, namespace_of

    amounts = {"cpu": cpu, "memory": memory, "gpus": gpus, "storage": storage}
    quota = {key: amount for key, amount in amounts.items() if amount is not None}
    wanted = Project(name, workspace, quota, pod_security, registry_login)
    of_store = {"storage_size": store_size, "storage_class": storage_class}
    store = checked(Settings, of_store, storage_size="--store-size")
    if obstacle := projects.create(_cluster(context), wanted, store):
        tell(f"it has no store claim, since {obstacle}. Give --storage-class, or use a bucket.")
    print(f"the project {name} is the namespace {namespace_of(name)}")


@app.command()
def add_member(
    project: _Project,
    name: _Member,
    group: _Group = False,
    role: Annotated[str, Option(metavar="editor|viewer")] = "editor",
    context: p.KubeContext = None,
) -> None:
    """Let a user or a group work in a project, or change their role."""
    from paceline.workspace import members, projects

    member = members.Member(name, group, role)
    members.add(projects.administered(_cluster(context), project), member)
    print(f"{name} is now {'an' if role == 'editor' else 'a'} {role} of {project}")


@app.command()
def remove_member(
    project: _Project, name: _Member, group: _Group = False, context: p.KubeContext = None
) -> None:
    """End a member's access, their kubeconfigs and their notebooks. Their runs stay."""
    from paceline.workspace import members, projects

    stopped = members.remove(projects.administered(_cluster(context), project), name, group)
    tell(*(f"stopped their notebook {notebook}." for notebook in stopped))
    print(f"{name} is no longer a member of {project}")


@app.command()
def kubeconfig(
    project: _Project,
    name: _Member,
    hours: Annotated[float, Option(metavar="N", help="Until it expires.")] = 24,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="A new file, for you alone.")
    ] = None,
    context: p.KubeContext = None,
) -> None:
    """Print an expiring kubeconfig, for a member who has no login of their own."""
    from paceline.common.yaml_file import as_yaml
    from paceline.workspace import members, projects

    inside = projects.administered(_cluster(context), project)
    config, expiry = members.kubeconfig(inside, name, hours)
    if output is None:
        print(as_yaml([config]), end="")
    else:
        try:
            with open(output, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(as_yaml([config]))
        except OSError as error:
            raise InvalidValue(
                f"{output}: {error.strerror}. Name a new file in a folder that exists."
            ) from None
    tell(f"it expires at {expiry}. Whoever has it is {name} in {project}.")


@app.command()
def ls(as_json: p.AsJson = False, context: p.KubeContext = None) -> None:
    """List the projects that you may see, with their members and quotas."""
    from paceline.common.records import to_json
    from paceline.workspace import projects

    found = projects.summaries(_cluster(context))
    if as_json:
        text.print_json([to_json(each) for each in found])
        return
    rows = [
        (
            *(each.name, each.workspace, each.namespace),
            ", ".join(f"{k} {v['used']}/{v['allowed']}" for k, v in each.quota.items()) or None,
            ", ".join(f"{'group ' * m.is_group}{m.name} ({m.role})" for m in each.members) or None,
        )
        for each in found
    ]
    print(text.table([("NAME", "WORKSPACE", "NAMESPACE", "QUOTA", "MEMBERS"), *rows]))


@app.command()
def rm(
    name: _Project,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
    context: p.KubeContext = None,
) -> None:
    """Delete a project's namespace, with its jobs, claims, runs and models."""
    from paceline.workspace import projects

    namespace = projects.within(cluster := _cluster(context), name).namespace
    warning = f"this deletes {namespace} with its jobs, claims, runs and models"
    if not yes and not sys.stdin.isatty():
        raise InvalidValue(f"{warning}. Add --yes.")
    if yes or typer.confirm(f"{warning}. Go on?", abort=True):
        projects.remove(cluster, name)
        print(f"removed {name}")


def _cluster(context: str | None) -> "Cluster":
    return cluster_and_settings({"kube_context": context})[0]
