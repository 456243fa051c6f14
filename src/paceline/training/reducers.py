"""Ways to turn many values of a metric into one."""

import abc
import contextlib
import copy
import enum
import io
import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from paceline.errors import InvalidCall
from paceline.training.batches import to_device
from paceline.training.console import notice_once
from paceline.training.distributed import DistributedContext


class Reducer(enum.Enum):
    AVG = 1
    SUM = 2
    MAX = 3
    MIN = 4


class MetricReducer(abc.ABC):
    """Reduces a metric that is no mean, such as F1. A subclass adds the methods that feed it."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Forget all values. This is called before each stretch of training and each validation."""

    @abc.abstractmethod
    def per_slot_reduce(self) -> Any:
        """Return this rank's part, as a picklable value."""

    @abc.abstractmethod
    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        """Return the metric, from the parts of the ranks that had rows, in rank order."""


class FunctionReducer(MetricReducer):
    """Collects values, and gives them all to one function."""

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self._function = function
        self.values: list[Any] = []

    def update(self, value: Any) -> None:
        self.values.append(value)

    def reset(self) -> None:
        self.values = []

    def per_slot_reduce(self) -> list[Any]:
        return self.values

    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        absent = object()
        rounds = itertools.zip_longest(*per_slot_metrics, fillvalue=absent)
        return self._function([value for one in rounds for value in one if value is not absent])


@dataclass
class WrappedReducer:
    reducer: MetricReducer
    name: str | None
    for_training: bool
    for_validation: bool
    inherited: list[Any] = field(default_factory=list)
    """Parts from the ranks that fed this window before the world size changed."""


class WrappedReducers:
    def __init__(self, distributed: DistributedContext) -> None:
        self._distributed = distributed
        self.all: list[WrappedReducer] = []
        self.shared: list[object] = []
        """Objects that a reducer may refer to, such as models, and that are not its state."""
        self.saw_rows = False

    def reset(self) -> None:
        self.saw_rows = False
        for wrapped in self.all:
            wrapped.reducer.reset()
            wrapped.inherited = []

    def reduce(self, *, training: bool) -> dict[str, Any]:
        """A collective: return the reducers' metrics, which are the same on every rank."""
        chosen = [w for w in self.all if (w.for_training if training else w.for_validation)]
        if not chosen:
            return {}
        own = [[*w.inherited, *self._own_part(w)] for w in chosen]
        gathered = self._distributed.allgather(own)
        metrics: dict[str, Any] = {}
        for index, wrapped in enumerate(chosen):
            parts = [part for of_rank in gathered for part in of_rank[index]]
            named = _named(wrapped, wrapped.reducer.cross_slot_reduce(parts))
            if twice := sorted(named.keys() & metrics.keys()):
                raise InvalidCall(f"two reducers give the metric '{twice[0]}'. Rename one.")
            metrics.update(named)
        return metrics

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Forget what the reducers are fed in the block."""
        memo: dict[int, Any] = {id(part): part for part in self.shared}
        before = [{k: _copied(v, memo) for k, v in vars(w.reducer).items()} for w in self.all]
        yield
        for wrapped, attributes in zip(self.all, before, strict=True):
            vars(wrapped.reducer).clear()
            vars(wrapped.reducer).update(attributes)

    def state(self) -> dict[str, Any]:
        training = [wrapped for wrapped in self.all if wrapped.for_training]
        return {
            "saw_rows": self.saw_rows,
            "attributes": [self._pickled_attributes(wrapped.reducer) for wrapped in training],
            "inherited": [wrapped.inherited for wrapped in training],
        }

    def load(self, states: list[dict[str, Any]]) -> None:
        """Restore the reducers from every saved rank's `state`."""
        training = [wrapped for wrapped in self.all if wrapped.for_training]
        if len(states[0]["attributes"]) != len(training):
            notice_once("the script's reducers have changed, so they start this report afresh.")
        elif len(states) == self._distributed.size:
            self._apply(states[self._distributed.rank], training)
        elif self._distributed.rank == 0:
            parts: list[list[Any]] = [[] for _ in training]
            for state in states:
                self._apply(state, training)
                for collected, wrapped in zip(parts, training, strict=True):
                    collected += copy.deepcopy([*wrapped.inherited, *self._own_part(wrapped)])
            self.reset()
            for collected, wrapped in zip(parts, training, strict=True):
                wrapped.inherited = collected

    def _own_part(self, wrapped: WrappedReducer) -> list[Any]:
        if not self.saw_rows:
            return []
        part = wrapped.reducer.per_slot_reduce()
        # Unpickled on another rank, a CUDA tensor would take memory on this rank's GPU.
        travels = self._distributed.size > 1 and torch.cuda.is_initialized()
        return [to_device(part, torch.device("cpu")) if travels else part]

    def _apply(self, state: dict[str, Any], training: list[WrappedReducer]) -> None:
        self.saw_rows = state["saw_rows"]
        for index, wrapped in enumerate(training):
            wrapped.inherited = state["inherited"][index]
            for name, pickled in state["attributes"][index].items():
                vars(wrapped.reducer)[name] = _SharedUnpickler(pickled, self.shared).load()

    def _pickled_attributes(self, reducer: MetricReducer) -> dict[str, bytes]:
        attributes = {}
        for name, value in vars(reducer).items():
            if callable(value) and not isinstance(value, torch.nn.Module):
                continue  # code, which the script sets again
            buffer = io.BytesIO()
            try:
                _SharedPickler(buffer, self.shared).dump(value)
                attributes[name] = buffer.getvalue()
            except (pickle.PickleError, TypeError, AttributeError):
                notice_once(
                    f"{type(reducer).__name__}.{name} cannot be pickled, so after a resume between "
                    "two reports that reducer lacks it."
                )
        return attributes


class _SharedPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, shared: list[object]) -> None:
        super().__init__(file)
        self._places = {id(part): index for index, part in enumerate(shared)}

    def persistent_id(self, obj: Any) -> int | None:
        return self._places.get(id(obj))


class _SharedUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, shared: list[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._shared = shared

    def persistent_load(self, pid: Any) -> object:
        return self._shared[pid]


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(value, memo)
    except (TypeError, RuntimeError):  # such as tensors that are still part of a graph
        memo.pop(id(value), None)
        if isinstance(value, torch.Tensor):
            return value.detach().clone()
        return copy.copy(value) if isinstance(value, list | dict | set) else value


def _named(wrapped: WrappedReducer, result: Any) -> dict[str, Any]:
    kind = type(wrapped.reducer).__name__
    if wrapped.name is not None:
        if isinstance(result, Mapping):
            raise InvalidCall(
                f"the reducer '{wrapped.name}' gave a dict. Give one value, or leave out name=."
            )
        return {wrapped.name: result}
    if not isinstance(result, Mapping):
        raise InvalidCall(
            f"{kind} was wrapped without a name and gave a {type(result).__name__}. Give a dict "
            "of metrics, or pass name= to wrap_reducer."
        )
    return dict(result)
