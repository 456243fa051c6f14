"""The process that keeps one local run going: it looks at the pods, asks `reconcile`, and acts.

Run as `python -m paceline.backends.local.controller RUN_FOLDER`, holding the run's lock. What must
not be stored comes on standard input.
"""

import contextlib
import dataclasses
import json
import signal
import sys
import time
from pathlib import Path

from paceline.backends import lock
from paceline.backends.emulator.controller import ManifestKeeper
from paceline.backends.emulator.pod import LocalPod
from paceline.backends.host.backend import KILL_REQUEST, KILL_SIGNAL
from paceline.backends.local.launcher_keeper import LauncherKeeper
from paceline.backends.status import as_lost
from paceline.common.process import when_parent_dies
from paceline.common.records import from_json, to_json
from paceline.common.redaction import keep_secret
from paceline.errors import UsageError
from paceline.job.spec import Job, Submission
from paceline.job.status import Cause, RunStatus, State
from paceline.kubeflow.reconcile import CreatePod, DeletePod, JobStatus, StopPod, reconcile
from paceline.store.folder import DamagedFile, Folder
from paceline.store.log_pump import LogPump
from paceline.store.runs import RunFolder

_TICK_SECONDS = 0.04
_LOOK_SECONDS = 0.15
_STATUS_SECONDS = 0.25


class Controller:
    def __init__(self, run: RunFolder, submission: Submission) -> None:
        self._run, self._job = run, submission.job
        self._stored = self._job.to_json()
        self._stages, self._stage_index = self._job.stages(), 0
        self._keeper = (
            ManifestKeeper(run, submission)
            if self._job.manifest
            else LauncherKeeper(run, self._job)
        )
        self._status = from_json(RunStatus, run.status.read())
        self._job_status = JobStatus()
        self._pods: dict[str, LocalPod] = {}
        self._logs = LogPump()
        self._began = time.monotonic() - self._status.wall_seconds
        self._published_at = self._looked_at = 0.0
        self._is_orphaned = self._must_suspend = self._must_kill = False

    def serve(self) -> None:
        when_parent_dies(lambda: setattr(self, "_is_orphaned", True))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "_must_suspend", True))
        signal.signal(KILL_SIGNAL, lambda *_: setattr(self, "_must_kill", True))
        try:
            while self._status.state.is_active and not self._is_orphaned:
                self._logs.pump(_TICK_SECONDS)
                if self._poll_pods() or time.monotonic() - self._looked_at > _LOOK_SECONDS:
                    self._look()
        except (UsageError, OSError) as error:  # such as a volume that cannot be made
            cause = Cause("pod", f"the pods could not be kept going: {error}")
            self._status = dataclasses.replace(self._status, state=State.FAILED, cause=cause)
        finally:
            for pod in self._pods.values():
                pod.kill()
            while any(pod.is_live for pod in self._pods.values()):
                time.sleep(_TICK_SECONDS)
                self._poll_pods()
            self._logs.drain()
            if self._status.state.is_active:
                self._status = as_lost(self._status, self._job.plan.suspended)
            if self._run.exists():
                self._write_last_status()

    def _write_last_status(self) -> None:
        status, trouble = self._status, self._run.reserve.trouble()
        if trouble and status.state is State.FAILED and self._job.plan.suspended:
            # The launchers could not be told why they had to go.
            status = dataclasses.replace(status, state=State.SUSPENDED, cause=None, gave_up=None)
        elif trouble and status.state is State.FAILED:
            is_known = status.cause and status.cause.kind not in ("pod", "lost")
            known = f"{status.cause.message}\nAlso, " if status.cause and is_known else ""
            cause = dataclasses.replace(status.cause or Cause("pod", ""), message=known + trouble)
            status = dataclasses.replace(status, cause=cause)
        self._run.reserve.spend_if_full(all_of_it=True)
        self._run.status.write(to_json(status))

    def _poll_pods(self) -> bool:
        """Whether any container has ended."""
        exits = [(pod, each) for pod in self._pods.values() for each in pod.poll()]
        for pod, each in exits:
            self._keeper.note_exit(pod, each, self._job_status)
        return bool(exits)

    def _look(self) -> None:
        self._looked_at = time.monotonic()
        # First, since the request follows the change of the job.
        must_kill = self._must_kill or Path(self._run.folder.path, KILL_REQUEST).exists()
        with contextlib.suppress(DamagedFile):
            if (stored := self._run.read_job()) != self._stored:
                self._stored, self._job = stored, Job.from_json(stored)
                self._stages = self._job.stages()
        if (self._must_suspend or must_kill) and not self._job.plan.suspended:
            self._job = self._job.suspended()
            self._stages = self._job.stages()
            with contextlib.suppress(OSError), lock.editing_job(self._run):  # the disk may be full
                self._run.job.write(self._job.to_json())
        for pod in self._pods.values():
            if must_kill:
                pod.kill()
            elif self._job.manifest is None:
                pod.kill_if_frozen_for(self._job.plan.hang_timeout)
        self._reconcile()
        is_idle = not any(pod.is_live for pod in self._pods.values())
        if self._job_status.has_succeeded and is_idle and self._stage_index + 1 < len(self._stages):
            self._stage_index, self._job_status, self._pods = self._stage_index + 1, JobStatus(), {}
            self._reconcile()
        self._publish()

    def _reconcile(self) -> None:
        stage = self._stages[self._stage_index]
        if not self._job_status.is_finished:  # the pods of a finished job stay on record
            self._pods = {n: p for n, p in self._pods.items() if p.is_live or not p.is_stopping}
        seen = [pod.seen() for pod in self._pods.values()]
        decision = reconcile(stage.resource, self._job_status, seen, time.time(), stage.pods)
        self._job_status = decision.status
        for action in decision.actions:  # but never DeleteJob: a run stays until `rm`
            if isinstance(action, CreatePod):
                image, labelled = self._keeper.image(stage), self._job.manifest is not None
                self._pods[action.pod.name] = LocalPod(
                    action.pod, self._run, image, self._logs, labelled
                )
            elif isinstance(action, StopPod):
                self._pods[action.name].stop(action.after)
            elif isinstance(action, DeletePod):
                self._pods[action.name].stop()

    def _publish(self) -> None:
        before, now = self._status, time.monotonic()
        status = self._keeper.status(before, self._job, self._job_status, list(self._pods.values()))
        self._status = dataclasses.replace(status, wall_seconds=now - self._began)
        is_news = status.state is not before.state or now - self._published_at > _STATUS_SECONDS
        if is_news and status.state.is_active:  # a final state waits for the last log lines
            self._published_at = now
            with contextlib.suppress(OSError):
                self._run.status.write(to_json(self._status), durable=False)


def main() -> None:
    submission = from_json(Submission, json.load(sys.stdin))
    keep_secret(submission.secret_texts())
    Controller(RunFolder(Folder.at(sys.argv[1])), submission).serve()


if __name__ == "__main__":
    main()
