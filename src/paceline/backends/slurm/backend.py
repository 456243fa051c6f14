"""The Slurm backend. A run's folder is on the shared file system, and is all that a command reads.

Slurm is asked only while the job waits, or when its controller has fallen silent.
"""

import contextlib
import dataclasses
import os
import re
import socket
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from paceline.backends import lock, sizing
from paceline.backends.base import Handle, Request, run_here
from paceline.backends.host.backend import HostBackend, controller_environment
from paceline.backends.slurm import commands
from paceline.backends.slurm.commands import SlurmJob, record_of
from paceline.backends.slurm.controller import CANCELLED, CLUSTER
from paceline.backends.slurm.settings import OUTPUT_FILE, Settings, batch_script
from paceline.backends.status import Observation, derive_status, stored_status
from paceline.common.console import tell
from paceline.common.records import to_json
from paceline.common.redaction import keep_secret, mask
from paceline.errors import InvalidValue
from paceline.job.names import is_pod_meant
from paceline.job.options import Options
from paceline.job.spec import Job, Submission
from paceline.job.status import Cause, Problem, RunStatus, State
from paceline.store.folder import DamagedFile, Format, JsonFile
from paceline.store.runs import Pointer, RunFolder

_SILENT_SECONDS = 20.0
_BETWEEN_LOOKS = 2.0, 30.0
_ALIVE = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "REQUEUE")
_NODE_LOCAL = ("/tmp", "/var/tmp", "/dev/shm", "/run")
_WAIT = "It starts by itself"
_REASONS = {
    "None|Resources": ("it waits for nodes to be free", _WAIT),
    "Priority": ("it waits behind jobs of a higher priority", _WAIT),
    "BeginTime": ("it is held back for a while, as after a requeue", _WAIT),
    "Dependency.*": ("it waits for the job that it depends on", "See `scontrol show job {id}`"),
    "JobHeld.*|.*held.*": ("it is on hold", "`scontrol release {id}` lets it go"),
    "PartitionTimeLimit|.*MaxWall.*": ("its time is over the limit", "Resume it with less --time"),
    "Partition(Config|NodeLimit)|BadConstraints|.*PerJob.*": (
        "it asks for more than a job may have there",
        "Stop it, and resume it with less, or with another --partition",
    ),
    "Partition.*|ReqNodeNotAvail.*|Nodes_required.*|Reservation.*": (
        "the nodes that it needs are down, reserved or about to be",
        "See `sinfo`. A shorter --time may fit before a maintenance",
    ),
    "(QOS|Assoc).*": ("your other jobs, or your group's, use up a limit", _WAIT),
}


@dataclasses.dataclass(frozen=True)
class _Look:
    """Slurm's last answer, which all commands share."""

    id: str
    time: float
    facts: dict[str, str] | None


