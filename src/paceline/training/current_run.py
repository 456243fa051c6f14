"""The run that this process belongs to, if `paceline run` started it."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

from paceline.job.plan import MIRROR_VARIABLE, RUN_FOLDER_VARIABLE, Plan
from paceline.store.folder import Folder
from paceline.store.runs import RunFolder, Store


@dataclass(frozen=True)
class CurrentRun:
    files: RunFolder
    plan: Plan

    @property
    def trial_id(self) -> int:
        """As Determined's checkpoints record it. Only a run from a config has one."""
        return self.plan.number if self.plan.experiment else 0

    def writable(self, folder: Folder) -> Path:
        """A folder of the run as a path. For an object store, the pod's mirror of it."""
        return Path(
            folder.path if folder.is_local else Path(os.environ[MIRROR_VARIABLE], folder.name)
        )

    def tensorboard_path(self, rank: int) -> Path:
        path = self.writable(self.files.tensorboard) / f"rank-{rank}"
        path.mkdir(parents=True, exist_ok=True)
        return path


def find_checkpoint(checkpoint_id: str) -> Folder | None:
    """In this run, in its store, and then in this machine's."""
    run = current_run()
    homes: list[RunFolder | Store] = [Store()]
    if run:
        homes[:0] = [run.files, Store.holding(run.files.search_run())]
    found = (home.find_checkpoint(checkpoint_id) for home in homes)
    return next(filter(None, found), None)


def note_resumable() -> None:
    """Tell the launchers that a restart goes on from a checkpoint, and so does no harm."""
    if (run := current_run()) and not run.files.has_resumable_script():
        run.files.resumable.write({})


@functools.cache
def current_run() -> CurrentRun | None:
    location = os.environ.get(RUN_FOLDER_VARIABLE)
    if not location:
        return None
    files = RunFolder(Folder.at(location))
    return CurrentRun(files, files.plan())
