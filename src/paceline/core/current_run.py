"""The run that this process belongs to, if `paceline run` started it."""

import functools
import os
from dataclasses import dataclass

from paceline.plan import RUN_FOLDER_VARIABLE, Plan
from paceline.store.folder import Folder
from paceline.store.runs import RunFolder


@dataclass(frozen=True)
class CurrentRun:
    files: RunFolder
    plan: Plan


@functools.cache
def current_run() -> CurrentRun | None:
    location = os.environ.get(RUN_FOLDER_VARIABLE)
    if not location:
        return None
    files = RunFolder(Folder.at(location))
    return CurrentRun(files, files.plan())
