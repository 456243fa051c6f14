"""The controller of a run in an allocation. It keeps a job step going on each node."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from paceline.backends.host.launchers import LauncherController, Node
from paceline.backends.host.process import Command, ProcessGroup
from paceline.backends.slurm import commands, step
from paceline.backends.slurm.settings import seconds_in
from paceline.errors import ClusterError
from paceline.job import plan as names
from paceline.job.spec import Submission
from paceline.job.status import PodStatus
from paceline.store.logs import LogWriter
from paceline.store.runs import RunFolder

CLUSTER = "slurm"
CANCELLED = "its job was cancelled from outside, as by scancel"
TIME_LIMIT, PREEMPTION = "reached its time limit", "been preempted"
REFUSAL = "been refused a step on one of its nodes"

_MOST_SECONDS_TO_SAVE = 300.0
_BETWEEN_LOOKS = 5.0
_NODE_FAILURE = re.compile(r"srun: error: Node failure on (\S+)")
_NO_STEP = "srun: error: Unable to create step"  # as on a node that has just been down
_PLANNED_EXIT = re.compile(
    rf"srun: error: \S+ task 0: Exited with exit code {names.EXIT_REPLACE_ME}"
)
_OF_ONE_TASK = re.compile(r"SLURM_(N(TASKS|PROCS)|(CPUS|GPUS|TRES)_PER_TASK|\w+_BIND|DISTRIBUTION)")


class _StepLog(LogWriter):
    """It also has what srun says of the step."""

    lost_node: str | None = None
    was_refused = False

    def write(self, texts: Sequence[str]) -> None:
        self.was_refused |= any(text.startswith(_NO_STEP) for text in texts)
        for found in filter(None, map(_NODE_FAILURE.match, texts)):
            self.lost_node = found[1]
        super().write([text for text in texts if not _PLANNED_EXIT.match(text)])


class Step(Node):
    """It is told to stop through srun's input, since srun would kill it at a signal."""

    def __init__(self, name: str, process: ProcessGroup, input: int) -> None:
        self._input = input
        super().__init__(name, process, lambda: os.close(input))

    def ask_to_stop(self) -> None:
        with contextlib.suppress(OSError):
            if self.process.is_running:
                os.write(self._input, b"\n")


class AllocationController(LauncherController):
    look_seconds, status_seconds = 0.5, 1.0  # the file system is a whole cluster's

    def __init__(
        self, run: RunFolder, submission: Submission, save_seconds: int | None = None
    ) -> None:
        super().__init__(run, submission)
        self.job_id, self._save_seconds = os.environ["SLURM_JOB_ID"], save_seconds
        self._addresses = commands.nodes_in(os.environ["SLURM_JOB_NODELIST"], "%o")
        self.hosts = list(self._addresses)
        self.leaving: str | None = None
        """Why the nodes are being given up, if the run has not come to rest."""
        self._step_logs: dict[int, _StepLog] = {}
        self.facts: dict[str, str] = {}
        self._asked_at, self._save_at = -_BETWEEN_LOOKS, float("inf")
        self.ask_slurm()

    @property
    def node_count(self) -> int:
        plan = self.job.plan
        whole_trials = len(self.hosts) // plan.nodes * plan.nodes
        return min(plan.pod_count, whole_trials if plan.search else len(self.hosts))

    @property
    def is_leaving(self) -> bool:
        return self.leaving is not None

    @property
    def may_restart(self) -> bool:
        return self.run.can_resume(self.job.plan) or self.job.plan.may_restart_any_script

    @property
    def lost_node(self) -> str | None:
        return next(filter(None, (log.lost_node for log in self._step_logs.values())), None)

    @property
    def was_preempted(self) -> bool:
        return self.facts.get("PreemptTime", "")[:1].isdigit()

    @property
    def limit_and_use(self) -> tuple[float | None, float]:
        """The job's time limit, and how many seconds of it were gone when Slurm was last asked."""
        limit, used = (seconds_in(self.facts.get(key, "")) for key in ("TimeLimit", "RunTime"))
        return limit, used or 0

    def ask_slurm(self) -> None:
        """Learn of a preemption, and of the time limit, which an admin may have extended."""
        self._asked_at = time.monotonic()
        with contextlib.suppress(ClusterError):
            self.facts = commands.facts_of(self.job_id) or {}
            limit, used = self.limit_and_use
            margin = self._save_seconds or min((limit or 0) / 5, _MOST_SECONDS_TO_SAVE)
            self._save_at = self._asked_at + limit - used - margin if limit else float("inf")

    def reconcile(self) -> None:
        if not self.leaving and self.job.plan.min_nodes > len(self.hosts):
            self.job = self.job.scaled(count := len(self.hosts))
            self.run.job.write(self.job.to_json())
            LogWriter(self.run.logs, CLUSTER).write(
                [f"paceline: the allocation has {count} nodes."]
            )
        has_exits = any(
            not node.process.is_running and node.process.exit_code for node in self.nodes.values()
        )
        is_due = time.monotonic() >= self._save_at and self.may_restart
        if not self.leaving and (has_exits or is_due):
            if has_exits and time.monotonic() - self._asked_at < _BETWEEN_LOOKS:
                return  # no node is replaced before Slurm has said whether it has preempted the job
            self.ask_slurm()
            if self.was_preempted:
                self.leaving = PREEMPTION
            elif time.monotonic() >= self._save_at and self.may_restart:
                self.leaving = TIME_LIMIT
            elif any(log.was_refused for log in self._step_logs.values()):
                self.leaving = REFUSAL
        super().reconcile()
        if self.leaving and not self.observe().has_live_nodes:
            self.leave()

    def leave(self) -> None:
        """The batch script is the user's, so it is theirs to go on."""
        self.suspend(f"Slurm's job has {self.leaving}")

    def pods(self) -> list[PodStatus]:
        return [
            PodStatus(node.name, "Running", 0, None, None, self.hosts[index])
            for index, node in self.nodes.items()
            if node.process.is_running
        ]

    def start_node(self, name: str, index: int) -> Node:
        host, peer = self.hosts[index], self.hosts[index - 1]
        place = ["--nodes=1", "--ntasks=1", "--ntasks-per-node=1", f"--nodelist={host}"]
        manner = [
            "--overlap",
            "--whole",
            "--mpi=none",
            "--export=ALL",
            "--quiet",
        ]
        own = [sys.executable, "-m", step.__name__, self._addresses[peer] if peer != host else ""]
        variables = {
            k: v for k, v in self.variables_for(name, index).items() if not _OF_ONE_TASK.match(k)
        }
        variables[names.NODE_NAME_VARIABLE] = host
        read_end, write_end = os.pipe()
        argv = ["srun", *place, *manner, f"--job-name={name}", *own]
        command = Command(argv, variables, Path("/"), stdin=read_end)
        log = self._step_logs[index] = _StepLog(self.run.logs, name)
        try:
            return Step(name, self.process_for(command, log), write_end)
        finally:
            os.close(read_end)


if __name__ == "__main__":
    AllocationController.main()
