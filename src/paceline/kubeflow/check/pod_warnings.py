"""Faults of a pod template that show only when its pods are made or started."""

import re
from collections.abc import Iterator, Sequence

from paceline.errors import did_you_mean
from paceline.kubeflow.check.admission import DNS_LABEL, label_problems, malformed
from paceline.kubeflow.check.command_warnings import command_warnings
from paceline.kubeflow.check.placeholders import find_placeholder
from paceline.kubeflow.documents import Finding, KubeObject, Part, containers_of
from paceline.kubeflow.quantity import parse_quantity

_CHOICES = {
    "imagePullPolicy": ("Always", "IfNotPresent", "Never"),
    "dnsPolicy": ("ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"),
}
_LONGEST_PORT_NAME = 15
_POD_FIELDS = (
    *("metadata.name", "metadata.namespace", "metadata.uid", "spec.nodeName"),
    *(
        "spec.serviceAccountName",
        "status.hostIP",
        "status.hostIPs",
        "status.podIP",
        "status.podIPs",
    ),
)
_KEYED_FIELD = re.compile(r"metadata\.(labels|annotations)\['.+'\]")
_FREE_TEXT = ("command", "args", "annotations", "labels", "env", "fieldPath", "subPathExpr")


def pod_warnings(template: Part, others: Sequence[KubeObject]) -> Iterator[Finding]:
    for part, problem in refusals(template):
        yield part.warning(f"no pod can be made: {problem}")
    yield from _placeholders(template["spec"])
    for container in containers_of(template):
        yield from command_warnings(container)
        yield from _absent_keys(container, others)
        memory = (container["resources"][section]["memory"] for section in ("limits", "requests"))
        for amount in (part for part in memory if part.text.endswith("m")):
            yield amount.warning(f"memory: {amount.text} means thousandths of a byte. Write Mi.")


def refusals(template: Part) -> Iterator[tuple[Part, str]]:
    """What the API server refuses in a pod."""
    pod = template["spec"]
    volumes = [volume["name"].text for volume in pod["volumes"]]
    yield from label_problems(template["metadata"])
    for named in (*pod["volumes"], *containers_of(template)):
        if named["name"].text and not DNS_LABEL.fullmatch(named["name"].text):
            yield named["name"], malformed("the name", named["name"].text)
    for volume in pod["volumes"]:
        if len(sources := [key for key, _ in volume.items() if key != "name"]) > 1:
            yield volume, f"the volume has both {' and '.join(sources)}. Keep one."
    for part in (pod, *containers_of(template)):
        for key, choices in _CHOICES.items():
            if part[key].text not in ("", *choices):
                yield part[key], f"{key} must be one of {', '.join(choices)}."
    for container in containers_of(template):
        for mount in container["volumeMounts"]:
            if (name := mount["name"].value) is not None and name not in volumes:
                guess = did_you_mean(name, volumes) or " Add it under the pod's volumes."
                yield mount, f"the mount names the volume '{name}', which is not there.{guess}"
            if (part := mount["subPath"]).text.startswith("/") or ".." in part.text.split("/"):
                yield part, "subPath must stay inside its volume. Make it relative, without '..'."
        for port in container["ports"]:
            if (
                port["containerPort"].value is not None
                and not 0 < port["containerPort"].value < 2**16
            ):
                yield port, "containerPort must be from 1 to 65535."
            if len(port["name"].text) > _LONGEST_PORT_NAME:
                yield (
                    port,
                    f"a port's name has at most {_LONGEST_PORT_NAME} characters. Shorten it.",
                )
        for entry in container["env"]:
            path = entry["valueFrom"]["fieldRef"]["fieldPath"]
            if path.text and path.text not in _POD_FIELDS and not _KEYED_FIELD.fullmatch(path.text):
                guess = (
                    did_you_mean(path.text, _POD_FIELDS) or f" Use one of {', '.join(_POD_FIELDS)}."
                )
                yield path, f"a variable cannot refer to '{path.text}'.{guess}"
            if entry["value"].text and entry["valueFrom"].value:
                yield entry, f"{entry['name'].text} has both value and valueFrom. Keep one."
        yield from _resource_refusals(container["resources"])


def _resource_refusals(resources: Part) -> Iterator[tuple[Part, str]]:
    for section in ("limits", "requests"):
        for name, part in resources[section].items():
            if not re.match(r"(cpu|memory|ephemeral-storage)$|hugepages-|.+/", name):
                fix = "Write nvidia.com/gpu." if "gpu" in name.lower() else "Check its spelling."
                yield part, f"there is no resource '{name}'. {fix}"
            elif "/" in name and not (parse_quantity(part.value) or 0.0).is_integer():
                yield part, f"{name} comes in whole units. Round it up."
    for name, request in resources["requests"].items():
        limit = resources["limits"][name]
        wanted, allowed = parse_quantity(request.value) or 0, parse_quantity(limit.value)
        if "/" in name and wanted != allowed and (allowed is not None or not limit.is_written):
            yield request, f"{name} needs a limit that equals its request. Set both alike."
        elif allowed is not None and wanted > allowed:
            yield request, f"the request for {name} is above its limit. Lower it."


def _placeholders(part: Part) -> Iterator[Finding]:
    if placeholder := find_placeholder(part.text):
        yield part.warning(malformed(str(part.place[-1]), placeholder))
    for child in (*part, *(value for key, value in part.items() if key not in _FREE_TEXT)):
        yield from _placeholders(child)


def _absent_keys(container: Part, others: Sequence[KubeObject]) -> Iterator[Finding]:
    for entry in container["env"]:
        for kind, field in (("ConfigMap", "configMapKeyRef"), ("Secret", "secretKeyRef")):
            wanted = entry["valueFrom"][field]
            for source in (o for o in others if (o.kind, o.name) == (kind, wanted["name"].value)):
                sections = (source.root[name] for name in ("data", "stringData", "binaryData"))
                keys = [key for section in sections for key, _ in section.items()]
                if wanted["key"].text not in keys and not wanted["optional"].value:
                    guess = did_you_mean(wanted["key"].text, keys) or " Add it there."
                    yield wanted.warning(f"the {kind} {source.name} has no such key.{guess}")
