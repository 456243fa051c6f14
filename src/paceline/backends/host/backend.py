"""Make, start and inspect runs whose pods are processes on this machine."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.backends import lock
from paceline.backends.status import as_launched, as_lost
from paceline.common.console import tell
from paceline.common.process import LIFELINE_VARIABLE
from paceline.common.records import from_json, to_json
from paceline.errors import UsageError
from paceline.job.plan import TERMINAL_VARIABLE
from paceline.job.status import RunStatus
from paceline.store.code_archive import pack
from paceline.store.folder import DamagedFile
from paceline.store.runs import RunFolder, Store

if TYPE_CHECKING:
    from paceline.job.spec import Job, Submission

KILL_REQUEST, KILL_SIGNAL = ".kill", signal.SIGUSR1
CONTROLLER_LOG = "controller.log"


class LocalBackend:
    is_remote = False

    def __init__(self, files: RunFolder) -> None:
        self.files = files

    @classmethod
    def create(
        cls, store: Store, submission: "Submission", *, given: str | None, detach: bool
    ) -> "LocalBackend":
        """Make the run and start it. Undetached, it dies with this process."""
        from paceline.backends.local.config_host import keys_without_effect
        from paceline.client.code import code_files, save_code, with_inherited

        submission = _with_data(submission, store)
        notes, files = _notes(submission, store), code_files(submission.job, store)
        submission = submission.with_job(source=with_inherited(submission.job, files).source)
        if submission.job.plan.experiment and (
            keys := keys_without_effect(submission.job.plan, store.folder.path)
        ):
            notes.append(f"these keys have no effect here: {', '.join(keys)}.")
        try:
            with lock.new_run(store, submission.job.name, given) as (run, held):
                plan = dataclasses.replace(
                    submission.job.plan, number=store.claim_run_number(submission.job.plan)
                )
                job = dataclasses.replace(submission.job, name=run.name, plan=plan)
                save_code(run, submission, pack(files) if job.source.code else None)
                status = RunStatus(run.name, time.time())
                _start(run, job, status, submission, held, detach)
        except OSError as error:
            raise UsageError(
                f"the run cannot be made in {store.folder}: {error.strerror}. Make room there, or "
                "choose another folder with --store or PACELINE_HOME."
            ) from None
        tell(*notes)
        return cls(run)

    def relaunch(self, revise: "Callable[[Job], Submission]", *, detach: bool) -> None:
        from paceline.client.code import (
            changed_variables,
            code_files,
            snapshot_if_changed,
            with_inherited,
        )
        from paceline.job.spec import Job

        run, status, store = self.files, self.status(), Store.holding(self.files)
        with lock.at_rest(run, status, lock.TO_RESUME) as held:
            submission = _with_data(revise(Job.from_json(run.read_job())), store)
            files, notes = code_files(submission.job, store), _notes(submission, store)
            job = with_inherited(submission.job, files)
            notes += [
                *snapshot_if_changed(run, job, files),
                *changed_variables(submission.job, job),
            ]
            _start(run, job, status, submission, held, detach)
        tell(*notes)

    def stop(self, *, kill: bool, interrupt: bool = False) -> None:
        try:
            self._update(lambda job: job.suspended(interrupted=interrupt))
            if kill:
                Path(self.files.folder.path, KILL_REQUEST).touch()
        except (OSError, DamagedFile):  # a full disk must not keep a run from being stopped
            if not lock.signal_holder(self.files, KILL_SIGNAL if kill else signal.SIGTERM):
                raise

    def scale(self, nodes: int) -> None:
        self._update(lambda job: job.scaled(nodes))

    def status(self) -> RunStatus:
        run = self.files
        status = stored_status(run)
        if status.state.is_active and not lock.is_held(run):
            status = stored_status(run)  # it may have ended just now
            if status.state.is_active and not lock.is_held(run):
                return as_lost(status, run.plan().suspended, run.reserve.trouble())
        return status

    def shell(self, pod: str | None, command: Sequence[str]) -> int:
        from paceline.backends.shell import run_in

        job = self.files.read_job()
        return run_in(job["plan"]["workdir"], self.files, job["source"]["env"], command)

    def remove(self, *, force: bool) -> None:
        while force and self.status().state.is_active:
            self.stop(kill=True)
            time.sleep(0.05)
        with lock.at_rest(self.files, self.status(), lock.TO_REMOVE):
            if self.files.former_homes.read():
                from paceline.client.moving import remove_former_homes

                remove_former_homes(self.files)
            self.files.remove()

    def _update(self, change: "Callable[[Job], Job]") -> None:
        from paceline.job.spec import Job

        with lock.editing_job(self.files):
            self.files.job.write(change(Job.from_json(self.files.read_job())).to_json())


def stored_status(run: RunFolder) -> RunStatus:
    with contextlib.suppress(DamagedFile):  # it is not synced while the run is active
        if stored := run.status.read():
            return from_json(RunStatus, stored)
    if not run.exists():
        run.read_job()  # which says so
    return RunStatus(run.name, Path(run.folder.path).stat().st_mtime)


def _with_data(submission: "Submission", store: Store) -> "Submission":
    if not submission.job.plan.data:
        return submission
    from paceline.artifacts.resolve import pin_datasets
    from paceline.backends.local.data_places import data_bindings

    submission = pin_datasets(submission, store)
    data_bindings(submission.job.plan, store)
    return submission


def _notes(submission: "Submission", store: Store) -> list[str]:
    if submission.job.manifest is None:
        return list(submission.notes)
    from paceline.backends.emulator.review import review

    return [review(submission, store), *submission.notes]


def _start(
    run: RunFolder, job: "Job", status: RunStatus, submission: "Submission", held: int, detach: bool
) -> None:
    from paceline.backends import strays
    from paceline.backends.local.config_host import with_lanes
    from paceline.common.redaction import SECRETS_VARIABLE

    job = with_lanes(job)
    run.folder.delete(KILL_REQUEST)
    run.reserve.fill()
    Path(run.output.path).mkdir(exist_ok=True)
    run.status.write(to_json(as_launched(status, job.plan)))
    run.job.write(job.to_json())
    variables = {**os.environ, **submission.secret_variables}
    variables[SECRETS_VARIABLE] = ",".join(job.source.secrets)
    variables.pop(LIFELINE_VARIABLE, None)
    variables[TERMINAL_VARIABLE] = os.ttyname(0) if not detach and os.isatty(0) else ""
    lifeline = () if detach else os.pipe()
    if lifeline:
        variables[LIFELINE_VARIABLE] = str(lifeline[0])
    if "PYTHONPATH" in variables:  # the controller works in another folder
        paths = filter(None, variables["PYTHONPATH"].split(os.pathsep))
        variables["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in paths)
    with Path(run.folder.path, CONTROLLER_LOG).open("ab") as log:
        controller = subprocess.Popen(
            [sys.executable, "-m", "paceline.backends.host.controller", run.folder.path],
            env=variables,
            cwd=run.folder.path,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[held, *lifeline[:1]],
            start_new_session=True,
        )
    lock.note_holder(held, controller.pid)
    assert controller.stdin is not None
    with contextlib.suppress(BrokenPipeError), controller.stdin:
        controller.stdin.write(
            json.dumps(
                to_json(dataclasses.replace(submission, job=job, call={}, warm_start=None))
            ).encode()
        )

    def reap() -> None:
        if controller.wait() != 0 and not lock.is_held(run):
            strays.kill_marked(strays.run_mark(run))
        for end in lifeline:
            os.close(end)

    threading.Thread(target=reap, name="controller-reaper", daemon=True).start()
