"""For a sharded model, whose every forward pass needs all ranks."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from paceline.training.distributed import DistributedContext


def in_lockstep(
    batches: Iterable[tuple[Any, int]], distributed: DistributedContext
) -> Iterator[tuple[Any, int]]:
    """As many batches on every rank. One that has none left gets a borrowed one, with 0 rows."""
    own, filler = iter(batches), list[Any]()
    while True:
        batch, rows = next(own, (None, 0))
        all_rows = [count for (count,) in distributed._exchange([rows])]
        if not any(all_rows):
            return
        if not all(all_rows) and not filler:
            lender = next(rank for rank, count in enumerate(all_rows) if count)
            filler.append(
                distributed.allgather(batch if distributed.rank == lender else None)[lender]
            )
        yield batch if rows else copy.deepcopy(filler[0]), rows
