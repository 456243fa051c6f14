"""Export a model, and ask it for answers at other sizes. This ruins it, so it runs in a fork."""

import contextlib
import dataclasses
import inspect
import itertools
import math
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental import _config as symbolic_shapes
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from paceline.capture import attributes
from paceline.capture.calls import Call, Opaque
from paceline.capture.probes import (
    answer_of,
    has_single_size,
    made_up_inputs,
    made_up_weight,
    named_outputs,
    verdicts_on,
)
from paceline.common.seeds import seed_host
from paceline.store.graphs import PROGRAM_FILE, Graph, InputSpec, Probe

_LABELS = re.compile(r"y|(\w+_)?(label|target)s?")
_MODE = re.compile(r"(is_)?train(ing)?")
_ROWS, _OTHER_ROWS = 3, (1, 8)  # with one row, export would take that size for a constant
_MOST_INPUTS = 32
_INTERNAL = re.compile(r"/paceline/capture/|/torch/(?!nn/(utils|modules/(?!module)))|^<")
_ADVICE = {
    "data-dependent": "it branches on the values in a tensor, or takes a size from them",
    r"\.numpy\(\)": "it hands a tensor to NumPy",
}

Shapes = list[list[int]]


class NotCapturable(Exception):
    """Its text says why."""


