"""A cache of one kind of object, which list and watch requests keep up to date."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from paceline.common.records import Json
from paceline.common.retry import delay_before_retry
from paceline.errors import ClusterError
from paceline.kube.api import Cluster, Refused

T = TypeVar("T")
Key = tuple[str, str]
"""A job's namespace and name."""

_PAGE_SIZE = 100
_WATCH_SECONDS = 300

log = logging.getLogger(__name__)


class Informer(Generic[T]):
    def __init__(
        self,
        cluster: Cluster,
        kind: str,
        labels: str,
        job_of: Callable[[Json], str],
        summarize: Callable[[Json], T],
        on_change: Callable[[Key], None],
    ) -> None:
        """Cache `summarize(object)` for each object, grouped by the job that `job_of` names."""
        self._cluster, self._path, self._labels = cluster, cluster.path(kind), labels
        self._job_of, self._summarize, self._on_change = job_of, summarize, on_change
        self._items: dict[Key, dict[str, tuple[int, T]]] = {}
        self._version = 0
        self._lock = threading.Lock()
        self.has_synced = threading.Event()

    def of_job(self, key: Key) -> dict[str, T]:
        with self._lock:
            return {name: item for name, (_, item) in self._items.get(key, {}).items()}

    def record_write(self, data: Json) -> None:
        """Cache our own write, so that the next pass sees it even if the watch lags."""
        with self._lock:
            if _version_of(data) > self._version:
                self._put(data)

    def run(self) -> None:
        failures, must_list = 0, True
        while True:
            try:
                if must_list:
                    self.relist()
                began, must_list = time.monotonic(), False
                self.watch()
                failures = 0 if time.monotonic() - began > 1 else failures + 1
            except ClusterError as error:
                must_list = must_list or isinstance(error, Refused)  # such as 410: too far behind
                failures += 1
                if not (isinstance(error, Refused) and error.status == 410):
                    log.warning("cannot watch %s: %s", self._path, error)
            time.sleep(delay_before_retry(max(failures - 1, 0)))

    def relist(self) -> None:
        """Replace the cache by a full list, and report every job as changed."""
        listed: dict[Key, dict[str, tuple[int, T]]] = {}
        query = {"labelSelector": self._labels, "limit": _PAGE_SIZE, "continue": ""}
        while True:
            page = self._cluster.json("GET", self._path, f"list {self._path}", query)
            for data in page["items"]:
                items = listed.setdefault(self._key_of(data), {})
                items[data["metadata"]["name"]] = (_version_of(data), self._summarize(data))
            if not (token := page["metadata"].get("continue")):
                break
            query["continue"] = token
        with self._lock:
            before, self._items, self._version = self._items, listed, _version_of(page)
            for key, items in before.items():
                for name, entry in items.items():
                    if entry[0] > self._version:  # written by us during the list
                        self._items.setdefault(key, {})[name] = entry
            keys = before.keys() | listed.keys()
        self.has_synced.set()
        for key in keys:
            self._on_change(key)

    def watch(self) -> None:
        """Apply changes to the cache until the server ends the watch."""
        query = {"labelSelector": self._labels, "resourceVersion": str(self._version)}
        for kind, data in self._cluster.watch(self._path, query, _WATCH_SECONDS):
            with self._lock:
                self._version = _version_of(data)
                has_changed = kind != "BOOKMARK" and self._put(data, is_gone=kind == "DELETED")
            if has_changed:
                self._on_change(self._key_of(data))

    def _put(self, data: Json, is_gone: bool = False) -> bool:
        """Update the cache. Return True if the change could matter to the job."""
        key, name = self._key_of(data), data["metadata"]["name"]
        items = self._items.setdefault(key, {})
        version, before = items.get(name, (0, None))
        if version > _version_of(data):
            return False
        if is_gone:
            items.pop(name, None)
            if not items:
                del self._items[key]
            return True
        items[name] = (_version_of(data), self._summarize(data))
        return items[name][1] != before

    def _key_of(self, data: Json) -> Key:
        return data["metadata"]["namespace"], self._job_of(data)


def _version_of(data: Json) -> int:
    return int(data["metadata"]["resourceVersion"])
