"""Run work that may hang on a cluster in the background, so that no request waits long."""

import concurrent.futures
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from paceline.errors import PacelineError, store_errors

T = TypeVar("T")

_SECONDS_TO_COLLECT = 5.0


class Pending(Exception):
    """The work goes on. Asking again joins it."""


class Task(Generic[T]):
    """One call on a daemon thread. A thread of a pool would hold up Ctrl-C."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._ended: float | None = None
        threading.Thread(target=self._do, args=(work,), name="task", daemon=True).start()

    def is_older_than(self, seconds: float) -> bool:
        return self._ended is not None and time.monotonic() - self._ended > seconds

    def result(self, timeout: float) -> T:
        if not concurrent.futures.wait([self._future], timeout).done:
            raise Pending
        return self._future.result()

    def _do(self, work: Callable[[], T]) -> None:
        try:
            with store_errors():
                self._future.set_result(work())
        except Exception as error:
            self._future.set_exception(error)
        self._ended = time.monotonic()


class Tasks:
    """Runs one task at a time for each key, however often a page asks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[Hashable, Task[Any]] = {}

    def ask(self, key: Hashable, work: Callable[[], Any], timeout: float) -> Any:
        with self._lock:
            self._open = {
                k: each
                for k, each in self._open.items()
                if not each.is_older_than(_SECONDS_TO_COLLECT)
            }
            task = self._open[key] = self._open.get(key) or Task(work)
        is_pending = False
        try:
            return task.result(timeout)
        except Pending:
            is_pending = True
            raise
        finally:
            with self._lock:
                if not is_pending and self._open.get(key) is task:
                    del self._open[key]


class Latest(Generic[T]):
    """A cached answer from a cluster. `look` never waits, and refreshes a stale answer."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._lock = seconds, threading.Lock()
        self._task: Task[T] | None = None
        self.value: T | None = None
        self.error: str | None = None
        self.is_pending = True
        self._began = 0.0

    @property
    def seconds_waited(self) -> float:
        return time.monotonic() - self._began if self.is_pending else 0.0

    @property
    def has_answered(self) -> bool:
        return self.value is not None or self.error is not None

    def look(self, work: Callable[[], T], *, renews: bool = True) -> "Latest[T]":
        with self._lock:
            if self._task:
                try:
                    self.value, self.error, self.is_pending = self._task.result(0), None, False
                except Pending:
                    pass
                except Exception as error:
                    self.error, self.is_pending = explain(error), False
            if self._task is None or (renews and self._task.is_older_than(self._seconds)):
                self._task, self._began, self.is_pending = Task(work), time.monotonic(), True
        return self


def explain(error: Exception) -> str:
    if isinstance(error, PacelineError):
        return str(error)
    return f"{type(error).__name__}: {error}. Try the same with the command line, which says more."
