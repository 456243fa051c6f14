"""What each kind of object holds, how to tell that it has changed, and how to set it."""

import collections
import contextlib
import enum
import itertools
import operator
import pickle
import random
import types
import zlib
from collections.abc import Container, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

from paceline.common.python_code import is_the_scripts
from paceline.common.tensor_files import is_sharded
from paceline.training.checkpoint.frozen import checksums, has_checksum
from paceline.training.checkpoint.optimizers import is_partitioned, is_scheduler, load_in_place
from paceline.training.checkpoint.tracking.scopes import Variables
from paceline.training.data.fingerprints import digest
from paceline.training.parallel import ParallelModel
from paceline.training.random_state import GENERATORS, set_state_of, state_of

MISSING = object()
"""Stands for a value that is not there, or cannot be loaded."""
DELETED = "__paceline_deleted__"
DATA = (data.Dataset, data.DataLoader)

_SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes))
_SEQUENCES = (list, collections.deque, set)
_MODULE_TABLES = ("_buffers", "_parameters", "_modules")
_OF_ANY_MODULE = frozenset(vars(torch.nn.Module())) - {"training"}
_HOOKS = (
    *("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"),
    "_post_accumulate_grad_hooks",
)
_MOST_BYTES_SUMMED = 2**22
_MOST_ITEMS, _MOST_RECORDS, _MOST_ROWS_READ = 1000, 100, 2**15
_COST_OF_A_TENSOR = 2**13


class Kind(enum.Enum):
    TABLE = enum.auto()
    """Named values, each saved by itself: variables, attributes, or a dict of settings."""
    CONTAINER = enum.auto()
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    GENERATOR = enum.auto()
    STEPPER = enum.auto()
    """An optimizer, a scheduler or a loss scaler, which goes by its state dict."""
    CONSTANT = enum.auto()
    """It cannot change, as a tuple, or is another library's business."""


def is_scalar(value: object) -> bool:
    return type(value) in _SCALARS or issubclass(type(value), np.generic | enum.Enum)


def kind_of(thing: Any) -> Kind:
    kind = type(thing)  # not isinstance, which runs the code of proxies
    if issubclass(kind, torch.Tensor):
        return Kind.TENSOR if has_checksum(thing) else Kind.CONSTANT
    if issubclass(kind, np.ndarray):
        is_plain = kind is np.ndarray and thing.dtype.kind != "O" and thing.flags.writeable
        return Kind.ARRAY if is_plain else Kind.CONSTANT
    if issubclass(kind, GENERATORS):
        return Kind.CONSTANT if kind is random.SystemRandom else Kind.GENERATOR
    if issubclass(kind, dict):
        is_record = 0 < len(thing) <= _MOST_ITEMS and all(type(key) is str for key in thing)
        return Kind.TABLE if is_record else Kind.CONTAINER
    if issubclass(kind, _SEQUENCES):
        return Kind.CONTAINER
    if issubclass(kind, type):
        return Kind.TABLE if is_the_scripts(thing.__module__) else Kind.CONSTANT
    if kind is Variables:
        return Kind.TABLE
    if kind.__module__.startswith("paceline.") and kind is not ParallelModel:
        return Kind.CONSTANT
    if issubclass(kind, torch.optim.Optimizer | torch.amp.GradScaler) or is_scheduler(thing):
        return Kind.CONSTANT if is_partitioned(thing) else Kind.STEPPER
    return Kind.TABLE if holds_state(kind) else Kind.CONSTANT


def holds_state(kind: Any) -> bool:
    """Return True for modules, data, what has a state dict, and the script's own classes."""
    if issubclass(kind, torch.jit.ScriptModule | torch.optim.Optimizer | tuple | enum.Enum):
        return False
    if issubclass(kind, (torch.nn.Module, data.Sampler, *DATA)):
        return True
    is_namespace = kind.__name__ in ("Namespace", "SimpleNamespace")
    return is_namespace or is_the_scripts(kind.__module__) or hasattr(kind, "load_state_dict")


