"""A cache of the runs that pages have asked about, with their connections, curves and logs.

A page names a run by a ref, `NAME@STAMP`. The stamp tells it from others that have had its name.
"""

import collections
import functools
import re
import threading
from collections.abc import Callable
from typing import Any

from paceline.client import Run, get_run
from paceline.client.views import best_json, checkpoints_json, ranks_json, run_json
from paceline.errors import NotFound
from paceline.job.status import RunStatus
from paceline.store.curves import Curves, Span
from paceline.store.logs import LogTail

_CACHE_SIZE, _LOG_FILTERS = 64, 4


def stamp_of(status: RunStatus) -> str:
    """The time of creation, since the numbers of runs repeat in a store that people share."""
    return f"{int(status.created * 1000):x}"


def split_ref(ref: str) -> tuple[str, str | None]:
    """A bare name means the run that has it now."""
    parts = re.fullmatch(r"(.+)@([0-9a-f]+)", ref)
    return (parts[1], parts[2]) if parts else (ref, None)


class OpenRun:
    def __init__(self, run: Run, search: "OpenRun | None" = None) -> None:
        """A trial shares the lock of its search, whose backend it uses, and its stamp."""
        self._run, self._search = run, search
        self._lock: threading.Lock = search._lock if search else threading.Lock()
        self._stamp: str | None = None
        self._curves = Curves(run.files.metrics)
        self._tail = functools.lru_cache(_LOG_FILTERS)(functools.partial(LogTail, run.files.logs))
        self._curves_lock, self._tail_lock = threading.Lock(), threading.Lock()

    def stamp(self) -> str:
        if self._stamp is None:
            self._stamp = self._search.stamp() if self._search else stamp_of(self.status())
        return self._stamp

    def status(self) -> RunStatus:
        with self._lock:
            return self._run.status()

    def facts(self, status: RunStatus) -> dict[str, Any]:
        with self._lock:
            plan = self._run.files.plan()
            searcher = plan.experiment.config["searcher"] if plan.experiment else {}
            return {
                **run_json(self._run, status),
                "args": [] if plan.experiment else plan.program.args,
                "metric": searcher.get("metric"),
                "search": self._run.files.search_run().name if plan.trial else None,
                "ranks": [] if plan.search else ranks_json(self._run, status),
                "checkpoints": checkpoints_json(self._run),
            }

    def curves(self, span: Span) -> dict[str, Any]:
        with self._curves_lock:
            curves = self._curves.read(span)
            return {"curves": curves, **best_json(self._run, self._curves)}

    def logs(self, source: str | None, word: str) -> dict[str, Any]:
        with self._tail_lock:
            return self._tail(word).read(source)

    def trial(self, name: str) -> "OpenRun | None":
        is_there = self._run.files.trial(name).exists()
        return OpenRun(self._run.trial(name), self) if is_there else None


class OpenRuns:
    def __init__(self, store: str | None, identity: Callable[[str], object]) -> None:
        self._store, self._identity, self._lock = store, identity, threading.Lock()
        self._cache: collections.OrderedDict[str, tuple[object, OpenRun]] = (
            collections.OrderedDict()
        )

    def get(self, ref: str) -> OpenRun:
        name, stamp = split_ref(ref)
        opened = self._named(name)
        if stamp and stamp != opened.stamp():
            raise NotFound(f"this {name} has been removed, and another run has taken its name.")
        return opened

    def _named(self, name: str) -> OpenRun:
        trial = re.fullmatch(r"([a-z][-a-z0-9]*)(\.[0-9]+)+", name)
        identity = self._identity(trial[1] if trial else name)
        with self._lock:
            if identity and name in self._cache and self._cache[name][0] == identity:
                self._cache.move_to_end(name)
                return self._cache[name][1]
        opened = self._named(trial[1]).trial(name) if trial else None
        opened = opened or OpenRun(self._exactly(name))
        with self._lock:
            self._cache[name] = identity, opened
            while len(self._cache) > _CACHE_SIZE:
                self._cache.popitem(last=False)
        return opened

    def _exactly(self, name: str) -> Run:
        """The command line also takes a prefix or a number, which may mean another run later."""
        run = get_run(name, store=self._store)
        if run.name != name:
            raise NotFound(f"no run is named '{name}'. Did you mean '{run.name}'?")
        return run
