"""Datasets: named, immutable versions in the store, and verified copies from anywhere.

`where` takes `store`, `on`, `profile`, `kube_context` and `namespace`, as `submit` does.
"""

import os
from pathlib import Path
from typing import Any

from paceline.artifacts import pulling, pushing
from paceline.artifacts.sources import DataFile, files_of
from paceline.common.console import tell
from paceline.errors import store_errors
from paceline.job.plan import CLAIM_SCHEME
from paceline.store.catalog import Version
from paceline.whereabouts import source_in, store_at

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


def pull(source: str | os.PathLike[str], folder: str | os.PathLike[str], **where: Any) -> None:
    """Copy a dataset, a URL or a path into `folder`, which may be `claim://NAME/FOLDER`."""
    with store_errors():
        if str(folder).startswith(CLAIM_SCHEME):
            from paceline.client.stores import pull_into_claim

            pull_into_claim(str(source), str(folder), where)
        else:
            tell(f"{pulling.pull(source_in(source, where), folder)}.")


def files(source: str | os.PathLike[str], **where: Any) -> list[DataFile]:
    """To read where they are, sorted by name. Such reads are not checked against checksums."""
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
