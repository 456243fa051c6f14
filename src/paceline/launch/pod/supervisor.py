"""A pod's first process. It outlives the launcher, so the store learns how that has ended."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from paceline.common.hardware import oom_kills
from paceline.common.process import as_status, describe_exit
from paceline.common.redaction import mask
from paceline.errors import UsageError
from paceline.job import plan as names
from paceline.job.plan import EXIT_CRASHED, EXIT_DONE, EXIT_FAILED, EXIT_REPLACE_ME, Plan
from paceline.launch.pod import boot, preparation
from paceline.launch.pod.mirror import mirrored
from paceline.store.attempts import PodTrouble
from paceline.store.folder import Folder
from paceline.store.log_pump import LogPump
from paceline.store.logs import LogWriter
from paceline.store.runs import RunFolder

_TICK_SECONDS = 0.1


def supervise(library: Path) -> int:
    """The pod's exit status."""
    os.umask(0)  # the next launch, or the helper that reads the claim, may be another user
    supervisor = Supervisor(RunFolder(Folder.at(os.environ[names.RUN_FOLDER_VARIABLE])))
    try:
        return supervisor.serve(library)
    except UsageError as error:
        supervisor.record(str(error))
        return EXIT_FAILED
    except OSError as error:
        fix = ". If pods need another address, give --env AWS_ENDPOINT_URL=URL"
        hint = fix if isinstance(error, ConnectionError) else ""
        supervisor.record(f"pod {supervisor.pod} cannot use its files or the store: {error}{hint}")
        return EXIT_CRASHED


class Supervisor:
    def __init__(self, run: RunFolder) -> None:
        self._run, self.pod = run, os.environ[names.POD_NAME_VARIABLE]
        self._output = os.dup(1)
        self._log = LogWriter(run.logs, self.pod, echo=self._output)
        self._child: int | None = None
        self._must_leave = False
        self._launch = 0
        signal.signal(signal.SIGTERM, self._pass_on)

    def serve(self, library: Path) -> int:
        preparation.adopt_rendered_job(self._run)
        plan = self._run.plan()
        if (shipped := plan.shipped) is None:
            raise UsageError(f"{self._run.name} is no longer a run on a cluster.")
        self._launch = plan.launch
        preparation.unpack_code(self._run, shipped)
        preparation.set_environment(self._run, shipped, library)
        has_failed = shipped.pip and self._call(preparation.pip_command(shipped), shipped.workdir)
        if self._must_leave:
            return EXIT_REPLACE_ME
        if has_failed:
            raise UsageError(
                f"pip could not install {', '.join(shipped.pip)}. `paceline logs {self._run.name}` "
                "has its output. Mend --pip, or name an index by --env PIP_INDEX_URL=..."
            )
        preparation.check_packages()
        if self._run.folder.is_local:
            return self._launch_ranks(plan)
        with mirrored(Path(os.environ[names.MIRROR_VARIABLE]), self._run):
            return self._launch_ranks(plan)

    def record(self, problem: str) -> None:
        boot.tell(mask(problem))
        with contextlib.suppress(OSError):
            self._run.trouble.write(PodTrouble(self._launch, mask(problem)))

    def _launch_ranks(self, plan: Plan) -> int:
        os.environ[names.ECHO_VARIABLE], kills = str(self._output), oom_kills()
        command = [sys.executable, "-m", "paceline.launch"]
        code = self._call(command, os.environ[names.SCRATCH_VARIABLE])
        if code in (EXIT_DONE, EXIT_REPLACE_ME) or (code == EXIT_FAILED and self._has_verdict()):
            return code
        ending = f"pod {self.pod} {describe_exit(code, oom_kills() > kills)}"
        self._run.speak_for_pod(plan.launch, int(os.environ[names.POD_INDEX_VARIABLE]), ending)
        if as_status(code) == EXIT_REPLACE_ME:
            return EXIT_REPLACE_ME
        self.record(f"{ending}. `paceline logs {self._run.name}` has its output")
        return EXIT_CRASHED

    def _has_verdict(self) -> bool:
        attempts = (a for a in self._run.attempts.history() if a.start.launch == self._launch)
        trouble = self._run.trouble_in(self._launch)
        return any(each and each.is_final for each in (trouble, *(a.end for a in attempts)))

    def _call(self, command: list[str], folder: str) -> int:
        """Its exit code, negative for a signal. Orphans are reaped meanwhile."""
        pump = LogPump()
        output = pump.open(self._log)
        child = subprocess.Popen(
            command, cwd=folder, stdout=output, stderr=output, pass_fds=[self._output]
        )
        os.close(output)
        self._child = child.pid
        if self._must_leave:
            self._pass_on()
        while child.returncode is None:
            pump.pump(_TICK_SECONDS)
            while child.returncode is None and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child.pid:
                    child.returncode = os.waitstatus_to_exitcode(ended[1])
        self._child = None
        pump.drain()
        return int(child.returncode)

    def _pass_on(self, *_: object) -> None:
        self._must_leave = True
        if self._child is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._child, signal.SIGTERM)
