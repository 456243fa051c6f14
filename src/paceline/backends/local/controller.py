"""The process that keeps one local run going: it looks at the pods, asks `reconcile`, and acts.

Run as `python -m paceline.backends.local.controller RUN_FOLDER`, holding the run's lock.
"""

import contextlib
import dataclasses
import os
import signal
import sys
import time
from pathlib import Path

from paceline.backends.local import lock
from paceline.backends.local.backend import KILL_REQUEST
from paceline.backends.local.pod import LocalPod
from paceline.backends.status import Observed, RunStatus, as_lost, derive
from paceline.job.job import Job
from paceline.job.reconcile import CreatePod, JobStatus, Phase, reconcile
from paceline.lifeline import when_parent_dies
from paceline.records import from_json, to_json
from paceline.store.attempts import PodReport
from paceline.store.folder import Folder
from paceline.store.log_pump import LogPump
from paceline.store.presence import PodState
from paceline.store.runs import RunFolder

_TICK_SECONDS = 0.02
_LOOK_SECONDS = 0.1
_STATUS_SECONDS = 0.25


class Controller:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._stored = run.read_job()
        self._job = Job.from_json(self._stored)
        self._resource = self._job.resource()
        self._status = from_json(RunStatus, run.status.read())
        self._job_status = JobStatus()
        self._pods: dict[str, LocalPod] = {}
        self._logs = LogPump()
        self._lifeline, _ = os.pipe()  # the write end closes when this process dies
        self._began = time.monotonic() - self._status.wall_seconds
        self._published_at = self._looked_at = 0.0
        self._pod_trouble: str | None = None
        self._saved: tuple[list[str], float] = ([], 0.0)
        self._is_orphaned = self._must_suspend = False

    def serve(self) -> None:
        when_parent_dies(lambda: setattr(self, "_is_orphaned", True))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "_must_suspend", True))
        try:
            while self._status.state.is_active and not self._is_orphaned:
                self._logs.pump(_TICK_SECONDS)
                if self._note_endings() or time.monotonic() - self._looked_at > _LOOK_SECONDS:
                    self._look()
        finally:
            for pod in self._pods.values():
                pod.kill()
            while not all(pod.ending for pod in self._pods.values()):
                time.sleep(_TICK_SECONDS)
                self._note_endings()
            self._logs.drain()
            if self._status.state.is_active:
                lost = as_lost(self._status, self._job.plan.suspended)
                self._status = dataclasses.replace(lost, train_seconds=self._saved_train_seconds())
            if self._run.exists():
                self._run.status.write(to_json(self._status))

    def _look(self) -> None:
        self._looked_at = time.monotonic()
        if self._must_suspend and not self._job.plan.suspended:
            with lock.editing_job(self._run):
                self._run.job.write(Job.from_json(self._run.read_job()).suspended().to_json())
        must_kill = Path(self._run.folder.path, KILL_REQUEST).exists()  # first: it follows the job
        if (stored := self._run.read_job()) != self._stored:
            self._stored, self._job = stored, Job.from_json(stored)
            self._resource = self._job.resource()
        for pod in self._pods.values():
            pod.kill_if_frozen_for(self._job.plan.hang_timeout)
            if must_kill:
                pod.kill()
        self._reconcile()
        self._publish()

    def _reconcile(self) -> None:
        self._pods = {n: p for n, p in self._pods.items() if not (p.is_stopping and p.ending)}
        seen = [pod.seen() for pod in self._pods.values()]
        decision = reconcile(self._resource, self._job_status, seen, time.time())
        self._job_status = decision.status
        for action in decision.actions:
            if isinstance(action, CreatePod):
                workdir = self._job.plan.workdir
                pod = LocalPod(action.pod, self._run, workdir, self._logs, self._lifeline)
                self._pods[action.pod.name] = pod
            else:
                self._pods[action.name].stop()

    def _note_endings(self) -> bool:
        ended = [pod for pod in self._pods.values() if pod.poll()]
        for pod in ended:
            if pod.seen().phase is Phase.FAILED:
                self._pod_trouble = f"{pod.ending}. `paceline logs {self._run.name}` has its output"
            with contextlib.suppress(OSError):
                self._speak_for(pod)
        return bool(ended)

    def _speak_for(self, pod: LocalPod) -> None:
        """Tell the other launchers at once, and why. Or they would wait for its lease to end."""
        presence = self._run.presences.read(self._job.plan.launch).get(pod.pod.index)
        if presence is None or presence.state is PodState.GONE:
            return
        for attempt in self._run.attempts.history()[-1:]:
            if attempt.end is None and presence.member in attempt.start.members:
                report = self._run.attempts.files(attempt.start.number).report(presence.member)
                step = presence.vitals.step if presence.vitals else None
                report.create(PodReport([], pod.ending, step))
        self._run.presences.publish(dataclasses.replace(presence, state=PodState.GONE))

    def _publish(self) -> None:
        seen = Observed(
            self._job.plan,
            self._job_status.conditions,
            any(not pod.ending for pod in self._pods.values()),
            self._run.attempts.history(),
            list(self._run.presences.read(self._job.plan.launch).values()),
            self._saved_train_seconds(),
            self._pod_trouble,
        )
        before, now = self._status, time.monotonic()
        self._status = derive(before, seen, now - self._began)
        is_news = (
            self._status.state is not before.state or now - self._published_at > _STATUS_SECONDS
        )
        if is_news and self._status.state.is_active:  # a final state waits for the last log lines
            self._published_at = now
            with contextlib.suppress(OSError):
                self._run.status.write(to_json(self._status), durable=False)

    def _saved_train_seconds(self) -> float:
        checkpoints = self._run.checkpoints
        names = checkpoints.folder.names()
        if names != self._saved[0]:
            published = checkpoints.published()
            seconds = published[-1].train_seconds if published else 0.0
            self._saved = (names if len(published) == len(names) else [], seconds)
        return self._saved[1]


if __name__ == "__main__":
    Controller(RunFolder(Folder.at(sys.argv[1]))).serve()
