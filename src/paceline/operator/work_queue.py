"""Jobs that need a pass, now or at a set time. One job is never in two hands at once."""

import heapq
import threading
import time

from paceline.operator.informer import Key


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
