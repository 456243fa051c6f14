"""Work that may hang on a cluster is done aside, so that no request waits long for it."""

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


class Errand(Generic[T]):
    """On a daemon thread, since a pool's would hold up Ctrl-C."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._ended: float | None = None
        threading.Thread(target=self._do, args=(work,), name="errand", daemon=True).start()

    def is_older_than(self, seconds: float) -> bool:
        return self._ended is not None and time.monotonic() - self._ended > seconds

    def result(self, patience: float) -> T:
        if not concurrent.futures.wait([self._future], patience).done:
            raise Pending
        return self._future.result()

    def _do(self, work: Callable[[], T]) -> None:
        try:
            with store_errors():
                self._future.set_result(work())
        except Exception as error:
            self._future.set_exception(error)
        self._ended = time.monotonic()


class Errands:
    """One at a time for each key, however often a page asks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[Hashable, Errand[Any]] = {}

    def ask(self, key: Hashable, work: Callable[[], Any], patience: float) -> Any:
        with self._lock:
            self._open = {
                k: each
                for k, each in self._open.items()
                if not each.is_older_than(_SECONDS_TO_COLLECT)
            }
            errand = self._open[key] = self._open.get(key) or Errand(work)
        is_pending = False
        try:
            return errand.result(patience)
        except Pending:
            is_pending = True
            raise
        finally:
            with self._lock:
                if not is_pending and self._open.get(key) is errand:
                    del self._open[key]


class Latest(Generic[T]):
    """The last answer from afar. Looking never waits, and has an old answer renewed."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._lock = seconds, threading.Lock()
        self._errand: Errand[T] | None = None
        self.value: T | None = None
        self.error: str | None = None
        self.is_pending = True
        self._began = 0.0

    @property
    def seconds_waited(self) -> float:
        return time.monotonic() - self._began if self.is_pending else 0.0

    def look(self, work: Callable[[], T]) -> "Latest[T]":
        with self._lock:
            if self._errand:
                try:
                    self.value, self.error, self.is_pending = self._errand.result(0), None, False
                except Pending:
                    pass
                except Exception as error:
                    self.error, self.is_pending = explain(error), False
            if self._errand is None or self._errand.is_older_than(self._seconds):
                self._errand, self._began, self.is_pending = Errand(work), time.monotonic(), True
        return self


def explain(error: Exception) -> str:
    if isinstance(error, PacelineError):
        return str(error)
    return f"{type(error).__name__}: {error}. Try the same with the command line, which says more."
