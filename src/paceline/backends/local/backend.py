"""Make, start and inspect runs whose pods are processes on this machine."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.backends.local import claiming, lock
from paceline.backends.status import RunStatus, as_launched, as_lost
from paceline.errors import UsageError
from paceline.lifeline import LIFELINE_VARIABLE
from paceline.records import from_json, to_json
from paceline.store.folder import DamagedFile
from paceline.store.runs import RunFolder, Store
from paceline.words import tell

if TYPE_CHECKING:
    from paceline.job.job import Composed, Job

KILL_REQUEST = ".kill"
CONTROLLER_LOG = "controller.log"


class LocalBackend:
    is_remote = False

    def __init__(self, files: RunFolder) -> None:
        self.files = files

    @classmethod
    def create(
        cls, store: Store, composed: "Composed", *, exact_name: bool, detach: bool
    ) -> "LocalBackend":
        """Make the run and start it. Undetached, it dies with this process."""
        from paceline.backends.code import first_snapshot, save_code
        from paceline.backends.local.config_host import keys_without_effect

        composed = _with_data(composed, store)
        notes, code = _notes(composed, store), first_snapshot(composed.job, store)
        if composed.job.plan.experiment and (
            keys := keys_without_effect(composed.job.plan, store.folder.path)
        ):
            notes.append(f"these keys have no effect here: {', '.join(keys)}.")
        try:
            with claiming.new_run(store, composed.job.name, exact_name) as (run, held):
                plan = dataclasses.replace(
                    composed.job.plan, number=store.claim_run_number(composed.job.plan)
                )
                save_code(run, composed, code)
                job = dataclasses.replace(composed.job, name=run.name, plan=plan)
                status = RunStatus(run.name, time.time())
                _start(run, job, status, composed, held, detach)
        except OSError as error:
            raise UsageError(
                f"the run cannot be made in {store.folder}: {error.strerror}. Make room there, or "
                "choose another folder with --store or PACELINE_HOME."
            ) from None
        tell(*notes)
        return cls(run)

    def relaunch(self, revise: "Callable[[Job], Composed]", *, detach: bool) -> None:
        from paceline.backends.code import code_files, snapshot_if_changed
        from paceline.job.job import Job

        run, status, store = self.files, self.status(), Store.holding(self.files)
        with claiming.at_rest(run, status, claiming.TO_RESUME) as held:
            composed = _with_data(revise(Job.from_json(run.read_job())), store)
            job, notes = composed.job, _notes(composed, store)
            try:
                notes += snapshot_if_changed(run, job, code_files(job, store))
            except (UsageError, OSError) as error:  # the snapshot is only the record
                notes.append(f"the code was not snapshotted again: {error}")
            _start(run, job, status, composed, held, detach)
        tell(*notes)

    def stop(self, *, kill: bool) -> None:
        self._update(lambda job: job.suspended())
        if kill:
            Path(self.files.folder.path, KILL_REQUEST).touch()

    def scale(self, nodes: int) -> None:
        self._update(lambda job: job.scaled(nodes))

    def status(self) -> RunStatus:
        run = self.files
        status = stored_status(run)
        if status.state.is_active and not lock.is_held(run):
            status = stored_status(run)  # it may have ended just now
            if status.state.is_active and not lock.is_held(run):
                return as_lost(status, run.plan().suspended)
        return status

    def shell(self, pod: str | None, command: Sequence[str]) -> int:
        from paceline.backends.local.shell import run_in

        job = self.files.read_job()
        return run_in(job["plan"]["workdir"], self.files, job["source"]["env"], command)

    def remove(self, *, force: bool) -> None:
        while force and self.status().state.is_active:
            self.stop(kill=True)
            time.sleep(0.05)
        with claiming.at_rest(self.files, self.status(), claiming.TO_REMOVE):
            if self.files.former_homes.read():
                from paceline.backends.moving import remove_former_homes

                remove_former_homes(self.files)
            self.files.remove()

    def _update(self, change: "Callable[[Job], Job]") -> None:
        from paceline.job.job import Job

        with lock.editing_job(self.files):
            self.files.job.write(change(Job.from_json(self.files.read_job())).to_json())


def stored_status(run: RunFolder) -> RunStatus:
    with contextlib.suppress(DamagedFile):  # it is not synced while the run is active
        if stored := run.status.read():
            return from_json(RunStatus, stored)
    run.read_job()
    return RunStatus(run.name, Path(run.folder.path).stat().st_mtime)


def _with_data(composed: "Composed", store: Store) -> "Composed":
    if not composed.job.plan.data:
        return composed
    from paceline.backends.datasets import with_versions
    from paceline.backends.local.data_places import data_bindings

    composed = with_versions(composed, store)
    data_bindings(composed.job.plan, store)
    return composed


def _notes(composed: "Composed", store: Store) -> list[str]:
    if composed.job.manifest is None:
        return list(composed.notes)
    from paceline.backends.local.standin.review import review

    return [review(composed, store), *composed.notes]


def _start(
    run: RunFolder, job: "Job", status: RunStatus, composed: "Composed", held: int, detach: bool
) -> None:
    from paceline.backends.local import strays
    from paceline.backends.local.config_host import with_lanes
    from paceline.masking import SECRETS_VARIABLE

    job = with_lanes(job)
    run.folder.delete(KILL_REQUEST)
    Path(run.output.path).mkdir(exist_ok=True)
    run.status.write(to_json(as_launched(status, job.plan)))
    run.job.write(job.to_json())
    variables = {**os.environ, **composed.secret_variables}
    variables[SECRETS_VARIABLE] = ",".join(job.source.secrets)
    variables.pop(LIFELINE_VARIABLE, None)
    lifeline = () if detach else os.pipe()
    if lifeline:
        variables[LIFELINE_VARIABLE] = str(lifeline[0])
    if "PYTHONPATH" in variables:  # the controller works in another folder
        paths = filter(None, variables["PYTHONPATH"].split(os.pathsep))
        variables["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in paths)
    with Path(run.folder.path, CONTROLLER_LOG).open("ab") as log:
        controller = subprocess.Popen(
            [sys.executable, "-m", "paceline.backends.local.controller", run.folder.path],
            env=variables,
            cwd=run.folder.path,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[held, *lifeline[:1]],
            start_new_session=True,
        )
    assert controller.stdin is not None
    with contextlib.suppress(BrokenPipeError), controller.stdin:
        controller.stdin.write(
            json.dumps(
                to_json(dataclasses.replace(composed, job=job, call={}, warm_start=None))
            ).encode()
        )

    def reap() -> None:
        if controller.wait() != 0 and not lock.is_held(run):
            strays.kill_marked(strays.run_mark(run))
        for end in lifeline:
            os.close(end)

    threading.Thread(target=reap, name="controller-reaper", daemon=True).start()
