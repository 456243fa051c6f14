"""Tell a store on this machine from one that a backend has to reach."""

import os
from typing import Any

from paceline.backends.base import Backend
from paceline.backends.table import backend_at, name_for_store
from paceline.errors import InvalidValue
from paceline.store.runs import RunFolder, Store

PathLike = str | os.PathLike[str]


def is_remote(location: object) -> bool:
    return "://" in str(location) and not str(location).startswith("file://")


def local_store(location: PathLike | None) -> Store:
    """Return the store in this folder, or else in $PACELINE_HOME. A URL is refused."""
    if is_remote(url := Store.location(location)):
        raise InvalidValue(
            f"the store {url} is no folder on this machine, which a local run needs. For a "
            f"cluster, give it by --store together with --on {name_for_store(url)}."
        )
    return Store(url)


def store_here(location: PathLike | None) -> Store:
    """Return this machine's store, for a command whose --store may be a URL."""
    return local_store(None if is_remote(location) else location)


def backend_of(entry: RunFolder) -> Backend[Any]:
    """Return the backend of a run in this machine's store."""
    return backend_at(entry.pointer.read(), Store.holding(entry))
