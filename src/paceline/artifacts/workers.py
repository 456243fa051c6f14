"""A few threads for many small tasks. Unlike an executor, they never hold a future for each."""

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
_THREADS = 8


def for_each(items: Iterable[T], task: Callable[[T], None]) -> None:
    """The first failure ends it, once the tasks under way have ended. Ctrl-C does at once."""
    pending, lock, failures = iter(items), threading.Lock(), list[BaseException]()

    def work() -> None:
        try:
            while not failures:
                with lock:
                    taken = next(([item] for item in pending), None)
                if taken is None:
                    return
                task(taken[0])
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=work, daemon=True) for _ in range(_THREADS)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except BaseException as interruption:
        failures.append(interruption)
        raise
    if failures:
        raise failures[0]
