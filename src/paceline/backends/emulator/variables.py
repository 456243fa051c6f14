"""A container's environment variables and argv, resolved as a kubelet would."""

import base64
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from paceline.backends.host.sandbox import LOOPBACK
from paceline.errors import UsageError
from paceline.kubeflow.model import Container, EnvVar
from paceline.kubeflow.pods import Pod
from paceline.kubeflow.quantity import amount, parse_quantity

_REFERENCE = re.compile(r"\$\$|\$\(([^()]*)\)")


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Replace `$(NAME)` if NAME is defined, and `$$` by a dollar sign."""
    return _REFERENCE.sub(lambda m: "$" if m[1] is None else variables.get(m[1], m[0]), text)


@dataclass(frozen=True)
class Sources:
    """The ConfigMaps, Secrets and fields from which a pod can take values."""

    config_maps: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    secrets: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    overrides: Mapping[str, str] = field(default_factory=dict)
    """From --env and --secret. They win over the container's own."""

    def contents(self, kind: str, name: str) -> dict[str, bytes] | None:
        stored = (self.secrets if kind.startswith("secret") else self.config_maps).get(name)
        return None if stored is None else {key: base64.b64decode(v) for key, v in stored.items()}

    def variables(
        self, pod: Pod, container: Container, uid: str, adapt: Callable[[str, str], str]
    ) -> dict[str, str]:
        """Resolve the environment. `adapt` gets the name and text of each literal value."""
        variables = dict(self.overrides)
        for source in container.env_from:
            for kind in source.keys() & {"configMapRef", "secretRef"}:
                for key, data in (self.contents(kind, source[kind].get("name", "")) or {}).items():
                    name, text = source.get("prefix", "") + key, _as_text(data)
                    variables[name] = text if kind == "secretRef" else adapt(name, text)
        for entry in container.env:
            if entry.name in self.overrides:
                variables[entry.name] = self.overrides[entry.name]
            elif not entry.value_from:
                variables[entry.name] = expand(adapt(entry.name, entry.value), variables)
            elif (value := self._referred(entry, pod, container, uid)) is not None:
                is_written = "configMapKeyRef" in entry.value_from
                variables[entry.name] = adapt(entry.name, value) if is_written else value
        return {**variables, **self.overrides}

    def _referred(self, entry: EnvVar, pod: Pod, container: Container, uid: str) -> str | None:
        kind, reference = next(iter((entry.value_from or {}).items()))
        if kind in ("fieldRef", "resourceFieldRef"):
            return downward_value({kind: reference}, pod, container, uid)
        name, key = reference.get("name", ""), reference.get("key")
        data = (self.contents(kind, name) or {}).get(key)
        if data is None and not reference.get("optional"):
            what = "Secret" if kind == "secretKeyRef" else "ConfigMap"
            flag = f"--secret {entry.name}" if what == "Secret" else f"--env {entry.name}=VALUE"
            raise UsageError(
                f"{entry.name} comes from the key {key} of the {what} "
                f"{name}, which the file does not hold. Add it there, or pass {flag}."
            )
        return None if data is None else _as_text(data)


def downward_value(source: Mapping[str, Any], pod: Pod, container: Container, uid: str) -> str:
    if reference := source.get("resourceFieldRef"):
        return _resource_value(reference, pod, container)
    path = source.get("fieldRef", {}).get("fieldPath", "")
    maps = {"metadata.labels": pod.labels, "metadata.annotations": pod.annotations}
    if (keyed := re.fullmatch(r"([\w.]+)\['(.*)'\]", path)) and keyed[1] in maps:
        return maps[keyed[1]].get(keyed[2], "")
    fields = {
        "metadata.name": pod.name,
        "metadata.namespace": pod.namespace,
        "metadata.uid": uid,
        "spec.nodeName": "localhost",
        "spec.serviceAccountName": pod.spec.others.get("serviceAccountName", "default"),
        **{f"status.{owner}{ip}": LOOPBACK for owner in ("pod", "host") for ip in ("IP", "IPs")},
        **{name: "\n".join(f'{k}="{v}"' for k, v in sorted(m.items())) for name, m in maps.items()},
    }
    if path not in fields:
        raise UsageError(
            f"a pod has no field '{path}' to refer to. Use one of {', '.join(fields)}."
        )
    return str(fields[path])


def _resource_value(reference: Mapping[str, Any], pod: Pod, container: Container) -> str:
    named = (c for c in pod.spec.containers if c.name == reference.get("containerName"))
    resources = next(named, container).resources
    section, _, name = reference["resource"].partition(".")
    value = parse_quantity(resources.get(section, {}).get(name))
    if value is None and section == "requests":
        value = amount(resources, name)
    if value is None:  # no limit means the node's capacity
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        value = (os.cpu_count() or 1) if name == "cpu" else memory
    return str(math.ceil(round(value / (parse_quantity(reference.get("divisor", 1)) or 1), 6)))


def _as_text(data: bytes) -> str:
    return os.fsdecode(data.replace(b"\0", b""))
