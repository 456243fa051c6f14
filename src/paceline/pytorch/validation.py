"""One validation: every row once, whatever the number of ranks."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from paceline.core import random_state
from paceline.errors import InvalidCall
from paceline.pulse import Phase, own_pulse
from paceline.pytorch.callback import Callbacks
from paceline.pytorch.context import PyTorchTrialContext
from paceline.pytorch.data.choice import Feeds, whole
from paceline.pytorch.data.indexed import IndexedValidation
from paceline.pytorch.data.lockstep import in_lockstep
from paceline.pytorch.metrics import Metrics, Weighted, reduce_validation, to_numpy
from paceline.pytorch.trial import PyTorchTrial, defines


class Validation:
    def __init__(
        self, feeds: Feeds, loader: Any, callbacks: Callbacks | None, test_mode: bool
    ) -> None:
        callbacks = callbacks or Callbacks({})
        self._trial: PyTorchTrial = feeds.trial
        self._context: PyTorchTrialContext = feeds.context
        self._callbacks, self._test_mode = callbacks, test_mode
        self._per_batch = defines(self._trial, "evaluate_batch")
        if self._per_batch:
            self._data = feeds.for_validation(loader)
        else:
            feeds.check(loader, "build_validation_data_loader")
            self._data = whole(loader)
        # A start hook may have swapped the weights, as for an average, until its end hook runs.
        self._can_be_left = isinstance(self._data, IndexedValidation) and not callbacks.use_any(
            "on_validation_start", "on_validation_epoch_start"
        )

    def run(self, must_leave: Callable[[], bool]) -> Metrics | None:
        """None if it was given up because `must_leave`, which every rank asks after each step."""
        context = self._context
        context._reducers.reset()
        for model in context.models:
            model.eval()
        context._is_validating = True
        try:
            with torch.no_grad(), random_state.forked(context.device), context._gradients.apart():
                self._callbacks.call("on_validation_start")
                metrics = self._by_batch(must_leave) if self._per_batch else self._at_once()
                if metrics is not None:
                    metrics.update(to_numpy(context._reducers.reduce(training=False)))
                    self._callbacks.call("on_validation_end", metrics)
                return metrics
        finally:
            context._is_validating = False

    def _by_batch(self, must_leave: Callable[[], bool]) -> Metrics | None:
        context = self._context
        self._callbacks.call("on_validation_epoch_start")
        takes_index = _takes(self._trial.evaluate_batch, "batch_idx")
        own: list[Weighted] = []
        own_pulse().beat(Phase.VALIDATING)
        is_sharded = bool(context._gradients.sharded)
        data = in_lockstep(self._data, context.distributed) if is_sharded else self._data
        for batch, rows in itertools.islice(data, 1 if self._test_mode else None):
            index = {"batch_idx": len(own)} if takes_index else {}
            if rows:
                context._batch_weight, context._reducers.saw_rows = rows, True
                own.append(Weighted(self._evaluate(batch, index), context._batch_weight))
            elif is_sharded:
                with context._reducers.blind():
                    self._evaluate(batch, index)
            own_pulse().beat(Phase.VALIDATING)
            if self._can_be_left and must_leave():
                return None
        self._callbacks.call("on_validation_epoch_end", [batch.metrics for batch in own])
        own_pulse().beat(Phase.VALIDATING)
        batches = list(itertools.chain.from_iterable(context.distributed.allgather(own)))
        if not batches:
            raise InvalidCall("the validation loader gave no batch. Check that it has rows.")
        return reduce_validation(batches, self._trial.evaluation_reducer())

    def _evaluate(self, batch: Any, index: dict[str, int]) -> Metrics:
        context = self._context
        moved = context.to_device(batch) if context.experimental._moves_batches else batch
        return _checked(self._trial.evaluate_batch(batch=moved, **index), "evaluate_batch")

    def _at_once(self) -> Metrics:
        own_pulse().beat(Phase.VALIDATING)
        metrics: Metrics = {}
        if self._context.distributed.rank == 0:
            self._context._reducers.saw_rows = True
            result = self._trial.evaluate_full_dataset(data_loader=self._data)
            metrics = _checked(result, "evaluate_full_dataset")
        elif self._context._gradients.sharded:  # the chief's forward passes need this rank's part
            with self._context._reducers.blind():
                self._trial.evaluate_full_dataset(data_loader=self._data)
        return self._context.distributed.broadcast(metrics)


def _takes(method: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(method).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _checked(result: Any, method: str) -> Metrics:
    if not isinstance(result, Mapping):
        raise InvalidCall(
            f"{method} returned {type(result).__name__}. Return a dict of metrics, such as "
            "{'accuracy': 0.9}."
        )
    return to_numpy(result)
