"""Faults of a pod template that show only when its pods are made or started."""

import re
from collections.abc import Iterator

from paceline.errors import did_you_mean
from paceline.job.manifest.admission import DNS_LABEL, label_problems, malformed
from paceline.job.manifest.objects import Finding, Part, containers_of, words_of
from paceline.job.manifest.placeholders import find_placeholder
from paceline.job.quantity import parse_quantity

SHELLS = re.compile(r"(.*/)?(ba|z|da|a)?sh")
_CHOICES = {
    "imagePullPolicy": ("Always", "IfNotPresent", "Never"),
    "dnsPolicy": ("ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"),
}
_FREE_TEXT = ("command", "args", "annotations", "labels", "env", "fieldPath", "subPathExpr")


def pod_warnings(template: Part) -> Iterator[Finding]:
    for part, problem in refusals(template):
        yield part.warning(f"no pod can be made: {problem}")
    yield from _placeholders(template["spec"])
    for container in containers_of(template):
        yield from _unexpanded(container)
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
            if (name := mount["name"].text) and name not in volumes:
                guess = did_you_mean(name, volumes) or " Add it under the pod's volumes."
                yield mount, f"the mount names the volume '{name}', which is not there.{guess}"
        for entry in container["env"]:
            if entry["value"].text and entry["valueFrom"].value:
                yield entry, f"{entry['name'].text} has both value and valueFrom. Keep one."
        yield from _resource_refusals(container["resources"])


def _resource_refusals(resources: Part) -> Iterator[tuple[Part, str]]:
    for section in ("limits", "requests"):
        for name, part in resources[section].items():
            if not re.match(r"(cpu|memory|ephemeral-storage)$|hugepages-|.+/", name):
                fix = "Write nvidia.com/gpu." if "gpu" in name.lower() else "Check its spelling."
                yield part, f"there is no resource '{name}'. {fix}"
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


def _unexpanded(container: Part) -> Iterator[Finding]:
    """Kubernetes itself expands only $(NAME)."""
    words = words_of(container)
    has_shell = any(SHELLS.fullmatch(word) for word in words[:3]) or "-c" in words[:3]
    values = [entry["value"] for entry in container["env"]]
    for part in (*values, *container["command"], *container["args"]):
        is_script = has_shell and part not in values
        found = find_placeholder(part.text, variables=not is_script)
        if found and found.startswith("$"):
            name = found.strip("${}")
            yield part.warning(
                f"nothing expands {found} here. Put the real value in, or write $({name}) if it "
                "is a variable of the container."
            )
        elif found and (" " in found or not (is_script or "\n" in part.text)):
            yield part.warning(
                f"{found} looks like an unfilled placeholder. Put the real value in."
            )
    first = next(iter(container["command"]), None)
    if first and " " in first.text.strip():
        yield first.warning(
            "the command's first word holds spaces, and no shell splits it. Give each word its "
            "own entry, or start with bash and -c."
        )
