"""Put the datasets of `--data` in place as a pod starts: once for each file system."""

import os
from pathlib import Path
from typing import IO

from paceline.artifacts.pulling import Destination, pull
from paceline.artifacts.resolve import source_of_uri
from paceline.artifacts.sources import FileSource, StoredSource
from paceline.common.console import tell
from paceline.errors import (
    InvalidValue,
    NotFound,
    PacelineError,
    Unreachable,
    UsageError,
    store_errors,
)
from paceline.job.plan import DATA_VARIABLE, DataMount, Plan
from paceline.store.catalog import UsedData
from paceline.store.runs import RunFolder, Store

_in_use: list[IO[bytes]] = []


def stage(run: RunFolder, plan: Plan) -> None:
    for index, mount in enumerate(plan.data):
        target = Destination(Path(plan.as_run_here().workdir, mount.path))
        try:
            with store_errors():
                _stage(run, mount, target)
        except PacelineError as error:
            # A source that has served this run will be back. Any other may be a wrong address.
            may_pass = isinstance(error, Unreachable) and run.attempts.history()
            kind = Unreachable if may_pass else UsageError
            raise kind(f"--data {mount.source} could not be staged: {error}") from None
        _in_use.append(target.use())
        if index == 0:
            os.environ[DATA_VARIABLE] = str(target.path)


def _stage(run: RunFolder, mount: DataMount, target: Destination) -> None:
    record = run.data.record(mount)
    if (used := record.read()) and target.holds(used.digest):
        return  # without asking the source, which may have changed or gone
    source = _source(run, mount)
    record.create(
        UsedData(mount.source, mount.path, source.digest, len(source.entries), source.size)
    )
    if (used := record.read()) and used.digest != source.digest:
        raise InvalidValue(
            "it has changed since the run first used it. Restore it or, to train on the new "
            f"files, give --data again to `paceline resume {run.name}`."
        )
    tell(str(pull(source, target.path)))


def _source(run: RunFolder, mount: DataMount) -> FileSource:
    if mount.digest is None:
        return source_of_uri(mount.source)
    datasets = Store.holding(run).datasets
    if version := datasets.with_digest(mount.source.partition(":")[0], mount.digest):
        return StoredSource(datasets, version)
    raise NotFound(f"it has been removed from {datasets.folder}. Push those files again.")
