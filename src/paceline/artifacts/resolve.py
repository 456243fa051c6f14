"""Resolve a path, URL or name to a source, and pin a job's datasets to their versions."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.artifacts.pushing import push
from paceline.artifacts.sources import FileSource, FolderSource, PathSource, StoredSource
from paceline.common.console import tell
from paceline.errors import InvalidValue, NotFound
from paceline.job.plan import DataMount
from paceline.store.catalog import Catalog, Version, is_reference
from paceline.store.folder import Folder
from paceline.store.runs import Store

if TYPE_CHECKING:
    from paceline.job.spec import Submission


def source_at(text: str, datasets: Callable[[], Catalog]) -> FileSource:
    """Resolve what a user typed. A bare word is a dataset's name or, if none has it, a path."""
    if is_reference(text):
        try:
            return StoredSource(catalog := datasets(), catalog.find(text))
        except NotFound:
            if not os.path.exists(text):  # noqa: PTH110
                raise
    return source_of_uri(text)


def source_of_uri(text: str) -> FileSource:
    scheme = text.partition("://")[0].lower() if "://" in text else "file"
    if not text:
        raise InvalidValue("the source is empty. Give a path, a URL or a dataset's name.")
    if scheme == "file":
        return PathSource(Folder.at(text.removeprefix("file://")))
    from paceline.artifacts import remote  # HTTP and TLS are slow to import

    if scheme == "s3":
        return remote.S3Source(f"s3://{text.partition('://')[2]}")
    if scheme == "hf":
        return remote.HubSource(text)
    try:
        is_http = scheme in ("http", "https")
        return remote.HttpSource(text) if is_http else FolderSource(Folder.at(text))
    except InvalidValue:
        raise
    except (ImportError, ValueError) as error:
        raise InvalidValue(
            f"that {scheme}:// URL cannot be read: {error}. Give s3://, hf://, https:// or a path."
        ) from None


def pin_datasets(submission: "Submission", home: Store, other: Store | None = None) -> "Submission":
    """Pin named datasets to their versions in `home`. One that it lacks is copied from `other`."""
    plan = submission.job.plan
    mounts = [_pinned(mount, home, other) if mount.is_named else mount for mount in plan.data]
    return submission.with_job(plan=dataclasses.replace(plan, data=mounts))


def _pinned(mount: DataMount, home: Store, other: Store | None) -> DataMount:
    ours, theirs = _lookup(mount, home), other and _lookup(mount, other)
    if ours is None and other and theirs:
        tell(f"copying the dataset {theirs} to {home.folder}.")
        ours = push(home.datasets, theirs.name, StoredSource(other.datasets, theirs))[0]
    elif ours and theirs and ours.digest != theirs.digest and other:
        tell(f"using {ours} of {home.folder}, which differs from {theirs} of {other.folder}.")
    if ours is None and mount.digest is None:
        if Path(mount.source).exists():
            raise NotFound(f"no dataset is named {mount.source}. For the path, write ./ before it.")
        ours = home.datasets.find(mount.source)
    return dataclasses.replace(mount, source=str(ours), digest=ours.digest) if ours else mount


def _lookup(mount: DataMount, store: Store) -> Version | None:
    if mount.digest:
        return store.datasets.with_digest(mount.source.partition(":")[0], mount.digest)
    try:
        return store.datasets.find(mount.source)
    except NotFound:
        return None
