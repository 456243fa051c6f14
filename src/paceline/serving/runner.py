"""A model between its preprocessing and its postprocessing, whatever it was built from."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from paceline.capture.probes import named_outputs
from paceline.errors import UsageError
from paceline.serving.signature import Arrays, TensorSpec, as_array

HANDLER_ADVICE = "Give `register` or `serve` a --handler FILE that builds it: see docs/serving.md."


class NotServable(UsageError):
    """A version cannot be loaded, or fails its check."""


class Unprepared(ValueError):
    """The preprocessing has failed, which is put down to the inputs."""


def not_captured(reason: str) -> str:
    return f"the model's graph could not be captured: {reason}. {HANDLER_ADVICE}"


def as_they_are(inputs: Arrays) -> Any:
    return next(iter(inputs.values())) if len(inputs) == 1 else inputs


@dataclass(frozen=True)
class Runner:
    platform: str
    device: torch.device
    model: Callable[..., Any]
    preprocess: Callable[[Arrays], Any] = as_they_are
    postprocess: Callable[[Any], Any] = lambda outputs: outputs
    inputs: list[TensorSpec] = field(default_factory=list)
    examples: list[Arrays] = field(default_factory=list)
    """The first is for the check. Any others have other sizes."""
    notes: list[str] = field(default_factory=list)
    is_half: bool = False
    """Its weights have 16 bits, so its answers vary more with the size of a batch."""

    def run(self, inputs: Arrays) -> Arrays:
        with torch.inference_mode():
            return self.finish(self.forward(inputs))

    def forward(self, inputs: Arrays) -> Any:
        try:
            prepared = self.preprocess(inputs)
        except Exception as error:
            names = ", ".join(f"'{name}'" for name in inputs)
            raise Unprepared(
                f"preprocessing {names} raises {type(error).__name__}: {error}"
            ) from error
        given = self._on_device(prepared)
        with IndexGuard() if self.device.type == "cuda" else contextlib.nullcontext():
            if isinstance(given, Mapping):
                return self.model(**given)
            return self.model(*given) if isinstance(given, tuple) else self.model(given)

    def finish(self, raw: Any) -> Arrays:
        return {k: to_numpy(k, v) for k, v in named_outputs(self.postprocess(raw)).items()}

    def _on_device(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            # A copy, since a model may write to its input, and a failed batch is tried again.
            value = torch.from_numpy(value.copy())
        if isinstance(value, torch.Tensor):
            return value.to(self.device)
        if isinstance(value, Mapping):
            return {key: self._on_device(item) for key, item in value.items()}
        return type(value)(map(self._on_device, value)) if type(value) in (list, tuple) else value


def to_numpy(name: str, value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):  # a copy, since the model may use its memory again
        dtype = torch.float32 if value.dtype is torch.bfloat16 else value.dtype
        return value.detach().to("cpu", dtype, copy=True).numpy()
    try:
        return as_array(name, value)
    except UsageError as error:
        raise TypeError(f"an output must be a tensor, an array or strings, but {error}") from None


class IndexGuard(TorchFunctionMode):
    """Refuses an index outside an embedding. On a GPU, that would fail every later request too."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "").startswith("embedding") and len(args) > 1:
            table, indices = args[:2] if args[0].is_floating_point() else args[1::-1]
            if ((indices < 0) | (indices >= len(table))).any():
                raise IndexError(f"an index lies outside an embedding of {len(table)} rows")
        return func(*args, **(kwargs or {}))
