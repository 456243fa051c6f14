"""Run a captured graph with a version's weights, and check it against the model's own answers."""

import itertools
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass

from paceline.artifacts.weights import without_wrappers
from paceline.capture.probes import (
    KEY_PREFIX,
    has_single_size,
    made_up_inputs,
    made_up_weight,
    verdicts_on,
)
from paceline.common.console import listed
from paceline.serving.runner import HANDLER_ADVICE, NotServable, Runner, not_captured, to_numpy
from paceline.serving.signature import DATATYPES, FREE, GRAPH, Arrays, BadInput, TensorSpec
from paceline.store.graphs import PROGRAM_FILE, Graph, Probe

_FOR_OTHER_SIZES = "For other sizes, give a --handler FILE with a `load`: see docs/serving.md."


def graph_runner(
    folder: Path,
    graph: Graph,
    weights: Mapping[str, torch.Tensor],
    device: torch.device,
    *,
    is_checked: bool,
) -> Runner:
    if graph.failure:
        raise NotServable(not_captured(graph.failure))
    program = _load(folder / PROGRAM_FILE, graph)
    passed = graph.probes[:1] if is_checked else _passed_probes(program, graph)
    _put_weights(program, weights)
    module = (program if device.type == "cpu" else move_to_device_pass(program, device)).module()
    # Where the graph checks sizes itself, the module's hooks would only cost time.
    forward = module.forward if hasattr(module, "_guards_fn") else module
    names = list(program.call_spec.out_spec.context)
    is_tuple = all(re.fullmatch(r"output_\d+", name) for name in names)
    dtypes = {spec.name: getattr(torch, spec.dtype) for spec in graph.inputs}

    def model(*args: torch.Tensor, **kwargs: torch.Tensor) -> Any:
        given = dict(zip(dtypes, args, strict=False)) | kwargs
        if given.keys() != dtypes.keys() or len(args) > len(dtypes):
            raise TypeError(f"the graph takes {', '.join(dtypes)}, not {', '.join(given)}")
        try:
            outputs = forward([given[name].to(dtype) for name, dtype in dtypes.items()])
        except AssertionError as error:
            shapes = ", ".join(f"'{name}' of {list(given[name].shape)}" for name in dtypes)
            rule = re.sub(r"tensors\[(\d+)\]", lambda m: [*dtypes][int(m[1])], str(error))
            raise BadInput(
                f"the captured graph does not take {shapes} ({rule}). {_FOR_OTHER_SIZES}"
            ) from None
        if is_tuple:
            return tuple(outputs.values())
        return outputs["output"] if names == ["output"] else outputs

    examples = [example_of(graph, probe.shapes) for probe in passed]
    inputs = [
        TensorSpec(
            name, DATATYPES[array.dtype], common_shape([each[name].shape for each in examples])
        )
        for name, array in examples[0].items()
    ]
    notes = [] if is_checked else _notes(graph, passed)
    return Runner(GRAPH, device, model, inputs=inputs, examples=examples, notes=notes)


def example_of(graph: Graph, shapes: list[list[int]]) -> Arrays:
    tensors = zip(graph.inputs, made_up_inputs(graph.inputs, shapes), strict=True)
    return {spec.name: to_numpy(spec.name, tensor) for spec, tensor in tensors}


def common_shape(shapes: list[tuple[int, ...]]) -> list[int]:
    """Return the first shape, with the sizes in which the others differ as free."""
    alike = [shape for shape in shapes if len(shape) == len(shapes[0])]
    return [sizes[0] if len(set(sizes)) == 1 else FREE for sizes in zip(*alike, strict=True)]


def _load(path: Path, graph: Graph) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of torch's own use of its buffers
            return torch.export.load(path)
    except Exception as error:
        raise NotServable(
            f"the graph, of torch {graph.torch}, does not load in torch {torch.__version__}: "
            f"{str(error).strip().partition(chr(10))[0][:200]}. Use the torch that trained it."
        ) from None


def _passed_probes(program: Any, graph: Graph) -> list[Probe]:
    """Return the probes whose sizes the graph takes. It must answer those as the model has."""
    for key, weight in list(program.named_parameters()):
        if weight.is_floating_point():
            made_up = made_up_weight(key, weight.shape, weight.dtype)
            program.state_dict[key] = torch.nn.Parameter(made_up, requires_grad=False)
    verdicts = verdicts_on(program, graph.inputs, graph.probes)
    for probe, verdict in zip(graph.probes, verdicts, strict=True):
        if verdict is False or (verdict is None and probe is graph.probes[0]):
            raise NotServable(
                f"for inputs of the shapes {probe.shapes}, the captured graph answers otherwise "
                f"than the model did. {HANDLER_ADVICE}"
            )
    passed = itertools.compress(graph.probes, verdicts)
    return [probe for probe in passed if not has_single_size(probe, graph.inputs)]


def _notes(graph: Graph, passed: list[Probe]) -> list[str]:
    """Name the sizes that the model takes and the graph does not, and the fixed arguments."""
    notes = {}
    for probe in graph.probes:
        if probe in passed or has_single_size(probe, graph.inputs):
            continue
        for index, spec in enumerate(graph.inputs):
            for axis, (size, other) in enumerate(zip(spec.shape, probe.shapes[index], strict=True)):
                if size != other:
                    is_free = any(each.shapes[index][axis] != size for each in passed)
                    what = f"cannot be {other}" if is_free else f"has frozen at {size}"
                    notes[index, axis] = (
                        f"dimension {axis} of '{spec.name}' {what}, though the model takes "
                        f"{other}. {_FOR_OTHER_SIZES}"
                    )
    fixed = listed([f"{name}={value!r}" for name, value in graph.constants.items()])
    built_in = f"the graph has {fixed} built in, as in the first step. Others need a --handler."
    return [*notes.values(), *[built_in] * bool(fixed)]


def _put_weights(program: Any, weights: Mapping[str, torch.Tensor]) -> None:
    state = program.state_dict
    for key, old in state.items():
        name = without_wrappers(key).removeprefix(KEY_PREFIX)
        if (new := weights.get(name)) is None or new.shape != old.shape:
            raise NotServable(
                f"the weights have no '{name}' of the shape {list(old.shape)}, which the captured "
                f"graph needs. {HANDLER_ADVICE}"
            )
        new = new.to(old.dtype)
        state[key] = torch.nn.Parameter(new, False) if isinstance(old, torch.nn.Parameter) else new
