"""The run that this process belongs to, if `paceline run` started it."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

from paceline.plan import MIRROR_VARIABLE, RUN_FOLDER_VARIABLE, Plan
from paceline.store.folder import Folder
from paceline.store.runs import RunFolder


@dataclass(frozen=True)
class CurrentRun:
    files: RunFolder
    plan: Plan

    def writable(self, folder: Folder) -> Path:
        """A folder of the run as a path. For an object store, the pod's mirror of it."""
        return Path(
            folder.path if folder.is_local else Path(os.environ[MIRROR_VARIABLE], folder.name)
        )


@functools.cache
def current_run() -> CurrentRun | None:
    location = os.environ.get(RUN_FOLDER_VARIABLE)
    if not location:
        return None
    files = RunFolder(Folder.at(location))
    return CurrentRun(files, files.plan())
