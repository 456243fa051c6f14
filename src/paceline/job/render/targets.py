"""Render a script, a config or a manifest."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from paceline.errors import InvalidValue
from paceline.job.compose import compose, documents_of
from paceline.job.kubeflow import MAIN_CONTAINER
from paceline.job.manifest.objects import is_manifest
from paceline.job.manifest.reading import as_submitted, read_manifest
from paceline.job.names import dns_safe
from paceline.job.options import Options
from paceline.job.render.indexed_job import as_indexed_job
from paceline.job.render.plain_pods import as_pods
from paceline.job.render.rendered import Rendered, with_hosts
from paceline.job.render.trainjob import as_trainjob
from paceline.job.resource import PyTorchJob

_CONVERSIONS = {"job": as_indexed_job, "trainjob": as_trainjob, "pods": as_pods}
TARGETS = ("pytorchjob", *_CONVERSIONS)


def render(
    target: Path,
    context: Path | None,
    options: Options,
    to: str,
    name: str | None,
    image: str | None,
) -> Rendered:
    if to not in TARGETS:
        raise InvalidValue(f"--to is '{to}'. Give one of {', '.join(TARGETS)}.")
    given = _objects(target, context, options)
    result = Rendered([], given.notes)
    for data in given.objects:
        if data["kind"] == "PyTorchJob":
            _override(data, name, image)
        if data["kind"] == "PyTorchJob" and to in _CONVERSIONS:
            data["metadata"].setdefault(
                "name", data["metadata"].pop("generateName", "").rstrip("-")
            )
            converted = _CONVERSIONS[to](PyTorchJob.model_validate(data))
            result.objects.extend(converted.objects)
            result.notes.extend(converted.notes)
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


def _objects(target: Path, context: Path | None, options: Options) -> Rendered:
    documents = documents_of(target, context)
    if is_manifest(documents):
        objects = read_manifest(documents, target).objects
        secrets = [each.name for each in objects if each.kind == "Secret"]
        return Rendered(
            [
                as_submitted(each, options)
                for each in objects
                if each.kind != "Secret" and each.data
            ],
            [
                f"the Secret {name} is left out, so that its values stay unprinted."
                for name in secrets
            ],
        )
    composed = compose(target, context, options)
    note = (
        "these are the pods that the local backend runs. This release does not send the code and "
        "the run's folder to a cluster, so they cannot start there."
    )
    return Rendered(composed.job.resources(), [*composed.notes, note])


def _override(job: dict[str, Any], name: str | None, image: str | None) -> None:
    if name is not None:
        old, job["metadata"]["name"] = job["metadata"].get("name", ""), dns_safe(name)
        job["spec"] = with_hosts(
            job["spec"], old, lambda _, host: dns_safe(name) + host[len(old) :]
        )
    for replica in job["spec"]["pytorchReplicaSpecs"].values():
        for container in replica["template"]["spec"]["containers"]:
            if image and container["name"] == MAIN_CONTAINER:
                container["image"] = image
