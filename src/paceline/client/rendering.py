"""`render`: the objects of a script, a config or a manifest, in the form that is asked for."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline.client.lookup import local_store
from paceline.client.placing import for_cluster, for_manifest, ranks_on_a_node, settings_for
from paceline.client.submission import composed_from
from paceline.job.compose import documents_of
from paceline.job.manifest.objects import is_manifest
from paceline.job.options import Options
from paceline.job.render import targets
from paceline.job.render.rendered import Rendered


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
    targets.check_form(to)
    settings = settings_for("k8s", store, profile, cluster or {})
    if nproc is not None:
        options = dataclasses.replace(options, nproc=ranks_on_a_node(nproc, settings))
    if is_manifest(documents := documents_of(target, context)):
        settings = for_manifest(settings, cluster or {})
        return targets.converted(
            targets.of_manifest(documents, target, options, name, settings), to
        )
    from paceline.backends.kubernetes.rendering import objects_of_composed

    composed = composed_from(target, context, options, name)
    composed, settings = for_cluster(composed, options, settings, cluster or {})
    return targets.converted(objects_of_composed(composed, settings, local_store(None), to), to)
