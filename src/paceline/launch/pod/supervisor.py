"""A pod's first process. It outlives the launcher, so the store learns how that has ended."""

import contextlib
import functools
import os
import shlex
import signal
import subprocess
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path

from paceline.common.determined import path_with_this_python, python_path_with_alias
from paceline.common.hardware import interface_with, oom_kills
from paceline.common.process import as_status, describe_exit, python_path
from paceline.common.redaction import mask
from paceline.errors import UsageError
from paceline.job import plan as names
from paceline.job.notification import URL_VARIABLE, notify
from paceline.job.plan import (
    EXIT_CRASHED,
    EXIT_DONE,
    EXIT_FAILED,
    EXIT_REPLACE_ME,
    CodeLayout,
    Plan,
)
from paceline.job.status import Cause, State
from paceline.launch.pod import packages
from paceline.launch.pod.sender import sending
from paceline.store.attempts import PodTrouble
from paceline.store.folder import Folder
from paceline.store.log_pump import LogPump
from paceline.store.logs import LogWriter
from paceline.store.pod_starts import serve_within_crash_limit
from paceline.store.runs import RunFolder
from paceline.store.spool import Spool, impatient, patient

_TICK_SECONDS = 0.1
_OTHER_ADDRESS = ". If pods need another address, give --env AWS_ENDPOINT_URL=URL"
_WORK, _PAYLOAD = Path(names.WORK_FOLDER), Path(names.PAYLOAD_FOLDER)
_PACKAGES, _MIRROR = _WORK / "packages", _WORK / "mirror"


def supervise(library: Path, report_problem: Callable[[str], None]) -> int:
    """Prepare the pod, run its launcher, and return the pod's exit status."""
    os.umask(0)  # the next launch, or the helper that reads the PVC, may be another user
    os.environ[names.MIRROR_VARIABLE] = str(_MIRROR)
    run = RunFolder(Folder.at(os.environ[names.RUN_FOLDER_VARIABLE]))
    supervisor = Supervisor(run, report_problem)
    try:
        code = supervisor.serve(library)
    except UsageError as error:
        supervisor.record(str(error))
        code = EXIT_FAILED
    except OSError as error:
        hint = _OTHER_ADDRESS if isinstance(error, ConnectionError) else ""
        supervisor.record(f"pod {supervisor.pod} cannot use its files or the store: {error}{hint}")
        return EXIT_CRASHED
    if os.environ.get(URL_VARIABLE):
        with contextlib.suppress(OSError, UsageError):  # the run may have been removed
            supervisor.notify_if_at_rest(code)
    return code


