"""A trial's validation, with its callbacks and reducers."""

import inspect
from collections.abc import Callable
from typing import Any

from paceline.common.heartbeat import Phase, own_heartbeat
from paceline.pytorch.callback import Callbacks
from paceline.pytorch.context import PyTorchTrialContext
from paceline.pytorch.trial import PyTorchTrial, defines
from paceline.training.data.choice import Feeds, whole
from paceline.training.data.indexed import IndexedValidation
from paceline.training.evaluation import as_metrics, evaluate_batches, reduce_over_ranks, validating
from paceline.training.metrics import Metrics, to_numpy


class Validation:
    def __init__(
        self,
        trial: PyTorchTrial,
        context: PyTorchTrialContext,
        feeds: Feeds,
        loader: Any,
        callbacks: Callbacks,
        test_mode: bool,
    ) -> None:
        self._trial, self._context, self._replica = trial, context, feeds.replica
        self._callbacks, self._test_mode = callbacks, test_mode
        self._per_batch = defines(trial, "evaluate_batch")
        self._takes_index = _takes(trial.evaluate_batch, "batch_idx")
        self._data = feeds.for_validation(loader) if self._per_batch else whole(loader)
        # A start hook may have swapped the weights, as for an average, until its end hook runs.
        self._can_be_left = isinstance(self._data, IndexedValidation) and not callbacks.use_any(
            "on_validation_start", "on_validation_epoch_start"
        )

    def run(self, must_leave: Callable[[], bool]) -> Metrics | None:
        """None if it was given up because `must_leave`, which every rank asks after each step."""
        replica = self._replica
        replica.reducers.reset()
        for model in replica.models:
            model.eval()
        with validating(replica):
            self._callbacks.call("on_validation_start")
            metrics = self._by_batch(must_leave) if self._per_batch else self._at_once()
            if metrics is not None:
                metrics.update(to_numpy(replica.reducers.reduce(training=False)))
                self._callbacks.call("on_validation_end", metrics)
            return metrics

    def _by_batch(self, must_leave: Callable[[], bool]) -> Metrics | None:
        self._callbacks.call("on_validation_epoch_start")
        own = evaluate_batches(
            self._replica,
            self._data,
            self._evaluate,
            self._test_mode,
            lambda: self._can_be_left and must_leave(),
        )
        if own is None:
            return None
        self._callbacks.call("on_validation_epoch_end", [batch.metrics for batch in own])
        return reduce_over_ranks(self._replica, own, self._trial.evaluation_reducer())

    def _evaluate(self, batch: Any, index: int) -> Metrics:
        context, named = self._context, {"batch_idx": index} if self._takes_index else {}
        moved = context.to_device(batch) if context.experimental._moves_batches else batch
        return as_metrics(self._trial.evaluate_batch(batch=moved, **named), "evaluate_batch")

    def _at_once(self) -> Metrics:
        own_heartbeat().beat(Phase.VALIDATING)
        replica = self._replica
        metrics: Metrics = {}
        if replica.distributed.rank == 0:
            replica.reducers.saw_rows = True
            result = self._trial.evaluate_full_dataset(data_loader=self._data)
            metrics = as_metrics(result, "evaluate_full_dataset")
        elif replica.gradients.sharded:  # the chief's forward passes need this rank's part
            with replica.reducers.blind():
                self._trial.evaluate_full_dataset(data_loader=self._data)
        return replica.distributed.broadcast(metrics)


def _takes(method: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(method).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
