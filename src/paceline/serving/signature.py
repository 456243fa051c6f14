"""What a model takes and gives, in the terms of the Open Inference Protocol."""

import contextlib
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline.common.console import listed
from paceline.errors import InvalidValue, did_you_mean
from paceline.store.folder import Folder, Format, JsonFile
from paceline.store.graphs import SERVING, Answer

Arrays = dict[str, np.ndarray]

FREE = -1
GRAPH = "pytorch_export"
"""The platform of a captured graph that has no handler around it."""
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}

_FITTING_KINDS = {"b": "b", "u": "iu", "i": "iu", "f": "iuf"}


class BadInput(InvalidValue):
    """The caller's fault, which the server answers with 400."""


@dataclass(frozen=True)
class TensorSpec:
    name: str
    datatype: str
    shape: list[int]
    optional: bool = False
    example: list[int] | None = None
    """A shape that is known to work."""

    def __str__(self) -> str:
        return f"{self.name} {self.datatype} {self.shape}{' (optional)' * self.optional}"

    def takes(self, shape: tuple[int, ...] | list[int]) -> bool:
        return len(shape) == len(self.shape) and all(
            own in (FREE, size) for own, size in zip(self.shape, shape, strict=True)
        )


@dataclass(frozen=True)
class Signature:
    platform: str
    inputs: list[TensorSpec] = field(default_factory=list)
    """Empty if they are unknown. Any are then passed on."""
    outputs: list[TensorSpec] = field(default_factory=list)
    batches: bool = False
    """A row's answer does not depend on its neighbours."""
    doubles_single_row: bool = False
    """The model needs two rows, as after a `squeeze()`."""
    notes: list[str] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    """The outputs of floats for the example, unless they are random. Each load checks them."""

    def datatype_of(self, name: str) -> str | None:
        return next((spec.datatype for spec in self.inputs if spec.name == name), None)

    def check(self, inputs: Mapping[str, np.ndarray]) -> None:
        """Raise BadInput, which names the tensor, unless the model takes these."""
        names = [spec.name for spec in self.inputs]
        if names and (unknown := next((name for name in inputs if name not in names), None)):
            raise BadInput(
                f"the model has no input '{unknown}'.{did_you_mean(unknown, names)} It takes "
                f"{listed([*map(str, self.inputs)], 32)}."
            )
        for spec in self.inputs:
            if (array := inputs.get(spec.name)) is None:
                if not spec.optional:
                    raise BadInput(f"the input '{spec.name}' is missing. Send {spec}.")
            elif DATATYPES[array.dtype] != spec.datatype or not spec.takes(array.shape):
                raise BadInput(
                    f"the input '{spec.name}' is {DATATYPES[array.dtype]} {list(array.shape)}. "
                    f"Send {spec.datatype} {spec.shape}, where {FREE} stands for any size."
                )
            elif not array.size:
                raise BadInput(f"the input '{spec.name}' is empty. Send at least one row.")
        if not inputs:
            raise BadInput("there is no input. Send at least one.")
        if self.batches and len({len(array) for array in inputs.values()}) > 1:
            rows = ", ".join(f"'{name}' has {len(array)}" for name, array in inputs.items())
            raise BadInput(f"the inputs differ in their rows: {rows}. Send as many of each.")

    def refusal_of(self, old: "Signature") -> str | None:
        """Return an input that callers of `old` send and this refuses, or one that they lack."""
        before, now = ({spec.name: spec for spec in each.inputs} for each in (old, self))
        for name, spec in before.items() if now else ():
            own = now.get(name)
            if not own or own.datatype != spec.datatype or not own.takes(spec.shape):
                return f"it does not take {spec}"
        added = (spec for name, spec in now.items() if name not in before and not spec.optional)
        return next((f"it also needs {spec}" for spec in added), None) if before else None


def signature_in(folder: Folder) -> JsonFile[Signature]:
    return JsonFile(folder / SERVING, "signature.json", Format("paceline.signature"), Signature)


def as_array(name: str, values: Any, datatype: str | None = None) -> np.ndarray:
    """Convert nested lists or an array. Nothing is rounded to an integer, or parsed from text."""
    if datatype == "FP32" and isinstance(values, list):  # the usual case, in a quarter of the time
        with contextlib.suppress(struct.error, OverflowError):
            return np.frombuffer(bytearray(struct.pack(f"<{len(values)}f", *values)), "<f4")
    if datatype == "BYTES" or (datatype is None and _is_text(values)):
        array = np.array(values, object)
        if not all(isinstance(item, str | bytes) for item in array.ravel()):
            raise BadInput(f"'{name}' must hold only strings, in rows of the same length.")
        return array
    try:
        array = np.asarray(values) if not _is_text(values) else np.array(None)
    except ValueError:
        raise BadInput(f"the rows of '{name}' differ in length. Pad them.") from None
    is_untyped_float = array.dtype.kind == "f" and not isinstance(values, np.ndarray)
    dtype = DTYPES[datatype] if datatype else DTYPES["FP32"] if is_untyped_float else array.dtype
    if dtype not in DATATYPES or (
        array.size and array.dtype.kind not in _FITTING_KINDS.get(dtype.kind, "")
    ):
        raise BadInput(f"'{name}' holds values that are not {datatype or 'numbers'}.")
    with contextlib.suppress(FloatingPointError), np.errstate(over="raise"):
        converted = array.astype(dtype, copy=False)
        if dtype.kind == "f" or converted is array or np.array_equal(converted, array):
            return converted
    raise BadInput(f"'{name}' holds a number outside the range of {DATATYPES[dtype]}.")


def _is_text(values: Any) -> bool:
    """Return True if any string is among them. NumPy would make every item as long as that."""
    if isinstance(values, np.ndarray):
        return values.dtype.kind in "OSU"
    if not isinstance(values, list | tuple):
        return isinstance(values, str | bytes)
    kinds = set(map(type, values))
    return not kinds <= {float, int} and any(map(_is_text, values))
