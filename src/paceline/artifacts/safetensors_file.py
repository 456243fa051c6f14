"""Write, read and check a safetensors file one tensor at a time.

The library wants all tensors in memory at once, which sharded weights may not fit, and a stock
image lacks it. Tests read these files back with it.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from paceline.errors import InvalidType

_LONGEST_HEADER = 100_000_000  # the format's own limit
_CODES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}


@dataclass(frozen=True)
class LazyTensor:
    dtype: torch.dtype
    shape: tuple[int, ...]
    load: Callable[[], torch.Tensor]


def write_safetensors(path: Path | None, tensors: Mapping[str, LazyTensor]) -> None:
    """Write the tensors. Without a path, only load them, as a collective's other ranks must."""
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))  # aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        dtype, shape = tensors[name].dtype, tensors[name].shape
        if (code := _CODES.get(str(dtype).removeprefix("torch."))) is None:
            raise InvalidType(f"'{name}' is of {dtype}, which safetensors lacks. Convert it first.")
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with (path or Path("/dev/null")).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            tensor = tensors[name].load().detach().to_dense().cpu().resolve_conj()
            if tensor.numel():
                file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Return each tensor's entry and the offset of the data. Raise ValueError for damage."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, _LONGEST_HEADER):
            raise ValueError("its header is cut off")
        header = json.loads(file.read(length))
    try:
        entries = {name: entry for name, entry in header.items() if name != "__metadata__"}
        end = 0
        for entry in sorted(entries.values(), key=lambda entry: entry["data_offsets"]):
            bits = re.search("[0-9]+", entry["dtype"])
            expected = [end, end + math.prod(entry["shape"]) * int(bits[0] if bits else 8) // 8]
            if entry["data_offsets"] != expected:
                raise ValueError("its tensors do not lie where its header says")
            end = expected[1]
    except (AttributeError, KeyError, TypeError):
        raise ValueError("its header does not describe tensors") from None
    if 8 + length + end != size:
        raise ValueError(f"it has {size:,} bytes, and its header says {8 + length + end:,}")
    return entries, 8 + length


def read_safetensors(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor with its name, but for those of a type that torch lacks."""
    dtypes = {code: getattr(torch, name) for name, code in _CODES.items()}
    entries, data = read_header(path)
    with path.open("rb") as file:
        for name, entry in entries.items():
            if entry["dtype"] in dtypes:
                tensor = torch.empty(entry["shape"], dtype=dtypes[entry["dtype"]], device="cpu")
                if tensor.numel():
                    file.seek(data + entry["data_offsets"][0])
                    file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
                yield name, tensor


def first_with_nan(path: Path) -> str | None:
    """Return the name of the first tensor that holds a NaN, if any."""
    tensors = read_safetensors(path)
    return next((k for k, v in tensors if v.is_floating_point() and v.isnan().any()), None)
