"""Where the datasets of a local run lie: at their paths if those can be made, else in the store."""

import hashlib
import os
from pathlib import Path, PurePosixPath

from paceline.backends.host import sandbox
from paceline.backends.host.sandbox import Binding
from paceline.errors import InvalidValue
from paceline.job.plan import DataMount, Plan
from paceline.store.runs import Store


def data_bindings(plan: Plan, store: Store) -> list[Binding]:
    """For paths such as /data, which are meant for a pod. Runs share these copies."""
    bindings = []
    for wish in (wish for wish in plan.data if not _is_of_this_machine(wish)):
        if not sandbox.bubblewrap():
            raise InvalidValue(
                f"{wish.path} cannot be made on this machine. Install bubblewrap, or write --data "
                f"{wish.source}:./data. The script finds the folder in $PACELINE_DATA."
            )
        key = wish.digest or hashlib.sha256(wish.source.encode()).hexdigest()
        (folder := Path(store.staged(key).path)).mkdir(parents=True, exist_ok=True)
        bindings.append(Binding(PurePosixPath(wish.path), folder))
    return bindings


def _is_of_this_machine(wish: DataMount) -> bool:
    path = Path(wish.path)
    if not path.is_absolute():
        return True
    nearest = next(each for each in (path, *path.parents) if each.exists())
    return nearest != Path("/") and os.access(nearest, os.W_OK)