def table_of(thing: Any) -> dict[str, Any]:
    if isinstance(thing, Variables):
        values = thing.read()
        return {name: values[name] for name in sorted(thing.live & values.keys())}
    if isinstance(thing, dict):
        return dict(thing)
    if isinstance(thing, DistributedDataParallel):  # as in a copy of a wrapped model
        return {"module": thing.module}
    held = dict(getattr(thing, "__dict__", ()))
    if isinstance(thing, type):
        return {k: v for k, v in held.items() if k[0] != "_" and not hasattr(type(v), "__get__")}
    held |= {k: getattr(thing, k) for k in getattr(thing, "__slots__", ()) if hasattr(thing, k)}
    is_torchs = type(thing).__module__.startswith("torch.")  # whose private parts it keeps itself
    table = {k: v for k, v in held.items() if not (is_torchs and k[0] == "_")}
    if isinstance(thing, torch.nn.Module):
        table = {k: v for k, v in table.items() if k not in _OF_ANY_MODULE}
        table |= held["_buffers"] | held["_modules"]
        # FSDP swaps a module's parameters in and out.
        if not any(map(is_sharded, held["_parameters"].values())):
            table |= held["_parameters"]
    return table


def assign(thing: Any, key: str, value: object) -> None:
    is_submodule = isinstance(thing, torch.nn.Module) and isinstance(value, torch.nn.Module)
    has_no_dict = isinstance(thing, type) or key in getattr(type(thing), "__slots__", ())
    if isinstance(thing, Variables):
        thing.write(key, value)
    elif type(value) is str and value == DELETED:
        with contextlib.suppress(AttributeError):
            delattr(thing, key) if has_no_dict else _holder(thing, key).pop(key, None)
    elif is_submodule or has_no_dict:
        setattr(thing, key, value)
    else:
        _holder(thing, key)[key] = value


def _holder(thing: Any, key: str) -> dict[str, Any]:
    if isinstance(thing, dict):
        return thing
    names = _MODULE_TABLES if isinstance(thing, torch.nn.Module) else ()
    held: dict[str, Any] = vars(thing)
    return next((held[name] for name in names if key in held[name]), held)


def items_of(container: Any) -> list[Any]:
    """Return a container's items. Those of a dict are its keys, followed by its values."""
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def parts_of(thing: Any) -> Iterable[tuple[object, Any]]:
    """Return a short container's items, each with a key that is the same in every process."""
    is_ordered = issubclass(type(thing), list | tuple | dict | collections.deque)
    return enumerate(items_of(thing)) if is_ordered and not holds_rows(thing) else ()


def holds_rows(container: Any) -> bool:
    """Return True for what is long enough to be data, whose items are not looked into."""
    if len(container) <= _MOST_RECORDS or isinstance(container, dict | set):
        return len(container) > _MOST_ITEMS
    first = container[0]
    is_nested = type(first) is list and len(first) > 0 and not is_scalar(first[0])
    return len(container) > _MOST_ITEMS or is_nested or type(first) in (dict, tuple)


def summary_of(thing: Any, kind: Kind) -> Any:
    """Return what `differs` compares with later."""
    if kind is Kind.TABLE:
        return table_of(thing)
    if kind is Kind.CONTAINER:
        return items_of(thing)
    if kind is Kind.TENSOR:  # a write through `.data` leaves the version as it is
        is_small = thing.nbytes <= _MOST_BYTES_SUMMED
        bits = checksums({"": thing}) if is_small else digest(thing, reads_gpu=True)
        return 0 if thing.is_inference() else thing._version, thing.requires_grad, bits
    if kind is Kind.ARRAY:
        return zlib.crc32(
            (thing if thing.nbytes <= _MOST_BYTES_SUMMED else _in_each_row(thing)).tobytes()
        )
    if kind is Kind.STEPPER:  # an optimizer that has state is always saved
        is_optimizer = isinstance(thing, torch.optim.Optimizer)
        return object() if is_optimizer and thing.state else digest(thing.state_dict())
    return pickle.dumps(state_of(thing)) if kind is Kind.GENERATOR else None


