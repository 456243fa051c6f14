"""A handler: the user's own `load`, `preprocess`, `postprocess` and `EXAMPLE`, all optional."""

import dataclasses
import importlib
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from paceline.common.python_code import import_from_path
from paceline.errors import did_you_mean
from paceline.serving.graph import example_of
from paceline.serving.runner import NotServable, Runner, to_numpy
from paceline.serving.signature import DATATYPES, FREE, Arrays, TensorSpec, as_array
from paceline.store.graphs import Graph

_FUNCTIONS = ("load", "preprocess", "postprocess")


def handler_runner(
    path: Path,
    folder: Path,
    device: torch.device,
    graph: Graph | None,
    weights: Callable[[], dict[str, torch.Tensor]],
    default: Callable[[], Runner],
) -> Runner:
    """Return the version's `default` runner, with the parts that the handler has in their place."""
    with import_from_path(path.parent):  # so that two versions' modules stay apart
        module = importlib.import_module(path.stem)
        if not any(hasattr(module, name) for name in _FUNCTIONS):
            guesses = "".join(did_you_mean(name, _FUNCTIONS) for name in vars(module))
            raise NotServable(f"the handler has none of {', '.join(_FUNCTIONS)}.{guesses}")
        model = _load(module.load, folder, device, weights) if hasattr(module, "load") else None
    runner = default() if model is None else Runner("handler", device, model)
    own = {name: getattr(module, name) for name in _FUNCTIONS[1:] if hasattr(module, name)}
    example = _example(module)
    if not example and model is not None and "preprocess" not in own and graph and graph.inputs:
        example = example_of(graph, [spec.shape for spec in graph.inputs])
    if example and (model is not None or "preprocess" in own):
        inputs = [TensorSpec(k, DATATYPES[v.dtype], [FREE] * v.ndim) for k, v in example.items()]
        own |= {"inputs": inputs, "examples": [example]}
    elif "preprocess" in own:
        own |= {"inputs": [], "examples": []}
    return dataclasses.replace(runner, platform="handler", **own)


def _load(
    load: Callable[..., Any],
    folder: Path,
    device: torch.device,
    weights: Callable[[], dict[str, torch.Tensor]],
) -> Callable[..., Any]:
    offered: dict[str, Callable[[], Any]]
    offered = {"weights": weights, "folder": lambda: folder, "device": lambda: device}
    parameters = inspect.signature(load).parameters
    if unknown := [k for k, p in parameters.items() if k not in offered and p.default is p.empty]:
        raise NotServable(
            f"the handler's load takes '{unknown[0]}'. It may take weights, folder and device."
        )
    model = load(**{name: make() for name, make in offered.items() if name in parameters})
    if not callable(model):
        raise NotServable(f"the handler's load returns {type(model).__name__}. Return the model.")
    if isinstance(model, torch.nn.Module):
        if not parameters.keys() & {"weights", "folder"}:
            model.load_state_dict(weights())
        model.to(device).eval()
    return model  # type: ignore[no-any-return]


def _example(module: ModuleType) -> Arrays:
    given = getattr(module, "EXAMPLE", {})
    if not isinstance(given, Mapping):
        raise NotServable("the handler's EXAMPLE is no dict. Write {'NAME': [row, row]}.")
    return {
        name: to_numpy(name, rows) if isinstance(rows, torch.Tensor) else as_array(name, rows)
        for name, rows in given.items()
    }
