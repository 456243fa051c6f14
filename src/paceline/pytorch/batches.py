"""Measure and move batches of any shape."""

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from paceline.core.notices import notice_once
from paceline.errors import InvalidType, InvalidValue

TorchData: TypeAlias = dict[str, torch.Tensor] | Sequence[torch.Tensor] | torch.Tensor


def data_length(data: Any) -> int:
    """The rows in a batch: the length of its first array or tensor."""
    if isinstance(data, np.ndarray | torch.Tensor):
        return len(data)
    if isinstance(data, Mapping | list | tuple):
        if not data:
            raise InvalidValue("an empty batch has no length.")
        first = next(iter(data.values() if isinstance(data, Mapping) else data))
        is_list_of_rows = isinstance(data, list | tuple) and isinstance(first, str | int | float)
        return len(data) if is_list_of_rows else data_length(first)
    raise InvalidType(
        f"cannot count the rows in a {type(data).__name__}. Define get_batch_length in the trial."
    )


def to_device(data: Any, device: torch.device, warned_types: set[type] | None = None) -> Any:
    """Move the tensors in `data`, keeping the types of its containers."""
    if isinstance(data, torch.Tensor):
        return data.to(device)
    if isinstance(data, np.ndarray) and data.dtype.kind in "biufc":
        return torch.from_numpy(data if data.flags.c_contiguous else data.copy()).to(device)
    if isinstance(data, tuple | list):
        items = [to_device(item, device) for item in data]
        if hasattr(data, "_fields"):
            return type(data)(*items)
        return tuple(items) if isinstance(data, tuple) else items
    if callable(getattr(data, "to", None)):
        return data.to(device)
    if isinstance(data, MutableMapping):
        moved = copy.copy(data)
        for key, item in data.items():
            moved[key] = to_device(item, device)
        return moved
    is_plain = data is None or isinstance(data, str | bytes | int | float | np.generic | np.ndarray)
    if device.type != "cpu" and not is_plain:
        notice_once(f"a {type(data).__name__} in a batch has no `to` method and stays on the CPU.")
    return data
