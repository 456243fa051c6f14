"""The store that `data` and `models` act on, chosen as `run` chooses a run's."""

import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline.backends.table import name_for_store
from paceline.client.configure import backend_for
from paceline.client.locations import is_remote
from paceline.client.submission import submit
from paceline.errors import InvalidValue, PacelineError
from paceline.job.status import State
from paceline.store.folder import Folder
from paceline.store.runs import Store


def chosen_store(where: Mapping[str, Any], *, to_write: bool) -> Store:
    """Return the `store` that is named, or else that of the backend that `where` chooses."""
    given, backend = where.get("store"), backend_for(where)
    if not given or is_remote(given):
        return backend.shared_store(to_write=to_write)
    if not to_write and not Path(backend.local.folder.path).is_dir():
        raise InvalidValue(f"there is no store at {given}. Check the path.")
    return backend.local


def folder_at(url: str, where: Mapping[str, Any]) -> Folder:
    """Return a folder that only a backend can reach, such as claim://NAME/FOLDER."""
    return backend_for({**where, "store": url}).shared_store(to_write=False).folder


def pull_by_job(
    source: str, url: str, where: Mapping[str, Any], env: Mapping[str, str] | None
) -> None:
    """Fill such a folder by a short run, so that the bytes do not pass through this machine."""
    mounting, path = backend_for({**where, "store": url}).mounting_store()
    keywords = {**where, **mounting, "on": name_for_store(url), "nproc": 1, "nodes": 1, "env": env}
    with tempfile.TemporaryDirectory(prefix="paceline-") as code:
        (script := Path(code, "pull.py")).touch()  # staging the data is all that it does
        name = f"pull-{uuid.uuid4().hex[:6]}"
        run = submit(script, name=name, data=[f"{source}:{path}"], **keywords)
    try:
        status = run.wait(logs=True)
    finally:
        run.remove(force=True)
    if status.state is not State.SUCCEEDED:
        raise PacelineError(status.cause.message if status.cause else "the copy was stopped.")
