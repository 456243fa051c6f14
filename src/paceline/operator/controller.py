"""The leader's threads: informers fill a work queue, and workers run a pass for each job in it."""

import heapq
import logging
import random
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from paceline.common.records import Json
from paceline.common.retry import Clock, delay_before_retry
from paceline.errors import PacelineError
from paceline.kube.api import Cluster, Refused, selector
from paceline.kubeflow.api_objects import name_of
from paceline.operator import state
from paceline.operator.events import EventRecorder
from paceline.operator.informer import Informer, Key
from paceline.operator.job_pass import Context, JobPass
from paceline.operator.scheduling import AUTOSCALER, POD_GROUP, Gang

T = TypeVar("T")

_WORKERS = 4
_RESYNC_SECONDS = 600.0
_SHORTEST_RETRY_SECONDS = 0.2

log = logging.getLogger(__name__)


class Controller:
    def __init__(
        self,
        cluster: Cluster,
        watched: str | None,
        gang: Gang | None,
        is_leader: Callable[[], bool],
        clock: Clock = time,
    ) -> None:
        self.queue, self.events, self.passes = WorkQueue(clock), EventRecorder(cluster), 0
        self._is_leader, self._clock = is_leader, clock
        self._failures: dict[Key, int] = {}
        self._threads: list[threading.Thread] = []
        scope, labels = cluster.within(watched), selector(state.OPERATOR_LABELS)

        def owned(kind: str, summarize: Callable[[Json], T]) -> Informer[T]:
            return Informer(scope, kind, labels, state.job_of, summarize, self.queue.add)

        kinds = ("Service", AUTOSCALER, *([POD_GROUP] if gang else []))
        others = {kind: owned(kind, state.summarize) for kind in kinds}
        pods = owned("Pod", state.summarize_pod)
        jobs = Informer(
            scope, "PyTorchJob", "", name_of, state.without_managed_fields, self.queue.add
        )
        self._context = Context(cluster, self.events, gang, jobs, pods, others)
        self.informers: list[Informer[Any]] = [jobs, pods, *others.values()]

    def start(self) -> None:
        tasks = [*(each.run for each in self.informers), self.events.run]
        for task in (*tasks, *[self._work] * _WORKERS):
            self._threads.append(threading.Thread(target=task, daemon=True))
            self._threads[-1].start()

    @property
    def is_alive(self) -> bool:
        return all(thread.is_alive() for thread in self._threads)

    def process(self, key: Key) -> None:
        """Handle a job that was taken from the queue, and schedule its next pass."""
        self.queue.done(key, self._run_pass(key) if self._is_leader() else 1.0)

    def _work(self) -> None:
        for informer in self.informers:
            informer.has_synced.wait()
        while True:
            self.process(self.queue.take())

    def _run_pass(self, key: Key) -> float | None:
        """Return the seconds until the job's next pass. An error delays only this job."""
        data = self._context.jobs.of_job(key).get(key[1])
        failures = self._failures.pop(key, 0)
        if data is None or not state.is_ours(data):
            self.events.forget(key)
            return None
        self.passes += 1
        try:
            wake_at = JobPass(self._context, data, self._clock.time()).run()
        except Exception as error:
            is_stale = isinstance(error, Refused) and error.status in (404, 409)
            if not is_stale:
                log.warning("%s/%s: %s", *key, error, exc_info=not isinstance(error, PacelineError))
            self._failures[key] = failures + 1
            return max(delay_before_retry(failures), _SHORTEST_RETRY_SECONDS)
        resync = _RESYNC_SECONDS * random.uniform(0.5, 1.0)  # jitter, so that jobs do not bunch up
        return resync if wake_at is None else min(resync, wake_at - self._clock.time())


class WorkQueue:
    """The jobs that need a pass. Each is queued at most once, and has one worker at a time."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._changed = clock, threading.Condition()
        self._due: dict[Key, None] = {}
        self._busy: set[Key] = set()
        self._wake_times: dict[Key, float] = {}
        self._timers: list[tuple[float, Key]] = []
        """A heap. An entry is stale unless it matches `_wake_times`."""

    def add(self, key: Key) -> None:
        with self._changed:
            self._due[key] = None
            self._changed.notify()

    def poll(self) -> Key | None:
        """Return a job that is due, if any. No one else gets it until `done` is called."""
        with self._changed:
            while self._timers and self._timers[0][0] <= self._clock.monotonic():
                moment, key = heapq.heappop(self._timers)
                if self._wake_times.get(key) == moment:
                    del self._wake_times[key]
                    self._due[key] = None
            if ready := next((key for key in self._due if key not in self._busy), None):
                del self._due[ready]
                self._busy.add(ready)
                self._changed.notify()  # another worker must now wait for the next timer
            return ready

    def take(self) -> Key:
        """Block until `poll` returns a job."""
        with self._changed:
            while (key := self.poll()) is None:
                timeout = self._timers[0][0] - self._clock.monotonic() if self._timers else None
                self._changed.wait(timeout)
            return key

    def done(self, key: Key, again_in: float | None) -> None:
        """Release a job, and queue it again within `again_in` seconds. None cancels its timer."""
        with self._changed:
            self._busy.discard(key)
            if again_in is None:
                self._wake_times.pop(key, None)
            else:
                moment = self._clock.monotonic() + again_in
                if moment < self._wake_times.get(key, float("inf")):
                    self._wake_times[key] = moment
                    heapq.heappush(self._timers, (moment, key))
            self._changed.notify()
