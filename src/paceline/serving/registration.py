"""What registration adds for serving: a module's graph, a handler, and the checked signature."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from paceline.artifacts.origins import add_graph
from paceline.capture import attributes
from paceline.capture.calls import Call, bare
from paceline.capture.fork import Capture
from paceline.common.console import tell
from paceline.common.records import to_json
from paceline.errors import InvalidValue
from paceline.serving.files import HANDLER_FOLDER, check_in_fresh_process, put_handler
from paceline.serving.pretrained import architecture_in, generates
from paceline.serving.runner import not_captured
from paceline.serving.signature import signature_in
from paceline.store.folder import Folder
from paceline.store.graphs import SERVING, copy_graph, record_in
from paceline.store.runs import RunFolder


def add_graph_of(source: Any, example: Any, run: RunFolder | None, folder: Path) -> None:
    """Capture a module with the example, or else take the graph that its job has captured."""
    if not isinstance(source, torch.nn.Module):
        if example is not None:
            raise InvalidValue("an example needs the module itself as the source. Give that.")
        return
    model = bare(source)
    if example is not None:
        args = example if isinstance(example, tuple) else (example,)
        call = Call.of((), example) if isinstance(example, Mapping) else Call.of(args, {})
        with contextlib.closing(Capture(model, [call], 0, {})) as capture:
            capture.wait()
            copy_graph(capture.folder, Folder.at(folder) / SERVING)
    elif run and run.graphs.folder.names() and not architecture_in(folder):
        add_graph(run, run.plan().launch, attributes.digests(model), folder)


def add_signature(folder: Path, handler: dict[str, bytes]) -> dict[str, Any]:
    """Check the folder, and return what the version's record gains.

    Only a given handler must pass. Other weights are registered whether they can be served or not.
    """
    own, stored = folder / SERVING, signature_in(Folder.at(folder))
    stored.folder.delete(stored.name)  # of a version that was pulled
    if handler:
        put_handler(handler, own / HANDLER_FOLDER)
    architecture, graph = architecture_in(folder), record_in(Folder.at(own)).read()
    if not (own / HANDLER_FOLDER).exists():
        if generates(architecture) if architecture else graph is None:
            return {}
        if graph and graph.failure and not architecture:
            tell(not_captured(graph.failure))
            return {}
    failure = check_in_fresh_process(folder)
    if failure and handler:
        raise InvalidValue(f"the handler fails its check, so nothing is registered: {failure}")
    if failure or not (signature := stored.read()):
        tell(f"it cannot be served as it is: {failure}")
        return {}
    tell(*signature.notes)
    return {"signature": {k: v for k, v in to_json(signature).items() if k != "answers"}}
