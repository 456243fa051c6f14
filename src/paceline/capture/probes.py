"""Made-up inputs and weights, and the comparison of answers. They are the same in every process."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from paceline.store.graphs import Answer, InputSpec, Probe

KEY_PREFIX = "model."
"""What the graph's keys have before those of the weights."""

_VALUES_KEPT = 64
_BLOCK = 65_537  # a prime, so that a weight's rows differ where its values repeat


def made_up_inputs(
    specs: Sequence[InputSpec], shapes: Sequence[Sequence[int]]
) -> list[torch.Tensor]:
    random, tensors = np.random.RandomState(0), []  # whose streams NumPy has frozen
    for spec, shape in zip(specs, shapes, strict=True):
        dtype = getattr(torch, spec.dtype)
        values = (
            random.uniform(spec.low, spec.high, tuple(shape))
            if dtype.is_floating_point
            else random.randint(spec.low, spec.high + 1, tuple(shape), np.int64)
        )
        tensors.append(torch.as_tensor(values).to(dtype))
    return tensors


def made_up_weight(key: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return values of the scale at which a deep network's answers still depend on its inputs.

    The shape seeds them, so that tied weights are the same under each of their keys.
    """
    count = math.prod(shape)
    noise = np.random.RandomState([0, *shape]).standard_normal(min(count, _BLOCK))
    if len(shape) > 1:
        noise /= math.sqrt(max(math.prod(shape[1:]), 1))
    else:
        noise = noise / 10 + ("bias" not in key.rpartition(".")[2])
    block = torch.from_numpy(noise).to(dtype)
    return block.repeat(-(-count // _BLOCK))[:count].view(tuple(shape))


def named_outputs(value: Any, name: str = "") -> dict[str, Any]:
    """Flatten what a model returns. A list of plain values stays one output."""
    if isinstance(value, torch.Tensor):
        return {name or "output": value}
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = vars(value)
    if hasattr(value, "_asdict"):
        value = value._asdict()
    parts: dict[str, Any]
    if isinstance(value, Mapping):
        parts = {f"{name}.{key}" if name else str(key): item for key, item in value.items()}
    elif isinstance(value, tuple) or (
        isinstance(value, list) and any(isinstance(item, torch.Tensor) for item in value)
    ):
        present = [item for item in value if item is not None]
        if len(present) == 1:
            return named_outputs(present[0], name)
        parts = {f"{name or 'output'}_{index}": item for index, item in enumerate(value)}
    else:
        return {} if value is None else {name or "output": value}
    return {k: v for key, item in parts.items() for k, v in named_outputs(item, key).items()}


def answer_of(output: Any) -> Answer:
    flat = torch.as_tensor(output).detach().reshape(-1)
    count = min(len(flat), _VALUES_KEPT)
    places = torch.arange(count, device=flat.device) * (len(flat) - 1) // max(count - 1, 1)
    return Answer(list(output.shape), [float(f"{value:.6g}") for value in flat[places].tolist()])


def verdicts_on(
    program: Any, specs: Sequence[InputSpec], probes: Sequence[Probe]
) -> list[bool | None]:
    """Say whether an exported program answers each probe as the model did. None if it refuses."""
    is_half = any(each.dtype in (torch.half, torch.bfloat16) for each in program.parameters())
    module = program.module()

    def verdict(probe: Probe) -> bool | None:
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                outputs = module(made_up_inputs(specs, probe.shapes))
        except (AssertionError, RuntimeError, ValueError, IndexError):
            return None
        found = [answer_of(output) for output in outputs.values()]
        return [each.shape for each in found] == [each.shape for each in probe.answers] and all(
            are_close(own.values, other.values, 0.05 if is_half else 1e-3)
            for own, other in zip(probe.answers, found, strict=True)
        )

    return [*map(verdict, probes)]


def has_single_size(probe: Probe, specs: Sequence[InputSpec]) -> bool:
    """Return True if it has made a size 1, which a model may take only by broadcasting."""
    sizes = (
        zip(spec.shape, shape, strict=True) for spec, shape in zip(specs, probe.shapes, strict=True)
    )
    return any(new == 1 != old for pairs in sizes for old, new in pairs)


def are_close(expected: Any, found: Any, tolerance: float) -> bool:
    """Compare arrays of numbers, within a share of the largest finite one."""
    expected, found = np.asarray(expected, np.float64), np.asarray(found, np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0.0)
    return expected.shape == found.shape and bool(
        np.allclose(expected, found, rtol=0, atol=tolerance * scale + 1e-7, equal_nan=True)
    )
