"""`paceline check`: find the faults of a manifest or an experiment config, all at once."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from paceline.common.yaml_file import Document, read_documents
from paceline.errors import UsageError
from paceline.kubeflow.documents import Finding, is_manifest, objects_in
from paceline.kubeflow.manifest import check_objects


def check_file(path: Path) -> list[Finding]:
    try:
        documents = read_documents(path)
    except UsageError as error:
        return _as_findings(error, path, "error")
    if not documents:
        return [Finding(str(path), 0, "error", "the file is empty. Give a manifest or a config.")]
    if is_manifest(documents):
        return check_objects(objects_in(documents))
    return sorted(_check_config(documents, path), key=lambda finding: finding.line)


def _check_config(documents: list[Document], path: Path) -> Iterator[Finding]:
    from paceline.frontends.determined import config, searcher
    from paceline.frontends.determined.searcher import search_of

    def faults(step: Callable[[], object], severity: Literal["error", "warning"]) -> list[Finding]:
        try:
            step()
        except UsageError as error:
            return _as_findings(error, path, severity)
        return []

    document = documents[0]
    declared, is_there = document.find(("hyperparameters",))
    for name, node in (
        declared.value.items() if is_there and isinstance(declared.value, dict) else ()
    ):
        value = {name: node.plain()}
        yield from faults(lambda v=value: searcher.check(v, document), "error")  # type: ignore[misc]
    try:
        read = config.parse_config(config.only_document(documents))
    except UsageError as error:
        yield from _as_findings(error, path, "error")
        return
    # The code may lie in another folder, and the config may be meant for Determined itself.
    yield from faults(lambda: config.check_entrypoint(read, path.parent), "warning")
    with contextlib.suppress(UsageError):  # those faults have been told
        searcher.check(read.config.hyperparameters, document)
        yield from faults(lambda: search_of(read.config, document), "error")
    for key in read.config.keys_without_effect():
        line = document.find(tuple(key.split(".")))[0].line
        yield Finding(str(path), line, "warning", f"{key} has no effect here. It may stay.")


def _as_findings(
    error: UsageError, path: Path, severity: Literal["error", "warning"]
) -> list[Finding]:
    placed = ((re.match(r"(.*?):([0-9]+): (.*)", line), line) for line in str(error).splitlines())
    return [
        Finding(at[1], int(at[2]), severity, at[3])
        if at
        else Finding(str(path), 0, severity, line.replace(str(path), "the file", 1))
        for at, line in placed
    ]
