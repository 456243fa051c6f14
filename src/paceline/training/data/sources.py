"""Where a stream's batches come from: loaders that can only be iterated from their start."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils import data

from paceline.training.data import workers
from paceline.training.data.epochs import set_epoch
from paceline.training.data.loader import DataLoader


class Counted(NamedTuple):
    """A batch, and the rows that were collated into it."""

    batch: Any
    rows: int


class Source:
    """Any iterable, left to behave as it does."""

    is_positioned_by_script = False

    def __init__(self, loader: Any, stateful: Any) -> None:
        self.loader = loader
        methods = ("state_dict", "load_state_dict")
        self._stateful: Any = stateful if all(hasattr(stateful, name) for name in methods) else None
        self._first_state: Any = None
        self.is_one_shot = isinstance(loader, Iterator) and not isinstance(loader, data.DataLoader)
        self.can_start_again = not self.is_one_shot and self._stateful is None
        """A pass that is begun and dropped does not move the start of the next."""
        try:
            self.length: int | None = len(loader)
        except TypeError:
            self.length = None

    def open(self, epoch: int, done: int) -> Iterator[Any]:
        """From the start, or from the state that was loaded. `done` steps are trained."""
        return workers.start(self.loader)

    def state(self) -> Any:
        return copy.deepcopy(self._stateful.state_dict()) if self._stateful is not None else None

    def load(self, state: Any) -> bool:
        """Whether it has taken the state."""
        if state is None or self._stateful is None:
            return False
        self._first_state = self.state()
        self._stateful.load_state_dict(state)
        return True

    def unload(self) -> None:
        self._stateful.load_state_dict(self._first_state)


class RecipeSource(Source):
    """A paceline loader over an iterable dataset, or one without batches of its own making."""

    def __init__(self, recipe: DataLoader) -> None:
        self._recipe = recipe
        # Workers iterate copies of the dataset, so the state of the original says nothing.
        super().__init__(counting(recipe), recipe.dataset if recipe.num_workers == 0 else None)

    def open(self, epoch: int, done: int) -> Iterator[Any]:
        set_epoch(self._recipe.dataset, epoch)
        set_epoch(self._recipe.sampler, epoch)
        return super().open(epoch, done)


class PlainSource(Source):
    """A torch loader that the trial has sharded and positioned itself."""

    is_positioned_by_script = True

    def __init__(self, loader: Any) -> None:
        super().__init__(loader, None)
        self._rest: Iterator[Any] = iter(())

    def open(self, epoch: int, done: int) -> Iterator[Any]:
        if self.length is None:
            return self._pass(epoch)
        return itertools.islice(self._repeating(epoch), max(self.length - done, 0))

    def _repeating(self, epoch: int) -> Iterator[Any]:
        """A loader that repeats by itself goes on where it was. Any other starts again."""
        for batch in self._rest:
            yield batch
        self._rest = self._pass(epoch)
        for batch in self._rest:
            yield batch

    def _pass(self, epoch: int) -> Iterator[Any]:
        set_epoch(self.loader, epoch)
        return workers.start(self.loader)


def counting(recipe: DataLoader) -> "data.DataLoader[Any]":
    """Its batches are `Counted`, unless the dataset's items may be batches themselves."""
    options: dict[str, Any] = {"batch_size": recipe.batch_size, "drop_last": recipe.drop_last}
    if not isinstance(recipe.dataset, data.IterableDataset):
        options["sampler"] = recipe.sampler
    if (recipe.batch_size or 0) > 1:
        options["collate_fn"] = functools.partial(_count, recipe.collate_fn or data.default_collate)
    # Persistent workers would carry random state from epoch to epoch.
    return recipe._build(generator=None, persistent_workers=False, **options)


def _count(collate: Callable[[Any], Any], rows: list[Any]) -> Counted:
    return Counted(collate(rows), len(rows))
