"""The iterators that a script puts around a `Loop`'s batches, after a resume inside an epoch."""

import ctypes
import gc
import inspect
import itertools
from collections.abc import Sequence

from torch.utils.data.dataloader import _BaseDataLoaderIter

from paceline.training.console import notice_once

_OF_ITERTOOLS = (itertools.cycle, itertools.islice)


def catch_up_beside(batches: Sequence[object], source: object, steps: int) -> None:
    """Move each `enumerate` on by the steps that are done, and warn of what cannot be moved."""
    everything = gc.get_objects()
    kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, _BaseDataLoaderIter)}
    loaders = (each for each in everything if type(each) in kinds)
    wrappers = {
        type(each).__name__
        for each in everything
        if type(each) in (enumerate, itertools.islice, zip)
        and _wraps(each, batches)
        and not (type(each) is enumerate and _move_on(each, steps))
    }
    for counter in sorted(wrappers - {"zip"}):
        notice_once(
            f"after this resume, {counter}(loop.batches(...)) counts from 0 again. If training "
            "depends on that count, use loop.batch_index."
        )
    if "zip" in wrappers or any(not _wraps(source, [each]) for each in loaders):
        notice_once(
            "if a second loader is read beside loop.batches, it has started again, and this resume "
            "is not exact. Give both as one: loop.batches(zip(a, b))."
        )


def _move_on(counter: object, steps: int) -> bool:
    """Python has no way to set the count, so write its field, where a probe finds it."""

    def count_of(each: object) -> ctypes.c_ssize_t:
        return ctypes.c_ssize_t.from_address(id(each) + object.__basicsize__)

    probe = enumerate("", 123456789)
    if count_of(probe).value != 123456789:
        return False
    count_of(counter).value += steps
    return True


def _wraps(wrapper: object, batches: Sequence[object]) -> bool:
    """Look through zip's tuple, and through a generator in between, such as tqdm's."""
    held = gc.get_referents(wrapper)
    held += gc.get_referents(*(each for each in held if type(each) is tuple))
    held += gc.get_referents(*(each for each in held if type(each) in _OF_ITERTOOLS))
    for generator in filter(inspect.isgenerator, tuple(held)):
        held += inspect.getgeneratorlocals(generator).values()
    return any(each is ours for each in held for ours in batches if ours is not None)
