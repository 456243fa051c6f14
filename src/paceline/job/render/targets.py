"""Convert objects to the form that is asked for, and print them."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from paceline.errors import InvalidValue
from paceline.job.cluster.of_manifest import with_settings_applied
from paceline.job.cluster.settings import Settings
from paceline.job.manifest.reading import as_submitted, read_manifest
from paceline.job.names import dns_safe
from paceline.job.options import Options
from paceline.job.render.indexed_job import as_indexed_job
from paceline.job.render.plain_pods import as_pods
from paceline.job.render.rendered import Rendered, renamed
from paceline.job.render.trainjob import as_trainjob
from paceline.job.resource import PyTorchJob
from paceline.job.yaml_file import Document

_CONVERSIONS = {"job": as_indexed_job, "trainjob": as_trainjob, "pods": as_pods}
TARGETS = ("pytorchjob", *_CONVERSIONS)


def check_form(to: str) -> None:
    if to not in TARGETS:
        raise InvalidValue(f"--to is '{to}'. Give one of {', '.join(TARGETS)}.")


def of_manifest(
    documents: list[Document], path: Path, options: Options, name: str | None, settings: Settings
) -> Rendered:
    read, objects = read_manifest(documents, path), []
    for each in (each for each in read.objects if each.data):
        data = with_settings_applied(as_submitted(each, options), settings, each is read.jobs[-1])
        if settings.namespace and each.kind != "Namespace":
            data["metadata"]["namespace"] = settings.namespace
        is_named = name is not None and each.kind == "PyTorchJob"
        objects.append(renamed(data, dns_safe(name or "")) if is_named else data)
    return Rendered(objects, [])


def converted(given: Rendered, to: str) -> Rendered:
    result = Rendered([], list(given.notes))
    for data in given.objects:
        metadata = data["metadata"]
        if data["kind"] == "Secret":
            name = metadata.get("name")
            result.notes.append(
                f"the Secret {name} is left out, so that its values stay unprinted."
            )
        elif data["kind"] == "PyTorchJob" and to in _CONVERSIONS:
            metadata.setdefault("name", metadata.pop("generateName", "").rstrip("-"))
            other = _CONVERSIONS[to](PyTorchJob.model_validate(data))
            result.objects.extend(other.objects)
            result.notes.extend(other.notes)
        else:
            result.objects.append(data)
    return result


def as_yaml(objects: list[dict[str, Any]]) -> str:
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.version, writer.default_flow_style, writer.width = (
        (1, 1),
        False,
        10**6,
    )  # as kubectl reads
    writer.representer.sort_base_mapping_type_on_output = False
    writer.representer.ignore_aliases = lambda _: True
    writer.dump_all(objects, text)
    lines = text.getvalue().splitlines(keepends=True)
    return "".join(line for line in lines if line not in ("%YAML 1.1\n", "...\n")).removeprefix(
        "---\n"
    )
