"""Measure and move batches of any shape."""

import copy
import functools
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from paceline.errors import InvalidType, InvalidValue
from paceline.training.console import notice_once

TorchData: TypeAlias = dict[str, torch.Tensor] | Sequence[torch.Tensor] | torch.Tensor

_BYTES_SENT_INLINE = 64 * 2**10  # the driver queues these with the kernels


def data_length(data: Any) -> int:
    """Count the rows in a batch, as the length of its first array or tensor."""
    if isinstance(data, np.ndarray | torch.Tensor):
        return len(data)
    if isinstance(data, Mapping | list | tuple):
        if not data:
            raise InvalidValue("an empty batch has no length.")
        first = next(iter(data.values() if isinstance(data, Mapping) else data))
        is_list_of_rows = isinstance(data, list | tuple) and isinstance(first, str | int | float)
        return len(data) if is_list_of_rows else data_length(first)
    raise InvalidType(f"cannot count the rows in a {type(data).__name__}. Define get_batch_length.")


def to_device(data: Any, device: torch.device, warned_types: set[type] | None = None) -> Any:
    """Move the tensors in `data`, keeping the types of its containers."""
    return _moved(data, device, _sent)


def batch_to_device(batch: Any, device: torch.device) -> Any:
    """Move a batch without waiting for the GPU. Nothing may write to the batch afterwards."""
    return _moved(batch, device, _sent_ahead if device.type == "cuda" else _sent)


def _sent(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device)


def _sent_ahead(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy from pinned memory, so that the copy overlaps the kernels of the step before.

    From other memory, the driver would make the host wait for them.
    """
    is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    if not (is_dense and tensor.is_cpu):
        return tensor.to(device, non_blocking=True)
    if tensor.nbytes <= _BYTES_SENT_INLINE:
        return tensor.to(device, non_blocking=True)
    if not tensor.is_pinned():
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    computing, copying = torch.cuda.current_stream(device), _stream_for_copies(device)
    with torch.cuda.stream(copying):
        moved = tensor.to(device, non_blocking=True)
    computing.wait_stream(copying)
    moved.record_stream(computing)
    return moved


@functools.cache
def _stream_for_copies(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _moved(data: Any, device: torch.device, move: Callable[..., torch.Tensor]) -> Any:
    if isinstance(data, torch.Tensor):
        return move(data, device)
    if isinstance(data, np.ndarray) and data.dtype.kind in "biufc":
        return move(torch.from_numpy(data if data.flags.c_contiguous else data.copy()), device)
    if isinstance(data, tuple | list):
        items = [_moved(item, device, move) for item in data]
        if hasattr(data, "_fields"):
            return type(data)(*items)
        return tuple(items) if isinstance(data, tuple) else items
    if callable(getattr(data, "to", None)):
        return data.to(device)
    if isinstance(data, MutableMapping):
        moved = copy.copy(data)
        for key, item in data.items():
            moved[key] = _moved(item, device, move)
        return moved
    is_plain = data is None or isinstance(data, str | bytes | int | float | np.generic | np.ndarray)
    if device.type != "cpu" and not is_plain:
        notice_once(f"a {type(data).__name__} in a batch has no `to` method and stays on the CPU.")
    return data
