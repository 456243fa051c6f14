"""The store behind `paceline.data` and `paceline.models`, which work inside a job too."""

import os
from collections.abc import Mapping
from typing import Any

from paceline.artifacts.resolve import source_at
from paceline.artifacts.sources import FileSource, FolderSource
from paceline.job.plan import CLAIM_SCHEME, RUN_FOLDER_VARIABLE
from paceline.store.folder import Folder
from paceline.store.runs import RunFolder, Store


def own_run() -> RunFolder | None:
    location = os.environ.get(RUN_FOLDER_VARIABLE)
    return RunFolder(Folder.at(location)) if location else None


def store_at(where: Mapping[str, Any], *, to_write: bool = False) -> Store:
    """Inside a job it is the run's own, unless another is named. A pod has no client."""
    if (run := own_run()) and where.keys() <= {"store"}:
        return Store(where["store"]) if where.get("store") else Store.holding(run.search_run())
    from paceline.client.stores import chosen_store

    return chosen_store(where, to_write=to_write)


def source_in(text: str | os.PathLike[str], where: Mapping[str, Any]) -> FileSource:
    if str(text).startswith(CLAIM_SCHEME):
        from paceline.client.stores import claim_folder

        return FolderSource(claim_folder(str(text), where))
    given = text if isinstance(text, str) else os.path.abspath(text)  # noqa: PTH100
    return source_at(given, lambda: store_at(where).datasets)
