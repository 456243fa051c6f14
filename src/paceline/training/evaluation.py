"""Evaluate every row once, whatever the number of ranks."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from paceline.common.heartbeat import Phase, own_heartbeat
from paceline.errors import InvalidCall
from paceline.training import random_state
from paceline.training.distributed import DistributedContext, borrow_batch
from paceline.training.metrics import Metrics, Weighted, reduce_validation, to_numpy
from paceline.training.reducers import Reducer
from paceline.training.replica import Replica


@contextlib.contextmanager
def validating(replica: Replica) -> Iterator[None]:
    """The block leaves training's gradients, random state and batch weight as they were."""
    weight, replica.is_validating = replica.batch_weight, True
    try:
        with (
            torch.no_grad(),
            random_state.forked(replica.device),
            replica.gradients.unsynchronized(),
        ):
            yield
    finally:
        replica.batch_weight, replica.is_validating = weight, False


def evaluate_batches(
    replica: Replica,
    data: Iterable[tuple[Any, int]],
    evaluate: Callable[[Any, int], Metrics],
    only_one: bool,
    must_leave: Callable[[], bool] = bool,
) -> list[Weighted] | None:
    """Return this rank's results, or None once `must_leave`, which is called after each batch."""
    own: list[Weighted] = []
    own_heartbeat().beat(Phase.VALIDATING)
    is_sharded = bool(replica.gradients.sharded)
    data = in_lockstep(data, replica.distributed) if is_sharded else data
    for batch, rows in itertools.islice(data, 1 if only_one else None):
        if rows:
            replica.batch_weight, replica.reducers.saw_rows = rows, True
            own.append(Weighted(evaluate(batch, len(own)), replica.batch_weight))
        elif is_sharded:
            with replica.reducers.suspended():
                evaluate(batch, len(own))
        own_heartbeat().beat(Phase.VALIDATING)
        if must_leave():
            return None
    return own


def reduce_over_ranks(
    replica: Replica, own: list[Weighted], reducer: Reducer | dict[str, Reducer] = Reducer.AVG
) -> Metrics:
    """A collective: combine the results of all ranks' batches."""
    own_heartbeat().beat(Phase.VALIDATING)
    batches = list(itertools.chain.from_iterable(replica.distributed.allgather(own)))
    if not batches:
        raise InvalidCall("the validation loader gave no batch. Check that it has rows.")
    return reduce_validation(batches, reducer)


def as_metrics(result: Any, given_by: str) -> Metrics:
    if not isinstance(result, Mapping):
        raise InvalidCall(
            f"{given_by} returned {type(result).__name__}. Return a dict of metrics, such as "
            "{'accuracy': 0.9}."
        )
    return to_numpy(result)


def in_lockstep(
    batches: Iterable[tuple[Any, int]], distributed: DistributedContext
) -> Iterator[tuple[Any, int]]:
    """Yield as many batches on every rank. One that has run out borrows a batch, with 0 rows."""
    own, filler = iter(batches), list[Any]()
    while True:
        batch, rows = next(own, (None, 0))
        all_rows = [count for (count,) in distributed.allgather_numbers([rows])]
        if not any(all_rows):
            return
        if not all(all_rows) and not filler:
            filler.append(borrow_batch(distributed, batch, all_rows))
        yield batch if rows else copy.deepcopy(filler[0]), rows
