"""The place in a pass over the training data, whose order stays the framework's.

A resume repeats the pass with the random numbers that it had. A torch loader over an indexed
dataset skips ahead, and a loader with a `state_dict` loads it. Anything else is read up to there.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from paceline.common.heartbeat import Phase, own_heartbeat
from paceline.integrations.loaders import Followed, Loaders, Opening
from paceline.training.data.generators import Generators, States
from paceline.training.data.loader import iterates_as_torchs

_MARKS_KEPT = 3  # frameworks fetch one batch ahead, so a repeat starts two fetches early


@dataclass(frozen=True)
class Mark:
    """The moment before a fetch."""

    place: int
    random: States
    loaders: list[Any] | None = None
    """Their states, if all have one."""


@dataclass
class SavedPass:
    place: int
    start: int
    """The place at which a repeat starts."""
    random: States
    counters: dict[str, int]
    openings: list[Opening]
    marks: list[Mark]
    loaders: list[Any] | None = None
    started_loaders: int = 0
    batch: int | None = None
    """The digest of what was fetched at `place`."""

    def moved_to(self, place: int) -> "SavedPass":
        """Return the same order from another place, for another world size or batch size."""
        openings = [
            dataclasses.replace(each, place=0, workers={}, keys={}) for each in self.openings
        ]
        return SavedPass(place, -1, self.random, {}, openings, [])


class Passes:
    def __init__(self, model: object) -> None:
        self.loaders = Loaders()
        self.repeat: SavedPass | None = None
        self.place = self.ahead = 0
        """The batches that are fetched in this pass, and how many more the framework holds."""
        self._module = type(model).__init__  # whose module may hold a generator too
        self._sources: Sequence[Any] = ()
        self._generators = Generators()
        self._marks: collections.deque[Mark] = collections.deque(maxlen=_MARKS_KEPT)
        self._openers: dict[object, Mark] = {}
        """The fetches in which a pass over one of the loaders began."""

    def begin(self, sources: Sequence[Any], *, is_direct: bool) -> None:
        """Call this before `iter`, with the iterables inside the framework's wrappers.

        `is_direct` says that each fetch takes one batch of each.
        """
        if list(map(id, sources)) != list(map(id, self._sources)):
            self._sources = list(sources)
            self._find_generators()
            self._first_counters = self._generators.counters()
            own = (each for each in sources if iterates_as_torchs(each))
            self.loaders.followed = [Followed(each, lambda: self._generators) for each in own]
        followed, repeat = self.loaders.followed, self.repeat
        is_single = is_direct and len(followed) == len(sources) == 1
        self._skipper = followed[0] if is_single and followed[0].can_skip else None
        self._is_stateful = is_direct and all(hasattr(each, "load_state_dict") for each in sources)
        self.place = 0
        self._marks.clear()
        self._openers.clear()
        self._passes = [each.passes for each in followed]
        if repeat:
            self._begin_again(repeat)
        else:
            for each in followed:
                each.begin(None)
        self._random, counters = self._generators.capture(), self._generators.counters()
        self._counters = {k: v for k, v in counters.items() if self._first_counters.get(k) != v}
        self._first_states = repeat.loaders if repeat else self._loader_states()

    @property
    def has_begun(self) -> bool:
        return bool(self._marks)

    def catch_up(self, fetch: Callable[[], object]) -> None:
        """Bring a repeat to the saved place. `fetch` takes one batch."""
        repeat, self.repeat = self.repeat, None
        assert repeat is not None
        marks = {mark.place: mark for mark in repeat.marks}
        while True:
            own_heartbeat().beat(Phase.PREPARING)
            if mark := marks.get(self.place):
                self._find_generators()
                self._generators.restore(mark.random)
            if self.place >= repeat.place:
                break
            self.mark()
            fetch()
            self.place += 1
        self._openers = {mark.place: mark for mark in repeat.marks[:-_MARKS_KEPT]} | self._openers

    def mark(self) -> None:
        """Call this before each fetch, and add the batches that it gives to `place`."""
        followed = self.loaders.followed
        if len(self._marks) == 1:  # a collator may make its generator at its first batch
            self._find_generators()
        for index, each in enumerate(followed):
            if each.passes != self._passes[index] and self._marks:
                self._passes[index], self._openers[index] = each.passes, self._marks[-1]
        self._marks.append(Mark(self.place, self._generators.capture(), self._loader_states()))
        if self.place == 0:
            self._openers[None] = self._marks[-1]
        for each in followed:
            each.forget_before(each.start_of_round(self._marks[0].place))

    def state(self, batch: int | None) -> SavedPass:
        """Return how to get to the last mark again."""
        first, last = self._marks[0], self._marks[-1]
        start = self._skipper.start_of_round(first.place) if self._skipper else 0
        place, loaders = start, self._first_states
        if self._is_stateful and last.place:
            place, loaders = first.place + self.ahead, first.loaders
        marks = {mark.place: mark for mark in (*self._openers.values(), *self._marks)}
        return SavedPass(
            last.place,
            place,
            self._random,
            self._counters,
            [each.opening_at(start) for each in self.loaders.followed],
            [dataclasses.replace(marks[place], loaders=None) for place in sorted(marks)],
            loaders,
            self.loaders.started,
            batch,
        )

    def _begin_again(self, repeat: SavedPass) -> None:
        followed = self.loaders.followed
        openings = repeat.openings
        if len(openings) != len(followed):
            openings, repeat.start = [Opening() for _ in followed], -1
        if repeat.start < 0 and self._skipper:
            repeat.start = openings[0].place = self._skipper.start_of_round(repeat.place)
        for each, opening in zip(followed, openings, strict=True):
            each.begin(opening)
        self._generators.set_counters(self._first_counters | repeat.counters)
        self._generators.restore(repeat.random)
        for source, state in zip(self._sources, repeat.loaders or (), strict=False):
            source.load_state_dict(state)
        self.place, self.loaders.started = max(repeat.start, 0), repeat.started_loaders

    def _loader_states(self) -> list[Any] | None:
        return [each.state_dict() for each in self._sources] if self._is_stateful else None

    def _find_generators(self) -> None:
        self._generators = Generators(self._module, *self._sources)
