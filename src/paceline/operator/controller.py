"""The leader's threads: they watch the cluster, and run a pass for each job that needs one."""

import heapq
import logging
import random
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from paceline.common.records import Json
from paceline.common.retry import delay_before_retry
from paceline.errors import PacelineError
from paceline.kube.api import Cluster, Refused, selector
from paceline.kubeflow import api_objects
from paceline.operator import state
from paceline.operator.events import Events
from paceline.operator.informer import Informer, Key
from paceline.operator.job_pass import JobPass, Surroundings
from paceline.operator.scheduling import AUTOSCALER, POD_GROUP, Gang
from paceline.operator.state import is_ours

T = TypeVar("T")

_WORKERS = 4
_RESYNC_SECONDS = 600.0
_SHORTEST_RETRY_SECONDS = 0.2

log = logging.getLogger(__name__)


class Controller:
    def __init__(
        self, cluster: Cluster, watched: str | None, gang: Gang | None, may_act: Callable[[], bool]
    ) -> None:
        self._queue, self._may_act = WorkQueue(), may_act
        self._failures: dict[Key, int] = {}
        self._threads: list[threading.Thread] = []
        self.passes = 0
        scope, own = cluster.within(watched), selector(state.OPERATOR_LABELS)

        def informer(kind: str, digest: Callable[[Json], T]) -> Informer[T]:
            labels, job_of = (
                ("", api_objects.name_of) if kind == "PyTorchJob" else (own, state.job_of)
            )
            return Informer(scope, scope.path(kind), labels, job_of, digest, self._queue.add)

        kinds = ("Service", AUTOSCALER, *([POD_GROUP] if gang else []))
        others = {kind: informer(kind, state.owned) for kind in kinds}
        jobs, pods = informer("PyTorchJob", state.trimmed), informer("Pod", state.owned_pod)
        self._around = Surroundings(cluster, Events(cluster), gang, jobs, pods, others)
        self._informers: list[Informer[Any]] = [jobs, pods, *others.values()]

    def start(self) -> None:
        tasks = [*(each.run for each in self._informers), self._around.events.run]
        for task in (*tasks, *[self._work] * _WORKERS):
            self._threads.append(threading.Thread(target=task, daemon=True))
            self._threads[-1].start()

    @property
    def is_whole(self) -> bool:
        return all(thread.is_alive() for thread in self._threads)

    def _work(self) -> None:
        for informer in self._informers:
            informer.has_listed.wait()
        while True:
            key = self._queue.take()
            self._queue.done(key, self._try(key) if self._may_act() else 1.0)

    def _try(self, key: Key) -> float | None:
        """Seconds until the job's next pass. Whatever goes wrong costs only this job a delay."""
        data = self._around.jobs.of_job(key).get(key[1])
        failures = self._failures.pop(key, 0)
        if data is None or not is_ours(data):
            self._around.events.forget(key)
            return None
        self.passes += 1
        try:
            wake_at = JobPass(self._around, data).run()
        except Exception as error:
            if not (isinstance(error, Refused) and error.status in (404, 409)):  # it has changed
                log.warning("%s/%s: %s", *key, error, exc_info=not isinstance(error, PacelineError))
            self._failures[key] = failures + 1
            return max(delay_before_retry(failures), _SHORTEST_RETRY_SECONDS)
        resync = _RESYNC_SECONDS * random.uniform(0.5, 1.0)  # spread, so that none has to queue
        return resync if wake_at is None else min(resync, wake_at - time.time())


class WorkQueue:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[Key, None] = {}
        self._busy: set[Key] = set()
        self._alarms: dict[Key, float] = {}
        self._timers: list[tuple[float, Key]] = []

    def add(self, key: Key) -> None:
        with self._changed:
            self._due[key] = None
            self._changed.notify()

    def take(self) -> Key:
        """Blocks. Hand it back by `done`."""
        with self._changed:
            while True:
                now = time.monotonic()
                while self._timers and self._timers[0][0] <= now:
                    moment, key = heapq.heappop(self._timers)
                    if self._alarms.get(key) == moment:
                        del self._alarms[key]
                        self._due[key] = None
                if ready := next((key for key in self._due if key not in self._busy), None):
                    del self._due[ready]
                    self._busy.add(ready)
                    self._changed.notify()  # another may have to mind the timers now
                    return ready
                self._changed.wait(self._timers[0][0] - now if self._timers else None)

    def done(self, key: Key, again_in: float | None) -> None:
        with self._changed:
            self._busy.discard(key)
            if again_in is None:
                self._alarms.pop(key, None)
            elif (moment := time.monotonic() + again_in) < self._alarms.get(key, float("inf")):
                self._alarms[key] = moment
                heapq.heappush(self._timers, (moment, key))
            self._changed.notify()
