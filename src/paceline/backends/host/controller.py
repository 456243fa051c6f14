"""The loop of the process that keeps one run going on this machine, and writes its status.

It is started as `python -m MODULE RUN_FOLDER`, and inherits the run's lock. The submission comes on
standard input, since its secrets must not be stored.
"""

import abc
import contextlib
import dataclasses
import json
import signal
import sys
import time
from pathlib import Path

from paceline.backends import lock
from paceline.backends.host.backend import KILL_REQUEST, KILL_SIGNAL
from paceline.backends.status import History, Observation, derive_status, stored_status
from paceline.common.process import when_parent_dies
from paceline.common.records import from_json, to_json
from paceline.common.redaction import keep_secret
from paceline.errors import UsageError
from paceline.job.notification import URL_VARIABLE, notify
from paceline.job.spec import Job, Submission
from paceline.job.status import Cause, State
from paceline.store.folder import DamagedFile, Folder
from paceline.store.log_pump import LogPump
from paceline.store.logs import LogWriter
from paceline.store.runs import RunFolder

_TICK_SECONDS = 0.04


class HostController(abc.ABC):
    """A subclass starts, replaces and stops the run's processes."""

    look_seconds, status_seconds = 0.15, 0.25

    def __init__(self, run: RunFolder, submission: Submission) -> None:
        self.run, self.submission, self.job = run, submission, submission.job
        self.status, self.logs = stored_status(run), LogPump()
        self._stored = self.job.to_json()
        self._began = time.monotonic() - self.status.wall_seconds
        self._published_at = self._looked_at = 0.0
        self._is_orphaned = self._must_suspend = self._must_kill = False
        self._why_suspended: str | None = None

    @classmethod
    def main(cls) -> None:
        submission = from_json(Submission, json.load(sys.stdin))
        keep_secret(submission.secret_texts())
        cls(RunFolder(Folder.at(sys.argv[1])), submission).serve()

    @abc.abstractmethod
    def poll(self) -> bool:
        """Check on the processes. Return True if one has just ended."""

    @abc.abstractmethod
    def reconcile(self) -> None:
        """Start and stop processes until they match `job`."""

    @abc.abstractmethod
    def kill(self) -> None:
        """Kill every process, and let none be replaced."""

    @abc.abstractmethod
    def observe(self) -> Observation: ...

    def on_signal(self) -> None:
        self.suspend()

    def suspend(self, why: str | None = None) -> None:
        """Stop the run as a command would. `why` is for one that nobody has asked to stop."""
        self._must_suspend, self._why_suspended = True, why

    def serve(self) -> None:
        when_parent_dies(lambda: setattr(self, "_is_orphaned", True))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self.on_signal())
        signal.signal(KILL_SIGNAL, lambda *_: setattr(self, "_must_kill", True))
        try:
            while self.status.state.is_active and not self._is_orphaned:
                self.logs.pump(_TICK_SECONDS)
                if self.poll() or time.monotonic() - self._looked_at > self.look_seconds:
                    self._look()
        except (UsageError, OSError) as error:  # such as a volume that cannot be made
            cause = Cause("pod", f"the pods could not be kept going: {error}")
            self.status = dataclasses.replace(self.status, state=State.FAILED, cause=cause)
        finally:
            self.kill()
            while self.observe().has_live_nodes:
                time.sleep(_TICK_SECONDS)
                self.poll()
            self.logs.drain()
            if self.status.state.is_active:
                lost = Observation(is_lost=True)
                self.status = derive_status(self.status, self.job.plan, lost, None)
            if (why := self._why_suspended) and self.status.state is State.SUSPENDED:
                self.status = dataclasses.replace(
                    self.status, cause=Cause("signal", why), gave_up=why
                )
            if self.run.exists():
                self._notify()
                self._write_last_status()

    def _look(self) -> None:
        self._looked_at = time.monotonic()
        # Checked before the job is read, since `stop --kill` changes the job first.
        must_kill = self._must_kill or Path(self.run.folder.path, KILL_REQUEST).exists()
        with contextlib.suppress(DamagedFile):
            if (stored := self.run.read_job()) != self._stored:
                self._stored, self.job = stored, Job.from_json(stored)
        if (self._must_suspend or must_kill) and not self.job.plan.suspended:
            self.job = self.job.suspended()
            with contextlib.suppress(OSError), lock.editing_job(self.run):  # the disk may be full
                self.run.job.write(self.job.to_json())
        if must_kill:
            self.kill()
        self.reconcile()
        self.publish()

    def publish(self) -> None:
        before, plan, now = self.status, self.job.plan, time.monotonic()
        status = derive_status(before, plan, self.observe(), History.read(self.run, plan))
        self.status = dataclasses.replace(status, wall_seconds=now - self._began)
        is_news = status.state is not before.state or now - self._published_at > self.status_seconds
        if is_news and status.state.is_active:  # a final state waits for the last log lines
            self._published_at = now
            with contextlib.suppress(OSError):
                self.run.status.write(to_json(self.status), durable=False)

    def _notify(self) -> None:
        status, first = self.status, self.submission.job
        if URL_VARIABLE in first.source.secrets and not first.plan.suspended:
            cause = status.cause if status.state is State.FAILED or status.gave_up else None
            step = None if status.trials else status.step
            if trouble := notify(status.name, status.state, step, cause):
                LogWriter(self.run.logs, "controller").write([trouble])

    def _write_last_status(self) -> None:
        status, trouble = self.status, self.run.reserve.trouble()
        if trouble and status.state is State.FAILED and self.job.plan.suspended:
            # On a full disk, the launchers could not learn that they were being stopped.
            status = dataclasses.replace(status, state=State.SUSPENDED, cause=None, gave_up=None)
        elif trouble and status.state is State.FAILED:
            is_known = status.cause and status.cause.kind not in ("pod", "lost")
            known = f"{status.cause.message}\nAlso, " if status.cause and is_known else ""
            cause = dataclasses.replace(status.cause or Cause("pod", ""), message=known + trouble)
            status = dataclasses.replace(status, cause=cause)
        self.run.reserve.spend_if_full(all_of_it=True)
        self.run.status.write(to_json(status))
