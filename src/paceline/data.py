"""Datasets: named, immutable versions in the store, and verified copies from anywhere.

`where` takes `store`, `on`, `profile`, `kube_context` and `namespace`, as `submit` does.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline.artifacts import pulling, pushing
from paceline.artifacts.resolve import source_at
from paceline.artifacts.sources import DataFile, FileSource, FolderSource, files_of
from paceline.common.console import tell
from paceline.errors import store_errors
from paceline.job.plan import CLAIM_SCHEME, RUN_FOLDER_VARIABLE
from paceline.store.catalog import Version
from paceline.store.folder import Folder
from paceline.store.runs import RunFolder, Store

__all__ = ["DataFile", "Version", "files", "ls", "pull", "push", "rm"]


def push(name: str, source: str | os.PathLike[str], **where: Any) -> Version:
    """Store a folder, a file or a URL as the next version, unless the latest has these files."""
    if os.path.lexists(source):  # or `push NAME NAME` would find the dataset, the second time
        source = Path(source)
    with store_errors():
        datasets = store_at(where, to_write=True).datasets
        version, is_new = pushing.push(datasets, datasets.checked(name), source_in(source, where))
    if not is_new:
        tell(f"{version} already has these files, and is whole.")
    return version


def pull(
    source: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    env: Mapping[str, str] | None = None,
    **where: Any,
) -> None:
    """Copy a dataset, a URL or a path into `folder`.

    A `claim://NAME/FOLDER` is filled by a pod, which gets the environment variables `env`.
    """
    with store_errors():
        if str(folder).startswith(CLAIM_SCHEME):
            from paceline.client.stores import pull_by_job

            pull_by_job(str(source), str(folder), where, env)
        else:
            tell(f"{pulling.pull(source_in(source, where), folder)}.")


def files(source: str | os.PathLike[str], **where: Any) -> list[DataFile]:
    """List the files by name, to read them where they are. Such reads are not verified."""
    with store_errors():
        return files_of(source_in(source, where))


def ls(name: str | None = None, **where: Any) -> list[Version]:
    with store_errors():
        datasets = store_at(where).datasets
        return datasets.versions(name and datasets.find(name).name)


def rm(reference: str, *, every: bool = False, **where: Any) -> list[Version]:
    """Remove NAME:VERSION. With `every`, all of NAME."""
    with store_errors():
        store = store_at(where)
        removed = store.datasets.remove(reference, every=every)
        for version in removed:
            pulling.remove_unless_in_use(store.staged(version.digest))
        return removed


# These serve `models` too. A pod has no client, so it is imported only outside a job.


def own_run() -> RunFolder | None:
    """Return the run that this process is a part of."""
    location = os.environ.get(RUN_FOLDER_VARIABLE)
    return RunFolder(Folder.at(location)) if location else None


def store_at(where: Mapping[str, Any], *, to_write: bool = False) -> Store:
    """Return the store that `where` chooses. Inside a job, the default is the run's own."""
    if (run := own_run()) and where.keys() <= {"store"}:
        return Store(where["store"]) if where.get("store") else Store.holding(run.search_run())
    from paceline.client.stores import chosen_store

    return chosen_store(where, to_write=to_write)


def source_in(text: str | os.PathLike[str], where: Mapping[str, Any]) -> FileSource:
    """Return the files that a path, a URL or a dataset's name stands for."""
    if str(text).startswith(CLAIM_SCHEME):
        from paceline.client.stores import folder_at

        return FolderSource(folder_at(str(text), where))
    given = text if isinstance(text, str) else os.path.abspath(text)  # noqa: PTH100
    return source_at(given, lambda: store_at(where).datasets)
