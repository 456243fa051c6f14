"""The runs that pages have asked about, kept with their connections and what was read of them."""

import collections
import re
import threading
from collections.abc import Callable
from typing import Any

from paceline.backends.trial import TrialBackend
from paceline.client import Run, get_run
from paceline.client.views import checkpoints_json, ranks_json, run_json
from paceline.job.status import RunStatus
from paceline.store.curves import Curves, Span
from paceline.store.logs import LogTail

_KEPT = 64


class OpenRun:
    def __init__(self, run: Run, lock: "threading.Lock | None" = None) -> None:
        """A trial shares the lock of its search, whose backend it uses."""
        self._run, self._lock = run, lock or threading.Lock()
        self._curves, self._tail = Curves(run._files.metrics), LogTail(run._files.logs)
        self._curves_lock, self._tail_lock = threading.Lock(), threading.Lock()

    def status(self) -> RunStatus:
        with self._lock:
            return self._run.status()

    def facts(self, status: RunStatus) -> dict[str, Any]:
        with self._lock:
            plan = self._run._files.plan()
            searcher = plan.experiment.config["searcher"] if plan.experiment else {}
            return {
                **run_json(self._run, status),
                "args": [] if plan.experiment else plan.program.args,
                "metric": searcher.get("metric"),
                "search": self._run._files.search_run().name if plan.trial else None,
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
        if not (files := self._run._files.trial(name)).exists():
            return None
        return OpenRun(Run(TrialBackend(self._run._backend, files)), self._lock)


class OpenRuns:
    def __init__(self, store: str | None, identity: Callable[[str], object]) -> None:
        self._store, self._identity, self._lock = store, identity, threading.Lock()
        self._kept: collections.OrderedDict[str, tuple[object, OpenRun]] = collections.OrderedDict()

    def get(self, name: str) -> OpenRun:
        trial = re.fullmatch(r"([a-z][-a-z0-9]*)(\.[0-9]+)+", name)
        identity = self._identity(trial[1] if trial else name)
        with self._lock:
            if identity and name in self._kept and self._kept[name][0] == identity:
                self._kept.move_to_end(name)
                return self._kept[name][1]
        opened = self.get(trial[1]).trial(name) if trial else None
        opened = opened or OpenRun(get_run(name, store=self._store))
        with self._lock:
            self._kept[name] = identity, opened
            while len(self._kept) > _KEPT:
                self._kept.popitem(last=False)
        return opened
