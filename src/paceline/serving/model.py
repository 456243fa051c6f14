"""A registered version as a callable. As a program, it writes the signature of a folder."""

import contextlib
import dataclasses
import functools
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paceline.artifacts import pulling
from paceline.artifacts.safetensors_file import read_header, read_safetensors
from paceline.artifacts.sources import StoredSource
from paceline.common.pretrained import WEIGHTS_FILE
from paceline.errors import InvalidValue, PacelineError
from paceline.serving.examine import check_answers, examine, rows_of
from paceline.serving.files import HANDLER_FILE, HANDLER_FOLDER, put_handler
from paceline.serving.graph import graph_runner
from paceline.serving.handler import handler_runner
from paceline.serving.pretrained import architecture_in, pretrained_runner
from paceline.serving.runner import HANDLER_ADVICE, NotServable, Runner, Unprepared, to_numpy
from paceline.serving.signature import GRAPH, Arrays, BadInput, as_array, signature_in
from paceline.store.catalog import Catalog, Version
from paceline.store.folder import Folder
from paceline.store.graphs import SERVING, record_in


class Model:
    """Call it with its inputs, by position or by name, as tensors, arrays or lists.

    It returns its one output, or a dict of them: tensors if it was given any, and else arrays.
    """

    def __init__(
        self,
        catalog: Catalog,
        version: Version,
        device: torch.device,
        handler: dict[str, bytes],
        max_batch: int,
    ) -> None:
        self.version, self.device, self.max_batch = version, device, max_batch
        # They stay, since a handler may read them at any time.
        self._files = tempfile.TemporaryDirectory(prefix="paceline-")
        folder = Path(self._files.name)
        pulling.pull(StoredSource(catalog, version), folder)
        known = None if handler else signature_in(Folder.at(folder)).read()
        if handler:
            put_handler(handler, folder / SERVING / HANDLER_FOLDER)
        try:
            with _explained(folder):
                self._runner = _runner_for(folder, device, is_checked=known is not None)
                self.signature = known or examine(self._runner)
                check_answers(self._runner, self.signature)
        except NotServable as error:
            raise NotServable(f"{version} cannot be served: {error}") from error.__cause__

    def __repr__(self) -> str:
        return f"<Model {self.version}: {', '.join(map(str, self.signature.inputs))}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names = [spec.name for spec in self.signature.inputs] or ["input"]
        if len(args) > len(names):
            raise BadInput(f"{self.version} takes {', '.join(names)}, not {len(args)} inputs.")
        given = dict(zip(names, args, strict=False)) | kwargs
        tensors = {k: to_numpy(k, v) for k, v in given.items() if isinstance(v, torch.Tensor)}
        inputs = {
            name: as_array(name, values, self.signature.datatype_of(name))
            for name, values in (given | tensors).items()
        }
        self.signature.check(inputs)
        outputs = {
            name: torch.from_numpy(array) if tensors and array.dtype != object else array
            for name, array in self.predict(inputs).items()
        }
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def predict(self, inputs: Arrays) -> Arrays:
        """Answer inputs that fit the signature. Many rows go through a batch at a time."""
        if not self.signature.batches:
            return self._runner.run(inputs)
        rows, most = len(next(iter(inputs.values()))), self.max_batch
        if rows == 1 and self.signature.doubles_single_row:
            return rows_of(self._runner.run({k: v[[0, 0]] for k, v in inputs.items()}), 0, 1)
        if rows <= most:
            return self._runner.run(inputs)
        parts = [self.predict(rows_of(inputs, at, at + most)) for at in range(0, rows, most)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def chosen_device(name: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise InvalidValue(f"the device '{name}' cannot be used: {reason}. Try cpu.") from None


def _runner_for(folder: Path, device: torch.device, *, is_checked: bool) -> Runner:
    own = folder / SERVING
    graph, weights = record_in(Folder.at(own)).read(), functools.partial(_weights, folder)

    def default() -> Runner:
        if architecture := architecture_in(folder):
            return pretrained_runner(folder, architecture, device)
        if graph is None:
            raise NotServable(f"it has weights, and no graph. {HANDLER_ADVICE}")
        return graph_runner(own, graph, weights(), device, is_checked=is_checked)

    handler = own / HANDLER_FOLDER / HANDLER_FILE
    if handler.exists():
        runner = handler_runner(handler, folder, device, graph, weights, default)
    else:
        runner = default()
    if (folder / "model-2.safetensors").exists() and runner.platform == GRAPH:
        note = (
            "it is the first of the job's models. For another, call paceline.models.register(NAME, "
            "model, example=batch) in the job, or give a --handler."
        )
        runner = dataclasses.replace(runner, notes=[*runner.notes, note])
    headers = (read_header(file)[0] for file in folder.glob("*.safetensors"))
    is_half = any(entry["dtype"].endswith("F16") for each in headers for entry in each.values())
    return dataclasses.replace(runner, is_half=is_half)


def _weights(folder: Path) -> dict[str, torch.Tensor]:
    files = (
        [folder / WEIGHTS_FILE]
        if (folder / WEIGHTS_FILE).exists()
        else folder.glob("*.safetensors")
    )
    return {key: value for file in sorted(files) for key, value in read_safetensors(file)}


@contextlib.contextmanager
def _explained(folder: Path) -> Iterator[None]:
    """Turn an error of the handler or of a library into one that says where it arose."""
    try:
        yield
    except PacelineError as refusal:
        raise NotServable(str(refusal)) from None
    except (Exception, SystemExit) as raised:
        error = (isinstance(raised, Unprepared) and raised.__cause__) or raised
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename.startswith(str(folder.resolve()))]
        name = Path(own[-1].filename).name.replace(HANDLER_FILE, "the handler") if own else ""
        where = f" in line {own[-1].lineno} of {name}" if own else ""
        fix = " Install it. For a pod, add --pip." * isinstance(error, ModuleNotFoundError)
        text = " ".join(str(error).split())[:600].rstrip(".")
        raise NotServable(f"{type(error).__name__}{where}: {text}.{fix}") from error


def write_signature(folder: Path) -> str | None:
    """Check a folder on the CPU. Return what keeps it from being served, if anything."""
    try:
        with _explained(folder):
            signature = examine(_runner_for(folder, torch.device("cpu"), is_checked=False))
    except NotServable as error:
        return str(error)
    signature_in(Folder.at(folder)).write(signature)
    return None


if __name__ == "__main__":
    verdict = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # for what a handler prints
    print(failure := write_signature(Path(sys.argv[1])) or "", file=verdict, flush=True)
    os._exit(bool(failure))  # a handler may have left a thread running
