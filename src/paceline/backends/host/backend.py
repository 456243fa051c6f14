"""The backend operations for a run whose nodes are processes on this machine.

A controller process keeps each such run going and writes its status. Commands change the run by
editing its job.json, which the controller reads again and again.
"""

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

from paceline.backends import lock, strays
from paceline.backends.base import Backend, Handle, Request, run_here
from paceline.backends.status import Observation, derive_status, stored_status
from paceline.common.hardware import gpu_devices, usable_cores
from paceline.common.process import LIFELINE_VARIABLE
from paceline.common.records import to_json
from paceline.common.redaction import SECRETS_VARIABLE
from paceline.errors import InvalidValue
from paceline.job.plan import TERMINAL_VARIABLE
from paceline.job.spec import Job, Submission
from paceline.job.status import Cause, RunStatus
from paceline.store.folder import DamagedFile
from paceline.store.runs import CONTROLLER_LOG, RunFolder

KILL_REQUEST, KILL_SIGNAL = ".kill", signal.SIGUSR1


class HostBackend(Backend[Request]):
    controller_module: str
    """The module that is run as the controller."""

    def ranks_per_node(self, kind: str) -> int:
        """`auto` is one for each GPU, or else for each CPU, as under torchrun."""
        if kind != "cpu" and (devices := gpu_devices()):
            return len(devices)
        if kind == "gpu":
            raise InvalidValue(
                "--nproc gpu needs a GPU, and none is visible. Give auto, or a number."
            )
        return usable_cores()

    def prepare(self, submission: Submission, files: RunFolder | None) -> Request:
        described = {"controller": self.controller_module, "job": submission.job.to_json()}
        return Request(submission, [described], submission.notes)

    def submit(self, handle: Handle, request: Request, status: RunStatus) -> None:
        run, submission, held = handle.files, request.submission, handle.lock
        assert held is not None
        self.write_launch(run, submission.job, dataclasses.replace(status, cluster=None))
        lifeline = () if submission.detach else os.pipe()
        with Path(run.folder.path, CONTROLLER_LOG).open("ab") as log:
            controller = subprocess.Popen(
                [sys.executable, "-m", self.controller_module, run.folder.path],
                env=controller_environment(submission, lifeline[:1]),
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
            sent = dataclasses.replace(submission, call={}, warm_start=None)
            controller.stdin.write(json.dumps(to_json(sent)).encode())

        def reap() -> None:
            if controller.wait() != 0 and not lock.is_held(run):
                strays.kill_marked(strays.run_mark(run))
            for end in lifeline:
                os.close(end)

        threading.Thread(target=reap, name="controller-reaper", daemon=True).start()
        if submission.job.plan.suspended:  # it counts as active until the controller has looked
            controller.wait()

    @staticmethod
    def write_launch(run: RunFolder, job: Job, status: RunStatus) -> None:
        run.folder.delete(KILL_REQUEST)
        run.reserve.fill()
        Path(run.output.path).mkdir(exist_ok=True)
        run.status.write(to_json(status))
        run.job.write(job.to_json())

    def observe(self, handle: Handle) -> RunStatus:
        run = handle.files
        status = stored_status(run)
        if status.state.is_active and not lock.is_held(run):
            status = stored_status(run)  # it may have ended just now
            if status.state.is_active and not lock.is_held(run):
                trouble = run.reserve.trouble()
                seen = Observation(
                    is_lost=True, failure=Cause("lost", trouble) if trouble else None
                )
                return derive_status(status, run.plan(), seen, None)
        return status

    def stop(self, handle: Handle, *, kill: bool, interrupt: bool = False) -> None:
        try:
            _edit_job(handle.files, lambda job: job.suspended(interrupted=interrupt))
            if kill:
                Path(handle.files.folder.path, KILL_REQUEST).touch()
        except (OSError, DamagedFile):  # a full disk must not keep a run from being stopped
            if not lock.signal_holder(handle.files, KILL_SIGNAL if kill else signal.SIGTERM):
                raise

    def scale(self, handle: Handle, nodes: int) -> None:
        _edit_job(handle.files, lambda job: job.scaled(nodes))

    def exec(self, handle: Handle, node: str | None, command: Sequence[str]) -> int:
        job = Job.from_json(handle.files.read_job())
        return run_here(command, job.plan.workdir, handle.files, job.source.env)

    def delete(self, handle: Handle, *, force: bool) -> None:
        while force and self.observe(handle).state.is_active:
            self.stop(handle, kill=True)
            time.sleep(0.05)
        with lock.at_rest(handle.files, self.observe(handle), lock.TO_REMOVE):
            handle.files.remove()


def _edit_job(run: RunFolder, change: Callable[[Job], Job]) -> None:
    with lock.editing_job(run):
        run.job.write(change(Job.from_json(run.read_job())).to_json())


def controller_environment(submission: Submission, lifeline: Sequence[int] = ()) -> dict[str, str]:
    variables = {**os.environ, **submission.secret_variables}
    variables[SECRETS_VARIABLE] = ",".join(submission.job.source.secrets)
    variables[TERMINAL_VARIABLE] = os.ttyname(0) if lifeline and os.isatty(0) else ""
    variables.pop(LIFELINE_VARIABLE, None)
    if lifeline:
        variables[LIFELINE_VARIABLE] = str(lifeline[0])
    if "PYTHONPATH" in variables:  # the controller works in another folder
        paths = filter(None, variables["PYTHONPATH"].split(os.pathsep))
        variables["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in paths)
    return variables
