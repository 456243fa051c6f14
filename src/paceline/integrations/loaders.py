"""Follow a framework's torch loaders, so that a pass can start again in its middle.

A loader stays as it is. Only the iterator that it makes gets a sampler and a `collate_fn` of ours
around the script's, through which a worker's random state travels with its batches.
"""

import collections
import contextlib
import copy
import itertools
import pickle
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from paceline.integrations.patching import wrapped
from paceline.training.data import workers
from paceline.training.data.generators import Generators, States

Serial = tuple[int, int]
"""Which pass over a loader a batch belongs to, and its place in that."""

_BEFORE = -1  # the place of a state from before the first batch

_tokens = itertools.count()
_followed: "weakref.WeakValueDictionary[int, Followed]" = weakref.WeakValueDictionary()
_worker: "_Worker | None" = None


@dataclass
class Opening:
    """What it takes to repeat a pass over one loader from some place on."""

    has_new_workers: bool = False
    at_iter: States = field(default_factory=dict)
    at_first_key: States = field(default_factory=dict)
    place: int = 0
    workers: dict[int, bytes] = field(default_factory=dict)
    """Each worker's random state at that place."""
    keys: dict[int, Any] = field(default_factory=dict)
    """What the sampler has drawn ahead for the workers, by place."""


class Followed:
    """One torch loader of the training data."""

    def __init__(self, loader: "DataLoader[Any]", generators: Callable[[], Generators]) -> None:
        self.loader, self._generators = loader, generators
        self.passes = self._first_pass = 0
        self._token = next(_tokens)
        self._arrived: dict[int, collections.deque[tuple[Serial, bytes]]] = {}
        self._sent: collections.deque[tuple[int, Any]] = collections.deque()
        self._read_early: collections.deque[tuple[int, Any]] = collections.deque()
        self._opening = Opening()
        self._is_first_pass, self._is_repeat, self._has_repeated = True, False, False

    @property
    def can_skip(self) -> bool:
        return not isinstance(self.loader.dataset, IterableDataset)

    def begin(self, repeated: Opening | None) -> None:
        """Call this before an epoch's first `iter`."""
        self._opening, self._is_repeat = repeated or Opening(), repeated is not None
        self._is_first_pass, self._first_pass = True, self.passes + 1
        if repeated and repeated.has_new_workers:
            self.loader._iterator = None

    def start_of_round(self, place: int) -> int:
        """Workers take batches in turn, so a pass can only start with the first worker's."""
        return place - place % max(self.loader.num_workers, 1)

    def opening_at(self, place: int) -> Opening:
        """Return how to repeat the epoch from `place`, which is 0 or was not yet forgotten."""
        self._hear_from_workers()
        states = dict(self._opening.workers)
        for worker, arrived in list(self._arrived.items()) if place else ():
            earlier = [state for serial, state in list(arrived) if serial < (self.passes, place)]
            states |= {worker: earlier[-1]} if earlier else {}
        opening = copy.copy(self._opening)
        opening.place, opening.workers = place, states
        opening.keys = dict(self._sent) if place else {}
        return opening

    def forget_before(self, place: int) -> None:
        while self._sent and self._sent[0][0] < place:
            self._sent.popleft()
        for arrived in list(self._arrived.values()):
            while len(arrived) > 1 and arrived[1][0] < (self.passes, place):
                arrived.popleft()

    def equip(self, twin: "DataLoader[Any]") -> None:
        """Prepare the copy of the loader from which a new iterator is made."""
        self._opening.has_new_workers |= self._is_first_pass and not self._is_repeat
        name = "sampler" if twin.batch_sampler is None else "batch_sampler"
        vars(twin)[name] = _Sampler(self, vars(twin)[name])
        if twin.num_workers:
            _followed.pop(self._token, None)
            self._token, self._arrived, self._read_early = next(_tokens), {}, collections.deque()
            _followed[self._token] = self
            worker = _Worker(self._token, twin.collate_fn, twin.worker_init_fn)
            twin.collate_fn, twin.worker_init_fn = worker.collate, worker.init

    def iterate(self, sampler: Any) -> Iterator[Any]:
        # A repeat may start workers that the first time were already there, which draws a seed.
        opening = self._opening
        if self._is_first_pass and not self._is_repeat:
            opening.at_iter = self._generators().capture()
        elif self._is_first_pass and not opening.has_new_workers:
            self._generators().restore(opening.at_iter)
        return self._keys(iter(sampler))

    def note_arrival(self, worker: int, serial: Serial, state: bytes) -> None:
        if serial == (self._first_pass, _BEFORE):
            self._opening.workers = {**self._opening.workers, worker: state}
        self._arrived.setdefault(worker, collections.deque()).append((serial, state))

    def _hear_from_workers(self) -> None:
        """A stream's persistent workers may draw after their last batch, and tell with the next.

        So read each one's first reply now, and hand it to the iterator when that asks.
        """
        iterator: Any = self.loader._iterator
        if iterator is None or self.can_skip:
            return
        early, tasks = self._read_early, iterator._task_info

        def is_awaited(task: int) -> bool:
            is_open = len(tasks.get(task, ())) == 1 and iterator._workers_status[tasks[task][0]]
            return is_open and all(task != read for read, _ in early)

        def hand_over() -> tuple[int, Any]:
            if len(early) == 1:
                del iterator._get_data
            return early.popleft()

        while any(map(is_awaited, range(self.loader.num_workers))):
            early.append(type(iterator)._get_data(iterator))
            iterator._get_data = hand_over

    def _keys(self, keys: Iterator[Any]) -> Iterator[Any]:
        start, drawn, count = 0, dict[int, Any](), self.loader.num_workers
        opening, self.passes = self._opening, self.passes + 1
        if is_repeat := self._is_first_pass and self._is_repeat:
            self._generators().restore(opening.at_first_key)
            start, drawn, self._has_repeated = opening.place, opening.keys, self.can_skip
            self._arrived = {}
            for worker, state in opening.workers.items():
                self.note_arrival(worker, (self.passes, _BEFORE), state)
        latest = {worker: each[-1][1] for worker, each in list(self._arrived.items())}
        if self._is_first_pass and not self._is_repeat:
            opening.at_first_key, opening.workers = self._generators().capture(), latest
        self._is_first_pass, number = False, self.passes
        self._sent.clear()
        # A persistent worker that had no batch left in the repeated pass gets its state later.
        states = latest if self._has_repeated or is_repeat else {}
        for place, key in itertools.islice(enumerate(keys), start, None):
            if count:
                self._sent.append((place, key := drawn.get(place, key)))
                key = _Call(
                    _begin_task, key, (number, place), states if place < start + count else {}
                )
            yield key


