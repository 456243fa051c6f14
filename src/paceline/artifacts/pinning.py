"""Tie the named datasets of a job to their versions, in the store that its pods read."""

import dataclasses
from pathlib import Path

from paceline.artifacts.from_folder import StoredSource
from paceline.artifacts.pushing import push
from paceline.common.console import tell
from paceline.errors import NotFound
from paceline.job.plan import DataMount
from paceline.job.spec import Submission
from paceline.store.catalog import Version
from paceline.store.runs import Store


def pin_datasets(submission: Submission, home: Store, other: Store | None = None) -> Submission:
    """A dataset that `home` lacks is copied from `other`."""
    plan = submission.job.plan
    wishes = [_tied(wish, home, other) if wish.is_named else wish for wish in plan.data]
    return submission.with_job(plan=dataclasses.replace(plan, data=wishes))


def _tied(wish: DataMount, home: Store, other: Store | None) -> DataMount:
    ours, theirs = _lookup(wish, home), other and _lookup(wish, other)
    if ours is None and other and theirs:
        tell(f"copying the dataset {theirs} to {home.folder}.")
        ours = push(home.datasets, theirs.name, StoredSource(other.datasets, theirs))[0]
    elif ours and theirs and ours.digest != theirs.digest and other:
        tell(f"using {ours} of {home.folder}, which differs from {theirs} of {other.folder}.")
    if ours is None and wish.digest is None:
        if Path(wish.source).exists():
            raise NotFound(f"no dataset is named {wish.source}. For the path, write ./ before it.")
        ours = home.datasets.find(wish.source)
    return dataclasses.replace(wish, source=str(ours), digest=ours.digest) if ours else wish


def _lookup(wish: DataMount, store: Store) -> Version | None:
    if wish.digest:
        return store.datasets.with_digest(wish.source.partition(":")[0], wish.digest)
    try:
        return store.datasets.find(wish.source)
    except NotFound:
        return None