class Supervisor:
    def __init__(self, run: RunFolder, report_problem: Callable[[str], None]) -> None:
        self._run, self.pod = run, os.environ[names.POD_NAME_VARIABLE]
        self._report_problem = report_problem
        self._output = os.dup(1)
        self._log = LogWriter(run.logs, self.pod, echo=self._output)
        self._child: int | None = None
        self._must_leave = False
        self._launch = 0
        signal.signal(signal.SIGTERM, self._forward_sigterm)

    def serve(self, library: Path) -> int:
        serve_plan = functools.partial(self._serve_plan, library)
        if "JOB_COMPLETION_INDEX" in os.environ:  # the Job controller counts crashes itself
            return serve_plan(self._read_plan())
        index = int(os.environ[names.POD_INDEX_VARIABLE])
        return serve_within_crash_limit(self._run, index, self._read_plan, serve_plan)

    def _read_plan(self) -> Plan:
        try:
            _adopt_rendered_job(self._run)
            return self._run.plan()
        except ConnectionError as error:
            self._log.write([f"paceline: the store does not answer: {error}{_OTHER_ADDRESS}"])
            if self._must_leave:
                sys.exit(EXIT_REPLACE_ME)
            raise

    def _serve_plan(self, library: Path, plan: Plan) -> int:
        if (shipped := plan.shipped) is None:
            raise UsageError(f"{self._run.name} is no longer a run on a cluster.")
        self._launch, spool = plan.launch, Spool.of(self._run)
        self._run = patient(self._run)  # it has answered once, so its address and keys are right
        if spool is None:
            return self._prepare_and_run(plan, shipped, library)
        notices = LogWriter(self._run.logs, self.pod, echo=self._output)
        with sending(spool, lambda text: notices.write([f"paceline: {text}"])):
            return self._prepare_and_run(plan, shipped, library)

    def _prepare_and_run(self, plan: Plan, shipped: CodeLayout, library: Path) -> int:
        _unpack_code(self._run, shipped)
        _set_environment(self._run, shipped, library)
        has_failed = shipped.pip and self._call(
            packages.pip_command(shipped.pip, _PACKAGES), shipped.workdir
        )
        if self._must_leave:
            return EXIT_REPLACE_ME
        if has_failed:
            raise UsageError(
                f"pip could not install {', '.join(shipped.pip)}. `paceline logs {self._run.name}` "
                "has its output. Fix --pip, or name an index by --env PIP_INDEX_URL=..."
            )
        _check_packages()
        if spool := Spool.of(self._run):  # for the startup hook
            spool.files.fetch(self._run.output)
        return self._run_launcher(plan)

    def record(self, problem: str) -> None:
        self._report_problem(mask(problem))
        with contextlib.suppress(OSError):
            impatient(self._run).trouble.write(PodTrouble(self._launch, mask(problem)))

    def notify_if_at_rest(self, code: int) -> None:
        """Nothing of ours outlives the pods, so the first of them to see the end tells of it."""
        run = impatient(self._run)
        plan = run.plan()
        own = [each for each in run.attempts.history() if each.start.launch == self._launch]
        end, cause = own[-1].end if own else None, None
        if end and end.is_final:
            state, cause = end.state, end.cause if end.gave_up else None
        elif code == EXIT_FAILED and (trouble := run.trouble_in(self._launch)):
            state, cause = State.FAILED, Cause("pod", trouble.message)
        elif plan.suspended and (end or not own or plan.search):
            state = State.SUSPENDED
        else:
            return
        if plan.launch == self._launch and run.folder.create(f".notified-{plan.launch}", b""):
            self._log.write(
                list(filter(None, [notify(run.name, state, end.step if end else None, cause)]))
            )

    def _run_launcher(self, plan: Plan) -> int:
        os.environ[names.ECHO_VARIABLE], kills = str(self._output), oom_kills()
        command = [sys.executable, "-m", "paceline.launch"]
        code = self._call(command, os.environ[names.SCRATCH_VARIABLE])
        if code in (EXIT_DONE, EXIT_REPLACE_ME) or (code == EXIT_FAILED and self._has_final_end()):
            return code
        ending = f"pod {self.pod} {describe_exit(code, oom_kills() > kills)}"
        with contextlib.suppress(ConnectionError):  # the others notice its silence too
            index = int(os.environ[names.POD_INDEX_VARIABLE])
            impatient(self._run).report_dead_pod(plan.launch, index, ending)
        if as_status(code) == EXIT_REPLACE_ME:
            return EXIT_REPLACE_ME
        self.record(f"{ending}. `paceline logs {self._run.name}` has its output")
        return EXIT_CRASHED

    def _has_final_end(self) -> bool:
        attempts = (a for a in self._run.attempts.history() if a.start.launch == self._launch)
        trouble = self._run.trouble_in(self._launch)
        return any(each and each.is_final for each in (trouble, *(a.end for a in attempts)))

    def _call(self, command: list[str], folder: str) -> int:
        """Run a command, reaping orphans meanwhile. Return its exit code, negative for a signal."""
        pump = LogPump()
        output = pump.open(self._log)
        child = subprocess.Popen(
            command, cwd=folder, stdout=output, stderr=output, pass_fds=[self._output]
        )
        os.close(output)
        self._child = child.pid
        if self._must_leave:
            self._forward_sigterm()
        while child.returncode is None:
            pump.pump(_TICK_SECONDS)
            while child.returncode is None and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child.pid:
                    child.returncode = os.waitstatus_to_exitcode(ended[1])
        self._child = None
        pump.drain()
        return int(child.returncode)

    def _forward_sigterm(self, *_: object) -> None:
        self._must_leave = True
        if self._child is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._child, signal.SIGTERM)