class SlurmBackend(HostBackend):
    poll_interval = 0.5

    @property
    def settings(self) -> Settings:
        assert self.pointer is not None
        return Settings.model_validate(self.pointer.settings)

    @property
    def has_gpus(self) -> bool:
        return bool(self.settings.gpus)

    def ranks_per_node(self, kind: str) -> int:
        return sizing.ranks_for(kind, self.settings.gpus or 0, self.settings.cpus)

    def fit(self, submission: Submission, options: Options) -> Submission:
        if submission.job.manifest:
            raise InvalidValue("Slurm runs no Kubernetes manifest. Give its script, or --on k8s.")
        settings, wanted = self.settings, submission.requirements
        # CPUs are for the loaders' workers, so a script gets one rank unless there are GPUs.
        submission, gpus = sizing.sized(
            submission, options, settings.gpus, settings.cpus or 2**20, settings.gpus or 1
        )
        assert self.pointer is not None
        own = settings.updated(gpus=gpus, store=None)
        self.pointer = dataclasses.replace(self.pointer, settings=own.given())
        plan = submission.job.plan
        if wanted and plan.launch == 1:
            keys = [
                *wanted.unused_keys_without_container,
                *["bind_mounts"] * bool(wanted.bind_mounts),
            ]
            notes = [f"these keys have no effect here: {', '.join(keys)}."] * bool(keys)
            submission = submission.with_notes(*notes)
        search = plan.search and dataclasses.replace(plan.search, lanes=plan.search.most_at_once)
        return submission.with_plan(search=search)

    @contextlib.contextmanager
    def admit(
        self, submission: Submission, status: RunStatus, previous: Pointer | None
    ) -> Iterator[Submission]:
        store, fix = self.local.folder.path, "Set PACELINE_HOME, or --store, to a shared folder"
        for path, advice in (
            (store, fix),
            (submission.job.plan.workdir, "Work in a shared folder"),
        ):
            if _is_node_local(path) and not _is_one_machine():
                raise InvalidValue(f"the nodes cannot see {path}, which is on this one. {advice}.")
        yield submission.with_job(cluster=None)

    def prepare(self, submission: Submission, files: RunFolder | None) -> Request:
        run = files or self.local.run(submission.job.name)
        script = batch_script(submission.job, self.settings, run, is_rendered=files is None)
        return Request(submission, [{"script": script}], submission.notes)

    def submit(self, handle: Handle, request: Request, status: RunStatus) -> None:
        run, submission, job = handle.files, request.submission, request.submission.job
        keep_secret(submission.secret_texts())
        before = [(each, each.read()) for each in (run.job, run.status)]
        state = State.SUSPENDED if job.plan.suspended else status.state
        run.folder.delete(OUTPUT_FILE)  # so that a job which never starts is told by its absence
        self.write_launch(run, job, dataclasses.replace(status, state=state, cluster=CLUSTER))
        try:
            if not job.plan.suspended:
                with lock.editing_job(run):  # the job may start before it is recorded
                    sent = commands.submit(
                        request.objects[0]["script"], controller_environment(submission)
                    )
                    record_of(run).write(SlurmJob(sent, job.plan.nodes))
        except BaseException:
            for document, content in before:
                if content:
                    document.write(content)
            raise

    def observe(self, handle: Handle) -> RunStatus:
        run = handle.files
        if not (status := stored_status(run)).state.is_active or lock.is_held(run):
            return status
        record, written = record_of(run).read(), _changed_at(run, run.status.name)
        if record and record.is_running and time.time() - written < _SILENT_SECONDS:
            return status
        facts = _look(run, record.id, time.time() - written) if record else None
        if (now := stored_status(run)) != status or record_of(run).read() != record:
            return now  # its controller has just acted
        if record and facts and facts["JobState"].startswith(_ALIVE):
            if facts["JobState"] != "PENDING":
                return status
            state = State.RESTARTING if record.hosts else State.CREATED
            return dataclasses.replace(status, state=state, pods=[], problems=[why_pending(facts)])
        status = _without_its_job(run, status, record, facts)
        with contextlib.suppress(OSError):  # a colleague may only read
            run.status.write(to_json(status))
        return status

    def stop(self, handle: Handle, *, kill: bool, interrupt: bool = False) -> None:
        super().stop(handle, kill=kill, interrupt=interrupt)
        run, record = handle.files, record_of(handle.files).read()
        is_silent = time.time() - _changed_at(run, run.status.name) > _SILENT_SECONDS
        if record and (is_silent or not record.is_running):
            commands.call("scancel", "--quiet", record.id)
            _last_look(run).folder.delete(_last_look(run).name)

    def exec(self, handle: Handle, node: str | None, command: Sequence[str]) -> int:
        run, pods = handle.files, self.observe(handle).pods
        job, record = Job.from_json(run.read_job()), record_of(run).read()
        meant = [
            pod for pod in pods if not node or pod.node == node or is_pod_meant(pod.name, node)
        ]
        if node and not meant:
            names = ", ".join(f"{pod.name} on {pod.node}" for pod in pods) or "none"
            raise InvalidValue(f"{run.name} has no running node '{node}'. It has {names}.")
        if meant and record:
            place = [
                f"--jobid={record.id}",
                f"--nodelist={meant[0].node}",
                "--nodes=1",
                "--ntasks=1",
            ]
            terminal = ["--pty"] * (not command and os.isatty(0))
            command = [
                "srun",
                *place,
                "--overlap",
                "--export=ALL",
                *terminal,
                *(command or [os.getenv("SHELL") or "sh"]),
            ]
        else:
            tell(f"no node of {run.name} runs, so this is on this machine.")
        return run_here(command, job.plan.workdir, run, job.source.env)


