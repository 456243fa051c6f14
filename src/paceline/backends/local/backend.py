"""The local backend: fit a job to this machine's cores, GPUs and folders."""

import dataclasses
import hashlib
import os
import tempfile
from pathlib import Path, PurePosixPath

from paceline.backends.base import Request
from paceline.backends.host import sandbox
from paceline.backends.host.backend import HostBackend
from paceline.backends.host.sandbox import Binding
from paceline.common.hardware import gpu_devices, usable_cores
from paceline.errors import InvalidValue
from paceline.job.options import Options
from paceline.job.plan import DataMount, Plan
from paceline.job.spec import Submission
from paceline.store.runs import RunFolder, Store


class LocalBackend(HostBackend):
    controller_module = "paceline.backends.local.controller"

    def fit(self, submission: Submission, options: Options) -> Submission:
        plan, wanted = submission.job.plan, submission.requirements
        if wanted and plan.launch == 1:
            unmade = config_bindings(submission, self.local)[1]
            if keys := [*wanted.unused_keys_without_container, *unmade]:
                note = f"these keys have no effect here: {', '.join(keys)}."
                submission = submission.with_notes(note)
        if plan.search is None:
            return submission
        # As many trials at once as have a GPU for each rank or, without any, a core.
        room = (len(gpu_devices()) or usable_cores()) // (plan.nodes * plan.nproc)
        lanes = max(min(plan.search.most_at_once, room), 1)
        return submission.with_plan(search=dataclasses.replace(plan.search, lanes=lanes))

    def prepare(self, submission: Submission, files: RunFolder | None) -> Request:
        data_bindings(submission.job.plan, self.local)  # refuses a path that cannot be made
        return super().prepare(submission, files)


def config_bindings(submission: Submission, store: Store) -> tuple[list[Binding], list[str]]:
    """Return the config's bind mounts that can be made here, and the keys of the others."""
    workdir, wanted = submission.job.plan.workdir, submission.requirements
    made, unmade = [], []
    for index, mount in enumerate(wanted.bind_mounts if wanted else ()):
        target = PurePosixPath(os.path.normpath(Path(workdir, mount.path)))
        is_there = Path(mount.host_path).exists()
        if is_there and Path(target).resolve() == Path(mount.host_path).resolve():
            continue
        needed = (tempfile.gettempdir(), store.folder.path, workdir)
        if is_there and sandbox.bubblewrap() and not sandbox.would_hide(target, needed):
            made.append(Binding(target, Path(mount.host_path), mount.read_only))
        else:
            why = "it would hide the run's files" if sandbox.bubblewrap() else "it needs bubblewrap"
            unmade.append(
                f"bind_mounts[{index}] ({why if is_there else f'there is no {mount.host_path}'})"
            )
    return made, unmade


def data_bindings(plan: Plan, store: Store) -> list[Binding]:
    """Bind a `--data` path such as /data, which is meant for a pod, to a copy that runs share."""
    bindings = []
    for mount in (each for each in plan.data if not _can_be_made(each)):
        if not sandbox.bubblewrap():
            raise InvalidValue(
                f"{mount.path} cannot be made on this machine. Install bubblewrap, or write --data "
                f"{mount.source}:./data. The script finds the folder in $PACELINE_DATA."
            )
        key = mount.digest or hashlib.sha256(mount.source.encode()).hexdigest()
        (folder := Path(store.staged(key).path)).mkdir(parents=True, exist_ok=True)
        bindings.append(Binding(PurePosixPath(mount.path), folder))
    return bindings


def _can_be_made(mount: DataMount) -> bool:
    path = Path(mount.path)
    if not path.is_absolute():
        return True
    nearest = next(each for each in (path, *path.parents) if each.exists())
    return nearest != Path("/") and os.access(nearest, os.W_OK)
