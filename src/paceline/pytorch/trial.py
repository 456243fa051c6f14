"""The class that users fill in, and the loader that it returns."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from paceline.common import determined
from paceline.errors import InvalidExperimentException, InvalidType, InvalidValue
from paceline.pytorch import samplers
from paceline.pytorch.callback import PyTorchCallback
from paceline.training.batches import data_length
from paceline.training.data.loader import Recipe
from paceline.training.reducers import Reducer

if TYPE_CHECKING:
    from paceline.pytorch.context import PyTorchTrialContext


class DataLoader(Recipe):
    """Takes the arguments of torch's DataLoader. `batch_size` is per rank.

    There is no need to shard or repeat the data. Iterating over it gives one unsharded pass.
    """

    def __len__(self) -> int:
        return len(self.unsharded)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unsharded)

    def get_data_loader(
        self, repeat: bool = False, skip: int = 0, num_replicas: int = 1, rank: int = 0
    ) -> "torch.utils.data.DataLoader[Any]":
        """Return a torch loader that deals whole batches round-robin, for use without a Trainer."""
        if not repeat and not skip and num_replicas == 1:
            return self.unsharded
        if self.is_iterable:
            raise InvalidValue("an iterable dataset cannot be repeated, skipped or sharded here.")
        batches = samplers.RepeatBatchSampler(self.batch_sampler) if repeat else self.batch_sampler
        batches = samplers.DistributedBatchSampler(batches, num_replicas, rank)
        return self.build(batch_sampler=samplers.SkipBatchSampler(batches, skip))


class PyTorchTrial:
    """Define `train_batch`, both loader builders, and one of the two evaluate methods."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if problem := determined.missing_methods(cls.__name__, _defined_methods(cls)):
            raise InvalidType(problem)
        return super().__new__(cls)

    def __init__(self, context: "PyTorchTrialContext") -> None:
        """Build models, optimizers and schedulers, and wrap each with the context."""

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> Any:
        """Run forward, backward and the optimizer. Return a dict of metrics, or the loss."""
        raise NotImplementedError

    def build_training_data_loader(self) -> Any:
        raise NotImplementedError

    def build_validation_data_loader(self) -> Any:
        raise NotImplementedError

    def evaluate_batch(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Return the metrics of one batch. The argument `batch_idx` may be left out."""
        raise NotImplementedError

    def evaluate_full_dataset(self, data_loader: Any) -> dict[str, Any]:
        """Return the metrics of the whole validation set. Only the chief calls this."""
        raise NotImplementedError

    def evaluation_reducer(self) -> Reducer | dict[str, Reducer]:
        return Reducer.AVG

    def build_callbacks(self) -> dict[str, PyTorchCallback]:
        return {}

    def get_batch_length(self, batch: Any) -> int:
        """Count the rows in a batch. This is called only where the loader cannot tell."""
        return data_length(batch)


def defines(trial: PyTorchTrial, method: str) -> bool:
    is_overridden = getattr(type(trial), method) is not getattr(PyTorchTrial, method)
    return is_overridden or method in vars(trial)


def check_trial(trial: PyTorchTrial) -> None:
    if not isinstance(trial, PyTorchTrial):
        raise InvalidType(
            f"Trainer takes a built PyTorchTrial, not {trial!r}. "
            "Write Trainer(MyTrial(context), context)."
        )
    methods = [name for name in determined.EVALUATE_METHODS if defines(trial, name)]
    if problem := determined.evaluation_problem(type(trial).__name__, methods):
        raise InvalidExperimentException(problem)


def _defined_methods(trial_class: type) -> list[str]:
    names = (*determined.REQUIRED_METHODS, *determined.EVALUATE_METHODS)
    return [n for n in names if getattr(trial_class, n) is not getattr(PyTorchTrial, n)]