class AllocationBackend(HostBackend):
    """The user's own allocation. Its runs are local ones, whose controller starts job steps."""

    controller_module = "paceline.backends.slurm.controller"

    @staticmethod
    def is_here() -> bool:
        """False on its only node, and where srun has started this command on each of several."""
        variable = os.environ.get
        is_spread = variable("SLURM_JOB_NUM_NODES") != "1" or not variable("SLURMD_NODENAME")
        if (tasks := variable("SLURM_STEP_NUM_TASKS", "1")) != "1":
            tell(
                f"srun has started {tasks} separate runs. For one across its nodes, leave srun out."
            )
        return is_spread and tasks == "1"

    @property
    def has_gpus(self) -> bool | None:
        return True if _gpus_here() else None

    def ranks_per_node(self, kind: str) -> int:
        cpus = re.match("[0-9]*", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
        return sizing.ranks_for(kind, _gpus_here(), int((cpus and cpus[0]) or 1))

    def fit(self, submission: Submission, options: Options) -> Submission:
        given, plan = int(os.environ["SLURM_JOB_NUM_NODES"]), submission.job.plan
        if plan.search:
            lanes = max(min(plan.search.most_at_once, given // plan.nodes), 1)
            submission = submission.with_plan(search=dataclasses.replace(plan.search, lanes=lanes))
        elif options.nodes is None and plan.launch == 1 and not plan.experiment:
            size = Options(nodes=given).plan_changes()
            submission = submission.with_plan(
                **size, rank_variables=plan.program.kind != "command" or plan.rank_variables
            )
        if options.nodes is None or not plan.experiment:
            gpus = _gpus_here() or None
            submission = sizing.sized(
                submission, options, gpus, self.ranks_per_node("cpu"), gpus or 1
            )[0]
        if (needed := submission.job.plan.min_nodes) > given:
            raise InvalidValue(
                f"it needs {needed} nodes, and this allocation has {given}. Give fewer --nodes, or "
                "--on slurm for a job of its own, or --on local."
            )
        return submission.with_notes(
            f"using the nodes of Slurm's job {os.environ['SLURM_JOB_ID']}."
        )


def why_pending(facts: dict[str, str]) -> Problem:
    code, start = facts.get("Reason", "None"), facts.get("StartTime", "")
    known = (words for pattern, words in _REASONS.items() if re.fullmatch(pattern, code))
    reason, remedy = next(known, ("it waits", "See `scontrol show job {id}`"))
    if remedy == _WAIT and start[:1].isdigit():
        remedy = f"Slurm expects to start it by {start[:16].replace('T', ' ')}"
    said = f" ({code})" * (code != "None")
    return Problem(
        "queue",
        f"job {facts['JobId']} is pending: {reason}{said}",
        remedy.format(id=facts["JobId"]),
    )


def _without_its_job(
    run: RunFolder, status: RunStatus, record: SlurmJob | None, facts: dict[str, str] | None
) -> RunStatus:
    """Return the status of a run whose job has ended without a last word from its controller."""
    keep_secret(os.environ.get(name, "") for name in run.read_job()["source"]["secrets"])
    plan, state = run.plan(), facts["JobState"] if facts else None
    output, has_started = run.folder.read(OUTPUT_FILE), bool(record and record.hosts)
    has_only_waited = not (record and record.is_running) and (has_started or output is None)
    status = dataclasses.replace(status, pods=[], problems=[])
    if not plan.suspended and (state == "CANCELLED" or (state is None and has_only_waited)):
        cause = Cause("signal", CANCELLED)
        return dataclasses.replace(status, state=State.SUSPENDED, cause=cause, gave_up=CANCELLED)
    why = f"Slurm's job has ended{f' as {state}' if state else ''}"
    if output is None and not has_started:
        why += f", and could not write to {run.folder}. Give a --store that the nodes can see"
    elif lines := mask((output or b"").decode(errors="replace")).strip().splitlines():
        why += f". The last line of {run.folder}/{OUTPUT_FILE} is: {lines[-1][:500]}"
    return derive_status(status, plan, Observation(is_lost=True, failure=Cause("lost", why)), None)


def _last_look(run: RunFolder) -> JsonFile[_Look]:
    return JsonFile(run.folder, ".slurm-seen.json", Format("paceline.slurm-look"), _Look)


def _look(run: RunFolder, job_id: str, waited: float) -> dict[str, str] | None:
    """Ask Slurm, the more seldom the longer nothing has happened, however many commands follow."""
    pause = min(max(waited / 4, _BETWEEN_LOOKS[0]), _BETWEEN_LOOKS[1])
    with contextlib.suppress(DamagedFile):
        last = _last_look(run).read()
        if last and last.id == job_id and 0 <= time.time() - last.time < min(pause, waited):
            return last.facts
    facts = commands.facts_of(job_id)
    kept = facts and {
        key: facts[key] for key in facts.keys() & {"JobId", "JobState", "Reason", "StartTime"}
    }
    with contextlib.suppress(OSError):
        _last_look(run).write(_Look(job_id, time.time(), kept), durable=False)
    return kept


def _changed_at(run: RunFolder, name: str) -> float:
    with Path(run.folder.path, name).open("rb") as file:  # which makes NFS look again
        return os.fstat(file.fileno()).st_mtime


def _is_node_local(path: str) -> bool:
    return any(map(Path(path).resolve().is_relative_to, _NODE_LOCAL))


def _is_one_machine() -> bool:
    hosts = {host.partition(".")[0] for host in commands.nodes_in("", "%n").values()}
    return hosts == {socket.gethostname().partition(".")[0]}


def _gpus_here() -> int:
    given = os.environ.get("SLURM_GPUS_ON_NODE") or os.environ.get("SLURM_GPUS_PER_NODE") or "0"
    return int(count) if (count := given.rpartition(":")[2]).isdecimal() else 0
