"""Copy state into a form that `torch.load(weights_only=True)` accepts, and back."""

import pickle
from collections import Counter, OrderedDict
from typing import Any

import numpy as np
import torch

from paceline.errors import InvalidType
from paceline.pytorch.checkpoint.copies import Copies

_TAG = "__paceline__"
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)
_MAPPINGS = (dict, OrderedDict, Counter)


def freeze(value: Any, copies: Copies | None = None) -> Any:
    """A deep copy on the CPU. Training may go on while it is written."""
    copies = copies or Copies()
    with copies.making():
        return _freeze(value, copies, "the checkpoint")


def thaw(value: Any) -> Any:
    """Undo `freeze`. Objects that torch does not know are unpickled, so trust the source."""
    if type(value) in (list, tuple):
        return type(value)(thaw(item) for item in value)
    if type(value) not in _MAPPINGS:
        return value
    if _TAG not in value:
        for key, item in value.items():
            value[key] = thaw(item)
        return value
    data = value["data"].numpy().tobytes()
    if value[_TAG] == "bytes":
        return data
    if value[_TAG] == "pickle":
        return pickle.loads(data)
    array = np.frombuffer(data, dtype=value["dtype"]).reshape(value["shape"]).copy()
    return array[()] if value[_TAG] == "numpy-scalar" else array


def _freeze(value: Any, tensors: Copies, where: str) -> Any:
    kind = type(value)
    if kind in _PLAIN and not (kind is int and value.bit_length() > 2000):
        return value
    if isinstance(value, torch.Tensor):
        return tensors.of(value)
    if kind in (list, tuple):
        return kind(_freeze(item, tensors, where) for item in value)
    if kind in _MAPPINGS and all(type(key) in _PLAIN for key in value):
        frozen: Any = kind()
        for key, item in value.items():
            frozen[key] = _freeze(item, tensors, f"{where}[{key!r}]")
        if hasattr(value, "_metadata"):  # a state_dict's versions of its modules
            frozen._metadata = _freeze(value._metadata, tensors, where)
        return frozen
    if kind is bytes:
        return _tagged("bytes", value)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        tag = "numpy" if kind is np.ndarray else "numpy-scalar"
        return {**_tagged(tag, value.tobytes()), "dtype": value.dtype.str, "shape": value.shape}
    try:
        return _tagged("pickle", pickle.dumps(value))
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise InvalidType(
            f"{where} holds a {kind.__name__}, which cannot be saved: {error}. Save tensors, "
            "arrays, numbers, text and containers of them."
        ) from None


def _tagged(tag: str, data: bytes) -> dict[str, Any]:
    return {_TAG: tag, "data": torch.from_numpy(np.frombuffer(data, dtype=np.uint8).copy())}
