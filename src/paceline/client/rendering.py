"""`render`: the objects of a script, a config or a manifest, in the form that is asked for."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline.backends.kubernetes.rendering import of_manifest
from paceline.client.lookup import local_store
from paceline.client.placing import for_cluster, for_manifest, ranks_on_a_node, settings_for
from paceline.client.submission import composed_from
from paceline.frontends.compose import documents_of
from paceline.job.options import Options
from paceline.kubeflow import convert
from paceline.kubeflow.convert import Rendered
from paceline.kubeflow.documents import is_manifest


def render(
    target: Path,
    context: Path | None,
    options: Options,
    to: str,
    name: str | None = None,
    store: str | None = None,
    profile: str | None = None,
    cluster: Mapping[str, Any] | None = None,
    nproc: int | str | None = None,
) -> Rendered:
    convert.check_form(to)
    settings = settings_for("k8s", store, profile, cluster or {})
    if nproc is not None:
        options = dataclasses.replace(options, nproc=ranks_on_a_node(nproc, settings))
    if is_manifest(documents := documents_of(target, context)):
        settings = for_manifest(settings, cluster or {})
        return convert.converted(of_manifest(documents, target, options, name, settings), to)
    from paceline.backends.kubernetes.rendering import objects_of_composed

    submission = composed_from(target, context, options, name)
    submission, settings = for_cluster(submission, options, settings, cluster or {})
    return convert.converted(objects_of_composed(submission, settings, local_store(None), to), to)