def _adopt_rendered_job(run: RunFolder) -> None:
    """Create the run in the store, for a job that was rendered and applied by hand."""
    if (sent := _PAYLOAD / run.job.name).exists():
        run.folder.create(run.job.name, sent.read_bytes())
        own = run.job.format.parse(sent.read_bytes(), str(sent))
        if (run.read_job().get("cluster") or {}).get("id") != own["cluster"]["id"]:
            raise UsageError(f"{run.folder} holds another run. Render again with another --name.")
        if not (code := _PAYLOAD / "code.zip").exists():
            raise UsageError("the code was too large to be rendered. Use `paceline run --on k8s`.")
        run.code.create("000001.zip", code.read_bytes())


def _unpack_code(run: RunFolder, shipped: CodeLayout) -> None:
    """A small snapshot comes with the pod, and a large one from the store."""
    snapshot = _PAYLOAD / "code.zip"
    if is_fetched := not snapshot.exists():
        snapshot = _WORK / run.code.names()[-1]
        run.code.copy_file(snapshot.name, Folder.at(_WORK))
    with zipfile.ZipFile(snapshot) as archive:
        for entry in archive.infolist():
            path = Path(archive.extract(entry, shipped.code))
            path.chmod(0o755 if entry.external_attr >> 16 & 0o100 else 0o644)
    if is_fetched:
        snapshot.unlink()
    Path(shipped.workdir).mkdir(parents=True, exist_ok=True)


def _set_environment(run: RunFolder, shipped: CodeLayout, library: Path) -> None:
    """Set the launcher's environment variables, and write them out for `paceline shell`."""
    output = spool.files.local(run.output) if (spool := Spool.of(run)) else run.output
    given = python_path(os.environ)
    paths = [str(library), *(str(Path(shipped.workdir, p)) for p in (*given, *shipped.python_path))]
    variables = {
        "PATH": path_with_this_python(os.environ),
        "USER": os.environ.get("USER", "paceline"),  # torch asks, and the user may have no name
        names.SCRATCH_VARIABLE: str(_WORK / "scratch"),
        names.MIRROR_VARIABLE: str(_MIRROR),
        names.OUTPUT_VARIABLE: output.path,
    }
    # gloo would go by the host's name, which with hostNetwork often leads to loopback.
    if interface := interface_with(os.environ[names.POD_ADDRESS_VARIABLE]):
        variables["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", interface)
    for name, default in (("HOME", "/"), ("TMPDIR", "/tmp")):
        if not os.access(os.environ.get(name, default), os.W_OK):
            variables[name] = str(_WORK / name.lower())
    for name in ("HOME", "TMPDIR", names.SCRATCH_VARIABLE, names.OUTPUT_VARIABLE):
        if name in variables:
            Path(variables[name]).mkdir(parents=True, exist_ok=True)
    if shipped.pip:
        paths.insert(1, packages.modules_in(_PACKAGES))
        variables["PATH"] += f"{os.pathsep}{_PACKAGES / 'bin'}"
    variables["PYTHONPATH"] = python_path_with_alias({"PYTHONPATH": os.pathsep.join(paths)})
    exports = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    Path(names.ENTER_SCRIPT).write_text("\n".join([*exports, f"cd {shlex.quote(shipped.workdir)}"]))
    os.environ.update(variables)


def _check_packages() -> None:
    for name in ("numpy", "torch"):
        if (version := packages.installed_version(name)) is None:
            raise UsageError(
                f"the image has no {name}. Choose another by --image, or --pip {name}."
            )
        if name == "torch" and packages.is_older(version, "2.6"):
            raise UsageError(
                f"the image has torch {version}. Choose one with 2.6 or later by --image."
            )