class _Served(torch.nn.Module):
    """The model as it is served: a list of tensors in, and a dict of tensors out."""

    def __init__(self, model: torch.nn.Module, call: Call, left_out: Sequence[str] = ()) -> None:
        super().__init__()
        self.model, self._call, self.left_out = model, call, left_out
        self._signature = inspect.signature(model.get_submodule(call.part).forward)
        given = self._signature.bind(*call.args, **call.kwargs).arguments
        given = _for_serving(given, self._signature)
        self.constants = {
            k: v for k, v in given.items() if isinstance(v, bool | str) and not _MODE.fullmatch(k)
        }
        self.keys = [key for v in given.values() if isinstance(v, dict) for key in v]
        for name, value in given.items():
            if isinstance(value, dict):
                given[name] = {k: v for k, v in value.items() if k not in left_out}
        leaves, self._tree = pytree.tree_flatten_with_path(dict(given))
        self._leaves = [leaf for _, leaf in leaves]
        self.inputs: list[InputSpec] = []
        for path, leaf in leaves:
            words = [str(step).strip("[].'") for step in path]
            if isinstance(leaf, Opaque):
                raise NotCapturable(f"its argument {words[0]} is a {leaf.kind}, and no tensor")
            if isinstance(leaf, InputSpec):
                is_only_dict = len(given) == 1 and isinstance(given[words[0]], dict)
                self.inputs.append(dataclasses.replace(leaf, name=".".join(words[is_only_dict:])))
        if not 0 < len(self.inputs) <= _MOST_INPUTS:
            raise NotCapturable(f"its call has {len(self.inputs)} tensors, not 1 to {_MOST_INPUTS}")

    def forward(self, tensors: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        own = iter(tensors)
        leaves = [next(own) if isinstance(leaf, InputSpec) else leaf for leaf in self._leaves]
        bound = inspect.BoundArguments(self._signature, pytree.tree_unflatten(leaves, self._tree))
        with _OnCpu():
            result = self.model.get_submodule(self._call.part)(*bound.args, **bound.kwargs)
        outputs = {k: v for k, v in named_outputs(result).items() if isinstance(v, torch.Tensor)}
        if not outputs:
            raise NotCapturable(f"it returns a {type(result).__name__}, and no tensor")
        return outputs

    def probe(self, shapes: Shapes) -> Probe:
        seed_host(0)
        outputs = self(made_up_inputs(self.inputs, shapes))
        return Probe(shapes, [answer_of(output) for output in outputs.values()])


def _for_serving(given: Mapping[str, Any], signature: inspect.Signature) -> dict[str, Any]:
    """Drop labels and defaults. A number becomes an input, since the next step may have another."""
    kept: dict[str, Any] = {}
    for name, value in given.items():
        default = signature.parameters[name].default
        is_default = type(value) is type(default) and value == default
        if _MODE.fullmatch(name) and isinstance(value, bool):
            kept[name] = False
        elif type(value) in (int, float) and not is_default:
            dtype = "float32" if isinstance(value, float) else "int64"
            kept[name] = InputSpec("", dtype, [], math.floor(value), math.ceil(value))
        elif default is inspect.Parameter.empty or not (is_default or _LABELS.fullmatch(name)):
            kept[name] = value
    return kept


class _OnCpu(TorchFunctionMode):
    """Keeps on the CPU what a forward would make on its GPU, which a fork cannot use."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        kwargs = dict(kwargs or {})
        if kwargs.get("device") is not None:
            kwargs["device"] = "cpu"
        if func is torch.Tensor.to and args[1:] and type(args[1]) in (str, int, torch.device):
            args = (args[0], "cpu", *args[2:])
        return func(*args, **kwargs)


def export(
    model: torch.nn.Module, calls: Sequence[Call], copies: Mapping[int, torch.Tensor], folder: Path
) -> tuple[Graph, set[str]]:
    """Write the program, without weights. Return its record, and the attributes that it has read.

    `copies` has the model's other tensors on the CPU, by id.
    """
    graph = Graph(str(torch.__version__))
    try:
        originals = _prepare(model, copies)  # noqa: F841 - freeing them would call the GPU's driver
        with torch.no_grad():
            for shrinks in (True, False):
                served = _first_that_works(model, calls, shrinks)
                graph = dataclasses.replace(graph, inputs=served.inputs, constants=served.constants)
                shapes = [spec.shape for spec in served.inputs]
                with attributes.reading() as read:
                    first = served.probe(shapes)
                if repr(served.probe(shapes)) != repr(first):
                    raise NotCapturable("it keeps a state from one call to the next")
                probes = [first, *_other_probes(served, shapes)]
                program, refused = _best_program(served, probes)
                # A size that freezes, as the length of a plain LSTM, must be the real one.
                if _resized(shapes, 0, _ROWS, _OTHER_ROWS[-1]) not in refused:
                    break
            _save_without_weights(program, folder / PROGRAM_FILE)
    except Exception as error:
        return dataclasses.replace(graph, failure=_reason(error)), {attributes.STRUCTURE}
    return dataclasses.replace(graph, probes=probes), read


def _prepare(model: torch.nn.Module, copies: Mapping[int, torch.Tensor]) -> list[Any]:
    """Make it a plain model on the CPU in eval mode, with made-up weights. Return the real ones."""
    originals = [dict(each) for module in model.modules() for each in _holders(module)]
    weights = {
        id(p): torch.nn.Parameter(
            made_up_weight(key, p.shape, p.dtype) if p.is_floating_point() else copies[id(p)],
            requires_grad=False,
        )
        for key, p in model.named_parameters()
    }
    replaced = {**copies, **weights}
    for module in model.modules():
        for holder in _holders(module):
            for name, value in holder.items():
                if type(value) in (list, tuple) and any(id(item) in replaced for item in value):
                    holder[name] = type(value)(replaced.get(id(item), item) for item in value)
                elif id(value) in replaced:
                    holder[name] = replaced[id(value)]
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                if str(getattr(hook, "__module__", "")).startswith("torch.distributed"):  # FSDP's
                    del hooks[key]
        module._compiled_call_impl = None
        home = type(module).__module__
        if not home.startswith("torch.") and home in sys.modules:
            vars(sys.modules[home]).setdefault("len", _symbolic_len)
    # Its answer is only a hint for speed, and comes from a mask's values.
    torch.nn.modules.transformer._detect_is_causal_mask = lambda mask, is_causal=None, size=None: (
        bool(is_causal)
    )
    torch.compiler.set_stance("force_eager")
    model.eval()
    return originals


def _holders(module: torch.nn.Module) -> list[dict[str, Any]]:
    return [vars(module), module._parameters, module._buffers]


def _symbolic_len(value: Any) -> Any:
    """`len(x)` must give a plain int, and would freeze the size of the batch."""
    return value.size(0) if isinstance(value, torch.Tensor) and value.ndim else len(value)


def _first_that_works(model: torch.nn.Module, calls: Sequence[Call], shrinks: bool) -> _Served:
    errors: list[Exception] = []
    for call in calls:
        try:
            served = _with_working_inputs(_Served(model, call), shrinks)
        except Exception as error:
            errors.append(error)
            continue
        for key in served.keys:  # a batch often has its labels too
            with contextlib.suppress(Exception):
                fewer = _with_working_inputs(_Served(model, call, [*served.left_out, key]), shrinks)
                if _LABELS.fullmatch(str(key)) or _is_unused(served, fewer):
                    served = fewer
        return served
    raise errors[0] if errors else NotCapturable("its first step did not call it")


def _is_unused(served: _Served, fewer: _Served) -> bool:
    tensors = made_up_inputs(served.inputs, [spec.shape for spec in served.inputs])
    named = dict(zip((spec.name for spec in served.inputs), tensors, strict=True))
    without, whole = fewer([named[spec.name] for spec in fewer.inputs]), served(tensors)
    return whole.keys() == without.keys() and all(whole[k].equal(without[k]) for k in whole)


def _with_working_inputs(served: _Served, shrinks: bool) -> _Served:
    """Find few rows, and a range of whole numbers, that the model takes."""
    real, errors = served.inputs, []
    shapes = [spec.shape for spec in real]
    few = _resized(shapes, 0, next((shape[0] for shape in shapes if shape), 0), _ROWS)
    for sizes, span in itertools.product([few] * shrinks + [shapes], (None, 1, 0)):
        served.inputs = [
            dataclasses.replace(spec, shape=shape, high=_high(spec, span))
            for spec, shape in zip(real, sizes, strict=True)
        ]
        try:
            served.probe(sizes)
        except Exception as error:
            errors.append(error)
        else:
            return served
    raise errors[0]


def _high(spec: InputSpec, span: int | None) -> int:
    """Columns of categories each have their own range, and only the lowest values fit all."""
    return spec.high if span is None or "float" in spec.dtype else min(spec.high, spec.low + span)


def _resized(shapes: Shapes, axis: int | None, old: int, new: int) -> Shapes:
    return [
        [new if size == old and axis in (None, index) else size for index, size in enumerate(shape)]
        for shape in shapes
    ]


def _best_program(served: _Served, probes: list[Probe]) -> tuple[Any, list[Shapes]]:
    """Return it with the shapes that it refuses.

    A size that freezes, as at a language model's longest, may stay free in a warier export.
    """
    shapes = probes[0].shapes
    free = [dict.fromkeys(range(len(shape)), torch.export.Dim.AUTO) for shape in shapes]

    def attempt() -> tuple[bool, list[Shapes], Any]:
        tensors = made_up_inputs(served.inputs, shapes)
        program = torch.export.export(served, (tensors,), dynamic_shapes=(free,), strict=False)
        verdicts = verdicts_on(program, served.inputs, probes)
        refused = [
            probe.shapes
            for probe, verdict in zip(probes, verdicts, strict=True)
            if verdict is None and not has_single_size(probe, served.inputs)
        ]
        return False in verdicts, refused, program

    best = attempt()
    if best[0] or best[1]:
        # torch 2.6 lacks this switch.
        with contextlib.suppress(Exception), symbolic_shapes.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            best = min(best, attempt(), key=lambda each: (each[0], len(each[1])))
    return best[2], best[1]


def _save_without_weights(program: Any, path: Path) -> None:
    for key, weight in list(program.named_parameters()):
        if weight.is_floating_point():
            nothing = torch.zeros((), dtype=weight.dtype).expand(weight.shape)
            program.state_dict[key] = torch.nn.Parameter(nothing, requires_grad=False)
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # with the script's paths and lines
    torch.export.save(program, path)


def _other_probes(served: _Served, shapes: Shapes) -> Iterator[Probe]:
    """Change one size at a time, in all the inputs that share it."""
    tried = [shapes]
    for axis, size in dict.fromkeys(pair for shape in shapes for pair in enumerate(shape)):
        for other in (
            _OTHER_ROWS if (axis, size) == (0, _ROWS) else (1, size // 2, size // 2 + 1, 2 * size)
        ):
            for resized in (_resized(shapes, where, size, other) for where in (axis, None)):
                if other and resized not in tried:
                    tried.append(resized)
                    with contextlib.suppress(Exception):
                        yield served.probe(resized)
                        break


def _reason(error: Exception) -> str:
    if isinstance(error, NotCapturable):
        return str(error)
    text = (str(error).strip() or "no message").splitlines()[0]
    advice = (words for pattern, words in _ADVICE.items() if re.search(pattern, text))
    frames = [
        f"{frame.name} ({Path(frame.filename).name}:{frame.lineno})"
        for frame in traceback.extract_tb(error.__traceback__)
        if not _INTERNAL.search(frame.filename)
    ]
    what = next(advice, f"{type(error).__name__}: {text[:300].rstrip('.')}")
    return f"{what}, in {frames[-1]}" if frames else what
