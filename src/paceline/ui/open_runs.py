"""A cache of the runs that pages have asked about, with their connections, curves and logs."""

import collections
import re
import threading
from collections.abc import Callable
from typing import Any

from paceline.client import Run, get_run
from paceline.client.views import checkpoints_json, ranks_json, run_json
from paceline.job.status import RunStatus
from paceline.store.curves import Curves, Span
from paceline.store.logs import LogTail

_CACHE_SIZE = 64


class OpenRun:
    def __init__(self, run: Run, lock: "threading.Lock | None" = None) -> None:
        """A trial shares the lock of its search, whose backend it uses."""
        self._run, self._lock = run, lock or threading.Lock()
        self._curves, self._tail = Curves(run.files.metrics), LogTail(run.files.logs)
        self._curves_lock, self._tail_lock = threading.Lock(), threading.Lock()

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

    def curves(self, span: Span) -> list[dict[str, Any]]:
        with self._curves_lock:
            return self._curves.read(span)

    def logs(self, source: str | None) -> dict[str, Any]:
        with self._tail_lock:
            return self._tail.read(source)

    def trial(self, name: str) -> "OpenRun | None":
        is_there = self._run.files.trial(name).exists()
        return OpenRun(self._run.trial(name), self._lock) if is_there else None


class OpenRuns:
    def __init__(self, store: str | None, identity: Callable[[str], object]) -> None:
        self._store, self._identity, self._lock = store, identity, threading.Lock()
        self._cache: collections.OrderedDict[str, tuple[object, OpenRun]] = (
            collections.OrderedDict()
        )

    def get(self, name: str) -> OpenRun:
        trial = re.fullmatch(r"([a-z][-a-z0-9]*)(\.[0-9]+)+", name)
        identity = self._identity(trial[1] if trial else name)
        with self._lock:
            if identity and name in self._cache and self._cache[name][0] == identity:
                self._cache.move_to_end(name)
                return self._cache[name][1]
        opened = self.get(trial[1]).trial(name) if trial else None
        opened = opened or OpenRun(get_run(name, store=self._store))
        with self._lock:
            self._cache[name] = identity, opened
            while len(self._cache) > _CACHE_SIZE:
                self._cache.popitem(last=False)
        return opened
