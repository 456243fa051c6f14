"""The options that say how a job runs on a cluster, for the commands that take them all."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

_One, _Number, _Many = str | None, int | None, list[str] | None

# By keyword of `submit`: the type, the flags, what the value is, and the help.
_OPTIONS: dict[str, tuple[Any, str, str, str]] = {
    "profile": (_One, "--profile", "NAME", "A profile of paceline.toml."),
    "kube_context": (_One, "--context", "C", "The kubeconfig's context. [default: its current]"),
    "namespace": (_One, "--namespace -n", "NAME", "[default: the context's]"),
    "image": (_One, "--image", "IMAGE", "Any with Python and torch. [default: PyTorch's own]"),
    "registry": (_One, "--registry", "PREFIX", "Put before every image, for an air-gapped site."),
    "pull_secret": (_One, "--pull-secret", "SECRET", "For a private registry."),
    "pip": (_Many, "--pip", "PACKAGE", "Install it, or a requirements.txt, in each pod."),
    "gpus": (_Number, "--gpus", "N", "For each pod."),
    "cpu": (_One, "--cpu", "N", "For each pod."),
    "memory": (_One, "--memory", "SIZE", "For each pod, such as 16Gi."),
    "claims": (_Many, "--claim", "NAME:/PATH[:ro]", "Mount a persistent volume claim."),
    "cluster_secrets": (_Many, "--cluster-secret", "SECRET", "Its keys become variables."),
    "node_selector": (_Many, "--node-selector", "K=V", "Only nodes with this label."),
    "tolerations": (_Many, "--toleration", "K[=V][:EFFECT]", "Also nodes with this taint."),
    "queue": (_One, "--queue", "NAME", "Wait in this queue of Kueue."),
    "service_account": (_One, "--service-account", "NAME", "For the pods."),
    "user": (_Number, "--user", "UID", "Run as this user. [default: the image's]"),
    "pod_patch": (_One, "--pod-patch", "FILE", "YAML to merge into the pod template."),
    "form": (_One, "--form", "FORM", "pytorchjob or job. [default: what the cluster serves]"),
}


_OF_A_NAMESPACE = {name: _OPTIONS[name] for name in ("profile", "kube_context", "namespace")}
_OF_A_STORE = {
    "on": (_One, "--on", "local|k8s", "Whose store: this machine's, or the cluster's."),
    "store": (_One, "--store", "URL", "A folder, claim://NAME or s3://BUCKET/FOLDER."),
    **_OF_A_NAMESPACE,
    "image": (_One, "--image", "IMAGE", "For the pod through which a claim is reached."),
}
_Command = Callable[..., None]


def with_cluster_options(command: _Command) -> _Command:
    return _with_options(command, _OPTIONS)


def with_store_options(command: _Command) -> _Command:
    return _with_options(command, _OF_A_STORE)


def with_namespace_options(command: _Command) -> _Command:
    return _with_options(command, _OF_A_NAMESPACE)


def _with_options(command: _Command, options: dict[str, tuple[Any, str, str, str]]) -> _Command:
    """`command` gets those that are given as its `**` argument."""
    signature = inspect.signature(command)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind, Option(*flags.split(), metavar=value, help=words)],
        )
        for name, (kind, flags, value, words) in options.items()
    ]

    @functools.wraps(command)
    def with_options(**given: Any) -> None:
        command(
            **{
                key: value
                for key, value in given.items()
                if value is not None or key not in options
            }
        )

    with_options.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
    with_options.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
    return with_options