class _Sampler:
    def __init__(self, followed: Followed, sampler: Any) -> None:
        self._followed, self._sampler = followed, sampler

    def __iter__(self) -> Iterator[Any]:
        return self._followed.iterate(self._sampler)

    def __len__(self) -> int:
        return len(self._sampler)


class _Call:
    """Calls a function in the process that unpickles it, and becomes the result."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _Worker:
    """A worker's end. It reports its random state with each batch that has changed it."""

    def __init__(self, token: int, collate: Any, init: Any) -> None:
        self._token, self._collate, self._init = token, collate, init
        self._serial = (0, 0)
        self._generators: Generators | None = None
        self._reported, self._reports = b"", list[tuple[Serial, bytes]]()

    def init(self, worker_id: int) -> None:
        global _worker
        _worker = self
        if self._init:
            self._init(worker_id)

    def begin_task(self, serial: Serial, states: dict[int, bytes]) -> None:
        info: Any = get_worker_info()
        if serial[0] != self._serial[0]:
            generators, self._generators = Generators(info.dataset, self._collate), None
            if info.id in states:
                generators.restore(pickle.loads(states[info.id]))
            self._reported = pickle.dumps(generators.capture())
            self._reports = [((serial[0], _BEFORE), self._reported)]
        self._serial = serial

    def collate(self, rows: Any) -> Any:
        batch, info = self._collate(rows), get_worker_info()
        assert info is not None
        self._generators = self._generators or Generators(info.dataset, self._collate)
        reports, self._reports = self._reports, []
        if (state := pickle.dumps(self._generators.capture())) != self._reported:
            self._reported = state
            reports.append((self._serial, state))
        return _Call(_arrive, batch, self._token, info.id, reports) if reports else batch


def _begin_task(key: Any, serial: Serial, states: dict[int, bytes]) -> Any:
    assert _worker is not None
    _worker.begin_task(serial, states)
    return key


def _arrive(batch: Any, token: int, worker: int, reports: list[tuple[Serial, bytes]]) -> Any:
    if followed := _followed.get(token):
        for serial, state in reports:
            followed.note_arrival(worker, serial, state)
    return batch


class Loaders:
    """Sees every torch loader that starts during a training, also those of validation."""

    def __init__(self) -> None:
        self.followed: list[Followed] = []
        self._persistent: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()
        self._started_before = 0

    @property
    def started(self) -> int:
        """How many other loaders have persistent workers, for which they draw a seed only once."""
        return max(len(self._persistent), self._started_before)

    @started.setter
    def started(self, count: int) -> None:
        self._started_before = count

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return wrapped(DataLoader, "_get_iterator", self._start)

    def _start(self, make: Callable[[Any], Iterator[Any]], loader: "DataLoader[Any]") -> Any:
        if get_worker_info():
            return make(loader)
        twin = copy.copy(loader)
        if followed := next((each for each in self.followed if each.loader is loader), None):
            followed.equip(twin)
        elif loader.persistent_workers:
            if len(self._persistent) < self._started_before:  # it drew before the resume
                twin.generator = torch.Generator()
            self._persistent.add(loader)
        return workers.start(twin, make)
