"""One pod, as a process with a scratch folder."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid

import psutil

from paceline.backends.local import environment, strays
from paceline.job.pods import Pod
from paceline.job.reconcile import Phase, SeenPod
from paceline.lifeline import LIFELINE_VARIABLE
from paceline.oom import oom_kills
from paceline.plan import OUTPUT_VARIABLE, RUN_FOLDER_VARIABLE, SCRATCH_VARIABLE
from paceline.signals import describe_exit
from paceline.store.log_pump import LogPump
from paceline.store.logs import LogWriter
from paceline.store.runs import RunFolder


class LocalPod:
    def __init__(
        self, pod: Pod, run: RunFolder, workdir: str, logs: LogPump, lifeline: int
    ) -> None:
        self.pod = pod
        self.ending: str | None = None
        """How it ended, in words."""
        self._uid, self._created_at = uuid.uuid4().hex, time.time()
        self._mark = f"{strays.run_mark(run)}.{self._uid}"
        self._scratch = tempfile.mkdtemp(prefix=f"paceline-{strays.run_mark(run)}-")
        self._kill_at: float | None = None
        self._frozen_since: float | None = None
        self._oom_kills = oom_kills()
        container = pod.spec.main
        declared = environment.declared_variables(container, pod)
        variables = {
            **environment.with_this_python({**os.environ, **declared}, workdir),
            RUN_FOLDER_VARIABLE: str(run.folder),
            OUTPUT_VARIABLE: run.output.path,
            SCRATCH_VARIABLE: self._scratch,
            LIFELINE_VARIABLE: str(lifeline),
            strays.MARK_VARIABLE: self._mark,
        }
        command = [
            environment.expand(word, declared) for word in container.command + container.args
        ]
        output = logs.open(LogWriter(run.logs, pod.name))
        try:
            self._process = subprocess.Popen(
                [sys.executable if command[0] == "python" else command[0], *command[1:]],
                env=variables,
                cwd=self._scratch,  # where no file of the user's shadows a module
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[lifeline],
                start_new_session=True,
            )
        finally:
            os.close(output)

    @property
    def is_stopping(self) -> bool:
        return self._kill_at is not None

    def seen(self) -> SeenPod:
        code = self._process.returncode if self.ending else None
        phase = Phase.RUNNING if code is None else Phase.FAILED if code else Phase.SUCCEEDED
        exit_code = 128 - code if code and code < 0 else code
        name = self.pod.name
        return SeenPod(
            name, self._uid, phase, self._created_at, exit_code, stopping=self.is_stopping
        )

    def poll(self) -> bool:
        """Whether it has just ended."""
        if self.ending:
            return False
        if self._kill_at is not None and time.monotonic() > self._kill_at:
            self._process.kill()
        if (code := self._process.poll()) is None:
            return False
        strays.kill_marked(self._mark)
        shutil.rmtree(self._scratch, ignore_errors=True)
        out_of_memory = code == -signal.SIGKILL and oom_kills() > self._oom_kills
        how = describe_exit(code, out_of_memory)
        if self._frozen_since is not None:
            how = "was stopped by a signal"
        self.ending = f"pod {self.pod.name} {how}"
        return True

    def stop(self) -> None:
        """SIGTERM, and SIGKILL after the grace period."""
        if self._kill_at is None:
            self._kill_at = time.monotonic() + self.pod.spec.termination_grace_period_seconds
            self._process.terminate()

    def kill(self) -> None:
        self._process.kill()

    def kill_if_frozen_for(self, seconds: float) -> None:
        """A stopped launcher cannot watch for hangs, so this is its hang watch."""
        if self.ending or not seconds:
            return
        with contextlib.suppress(psutil.Error):
            if psutil.Process(self._process.pid).status() != psutil.STATUS_STOPPED:
                self._frozen_since = None
                return
            self._frozen_since = self._frozen_since or time.monotonic()
            if time.monotonic() - self._frozen_since > seconds:
                self.kill()
