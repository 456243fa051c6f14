"""Copy state into a form that `torch.load(weights_only=True)` accepts, and back."""

import copy
import io
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from paceline.errors import InvalidType
from paceline.store import shards

_TAG = "__paceline__"
_PLAIN = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size))
_MAPPINGS = (dict, OrderedDict, Counter)
_MOST_BITS = 2000  # torch refuses a longer integer

Keep = Callable[[torch.Tensor], Any]


def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def freeze(value: Any, keep: Keep = on_cpu) -> Any:
    """Return a deep copy, with what `keep` returns in place of each tensor."""
    return _freeze(value, keep, "the checkpoint")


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
        return _Unpickler(io.BytesIO(data)).load()
    array = np.frombuffer(data, dtype=value["dtype"]).reshape(value["shape"]).copy()
    return array[()] if value[_TAG] == "numpy-scalar" else array


class _Unpickler(pickle.Unpickler):
    """Loads tensors onto this rank's GPU, not the one that they were saved from."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != ("torch.storage", "_load_from_bytes"):
            return super().find_class(module, name)
        return lambda data: torch.load(io.BytesIO(data), _on_own_device, weights_only=False)


def _on_own_device(storage: Any, location: str) -> Any:
    return storage.cuda() if location.startswith("cuda") and torch.cuda.is_available() else storage


def mapped(value: Any, change: Callable[[Any, str], Any], path: str = "") -> Any:
    """Return a copy with `change(leaf, path)` for each leaf. A shard's stand-in is a leaf."""
    if type(value) in (list, tuple):
        return type(value)(mapped(item, change, f"{path}/{i}") for i, item in enumerate(value))
    if not isinstance(value, dict) or shards.key_of(value):
        return change(value, path)
    changed = copy.copy(value)  # with a state dict's `_metadata`
    for name, item in value.items():
        changed[name] = mapped(item, change, f"{path}/{name}")
    return changed


def leaves(value: Any) -> dict[str, Any]:
    """Return each leaf by its path."""
    found: dict[str, Any] = {}
    mapped(value, lambda leaf, path: found.setdefault(path, leaf))
    return found


def _freeze(value: Any, keep: Keep, where: str) -> Any:
    kind = type(value)
    if kind in _PLAIN and not (kind is int and value.bit_length() > _MOST_BITS):
        return value
    if isinstance(value, torch.Tensor):
        return keep(value)
    if kind in (list, tuple):
        if _are_small_integers(value):  # such as the 625 of `random`
            return kind(value)
        return kind([_freeze(item, keep, where) for item in value])
    if kind in _MAPPINGS and all(type(key) in _PLAIN for key in value):
        frozen: Any = kind()
        for key, item in value.items():
            frozen[key] = _freeze(item, keep, f"{where}[{key!r}]")
        if hasattr(value, "_metadata"):  # a state_dict's versions of its modules
            frozen._metadata = _freeze(value._metadata, keep, where)
        return frozen
    if kind is bytes:
        return _tagged("bytes", value, keep)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        tagged = _tagged("numpy" if kind is np.ndarray else "numpy-scalar", value.tobytes(), keep)
        return {**tagged, "dtype": value.dtype.str, "shape": value.shape}
    try:
        return _tagged("pickle", pickle.dumps(value), keep)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise InvalidType(
            f"{where} holds a {kind.__name__}, which cannot be saved: {error}. Save tensors, "
            "arrays, numbers, text and containers of them."
        ) from None


def _are_small_integers(values: Any) -> bool:
    return set(map(type, values)) == {int} and max(map(int.bit_length, values)) <= _MOST_BITS


def _tagged(tag: str, data: bytes, keep: Keep) -> dict[str, Any]:
    return {_TAG: tag, "data": keep(torch.from_numpy(np.frombuffer(data, dtype=np.uint8).copy()))}
