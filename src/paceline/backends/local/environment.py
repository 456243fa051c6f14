"""A container's variables and command, resolved as a kubelet would."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from paceline.alias import path_with_this_python, python_path_with_alias
from paceline.job.pods import Pod
from paceline.job.resource import Container, EnvVar

LOOPBACK = "127.0.0.1"

_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")


def expand(text: str, variables: Mapping[str, str]) -> str:
    """`$(NAME)` if NAME is defined, and `$$` for a dollar sign."""
    return _REFERENCE.sub(lambda m: "$" if m[1] is None else variables.get(m[1], m[0]), text)


def declared_variables(container: Container, pod: Pod) -> dict[str, str]:
    variables: dict[str, str] = {}
    for entry in container.env:
        variables[entry.name] = (
            _field(entry, pod) if entry.value_from else expand(entry.value, variables)
        )
    return variables


def with_this_python(variables: Mapping[str, str], workdir: str) -> dict[str, str]:
    """The current Python environment plays the image."""
    path = variables.get("PYTHONPATH", "").split(os.pathsep)
    absolute = os.pathsep.join(str(Path(workdir, entry)) for entry in path if entry)
    return {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        **variables,
        "PATH": path_with_this_python(variables),
        "PYTHONPATH": python_path_with_alias({"PYTHONPATH": absolute}),
    }


def _field(entry: EnvVar, pod: Pod) -> str:
    fields = {
        "metadata.name": pod.name,
        "status.podIP": LOOPBACK,
        **{f"metadata.labels['{key}']": value for key, value in pod.labels.items()},
    }
    return fields[(entry.value_from or {})["fieldRef"]["fieldPath"]]