def _in_each_row(array: Any) -> Any:
    """Return a few values of each row, which show that one has been written, as in a buffer."""
    rows = array[:: len(array) // _MOST_ROWS_READ + 1]
    return rows[(slice(None), *(slice(size // 2, None, size // 3 + 1) for size in array.shape[1:]))]


def differs(thing: Any, kind: Kind, summary: Any) -> bool:
    now = summary_of(thing, kind)
    if kind is Kind.CONTAINER:
        return len(now) != len(summary) or not all(map(operator.is_, now, summary))
    return bool(now != summary)


def changed_values(thing: Any, before: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the values of a table that are not those of an earlier summary."""
    table = table_of(thing)
    for name, value in table.items():
        if not (name in before and is_same(value, before[name])):
            yield name, value
    if not isinstance(thing, Variables):
        yield from ((name, DELETED) for name in before if name not in table)


def is_same(value: object, other: object) -> bool:
    return value is other or (is_scalar(value) and type(value) is type(other) and value == other)


def content_of(thing: Any, kind: Kind) -> Any:
    """Return what `fill` takes. Tables go value by value instead."""
    if kind is Kind.GENERATOR:
        return state_of(thing)
    if kind is Kind.STEPPER:
        return thing.state_dict()
    if kind is Kind.TENSOR:
        return thing.detach(), thing.requires_grad and thing.is_leaf
    return thing.copy() if kind is Kind.ARRAY else items_of(thing)


def takes(thing: Any, kind: Kind, content: Any) -> bool:
    """Return False if an edit has given a tensor or an array another shape."""
    saved = content[0] if kind is Kind.TENSOR and type(content) is tuple else content
    if kind in (Kind.TENSOR, Kind.ARRAY):
        return bool(getattr(saved, "shape", None) == thing.shape)
    return kind not in (Kind.TABLE, Kind.CONSTANT)


def fill(thing: Any, kind: Kind, content: Any) -> None:
    """Put saved content into the object itself, so that every reference to it stays good."""
    if kind is Kind.GENERATOR:
        set_state_of(thing, content)
    elif isinstance(thing, torch.optim.Optimizer):
        load_in_place(thing, content)
    elif kind is Kind.STEPPER:
        thing.load_state_dict(content)
    elif kind is Kind.ARRAY:
        thing[...] = content
    elif kind is Kind.TENSOR:
        saved, trains = content
        with torch.inference_mode(thing.is_inference()):
            thing.detach().copy_(saved)
        if thing.is_leaf:
            thing.requires_grad_(trains)
    elif isinstance(thing, dict):
        thing.clear()
        for key, value in zip(content, content[len(content) // 2 :], strict=False):
            thing[key] = value
    else:
        thing.clear()
        (thing.update if isinstance(thing, set) else thing.extend)(content)


def cost_of(value: Any, free: Container[int], seen: set[int]) -> int:
    """Estimate the bytes that saving takes. The objects whose ids are `free` take none."""
    kind = type(value)
    if kind in (str, bytes) or is_scalar(value) or id(value) in free or id(value) in seen:
        return len(value) if kind in (str, bytes) else 8
    seen.add(id(value))
    if issubclass(kind, torch.Tensor | np.ndarray):
        is_dense = getattr(value, "layout", torch.strided) is torch.strided
        return _COST_OF_A_TENSOR + (value.nbytes if is_dense else 0)
    if issubclass(kind, (dict, tuple, *_SEQUENCES)):
        stride = len(value) // _MOST_ITEMS + 1
        items = itertools.islice(
            value.values() if issubclass(kind, dict) else value, 0, None, stride
        )
        return stride * sum(cost_of(item, free, seen) for item in items)
    is_by_name = issubclass(kind, type | types.ModuleType | types.FunctionType)
    return 8 if is_by_name else cost_of(getattr(value, "__dict__", None), free, seen)


def count_hooks(model: torch.nn.Module) -> dict[str, int]:
    """Count the script's hooks on each module and parameter. They cannot be saved."""
    counts = collections.Counter[str]()
    for name, holder in (*model.named_modules(prefix="model"), *model.named_parameters("model")):
        for table in filter(None, (getattr(holder, each, None) for each in _HOOKS)):
            for hook in table.values():
                function = getattr(hook, "hook", None) or getattr(hook, "func", hook)
                counts[name] += is_the_scripts(getattr(function, "__module__", None))
    return dict(+counts)
