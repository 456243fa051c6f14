"""A controller that keeps one launcher going for each node, wherever that is started."""

import abc
import contextlib
import os
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from paceline.backends import strays
from paceline.backends.host import sandbox
from paceline.backends.host.controller import HostController
from paceline.backends.host.process import Command, ProcessGroup
from paceline.backends.status import Observation
from paceline.common.determined import path_with_this_python, python_path_with_alias
from paceline.common.process import as_status, python_path
from paceline.job import plan as names
from paceline.job.exits import LAUNCHER_POLICY, ExitAction, back_off
from paceline.job.plan import Plan
from paceline.job.spec import Submission
from paceline.job.status import Cause, PodStatus, State, is_finished, with_state
from paceline.store.logs import LogWriter
from paceline.store.runs import RunFolder


class Node:
    """One launcher process, from its start to its end."""

    def __init__(self, name: str, process: ProcessGroup, clean_up: Callable[[], object]) -> None:
        self.name, self.process, self.clean_up = name, process, clean_up
        self.started_at = time.monotonic()
        self.kill_at: float | None = None
        """Set once the node has been told to stop, so that its exit is no failure."""
        self.was_frozen = False
        self._frozen_since: float | None = None
        process.start()

    def stop(self, grace_seconds: float) -> None:
        if self.kill_at is None:
            self.kill_at = time.monotonic() + grace_seconds
            self.ask_to_stop()

    def ask_to_stop(self) -> None:
        self.process.terminate()

    def kill_if_overdue(self, hang_timeout: float) -> None:
        """A launcher that got SIGSTOP cannot run its watchdog, so this is the watchdog for it."""
        now = time.monotonic()
        is_frozen = hang_timeout and self.process.is_frozen()
        self._frozen_since = (self._frozen_since or now) if is_frozen else None
        self.was_frozen |= now - (self._frozen_since or now) > hang_timeout
        if self.was_frozen or (self.kill_at is not None and now >= self.kill_at):
            self.process.kill()


class LauncherController(HostController):
    def __init__(self, run: RunFolder, submission: Submission) -> None:
        super().__init__(run, submission)
        self._conditions = with_state([], State.CREATED, f"{run.name} is created.", time.time())
        self.nodes: dict[int, Node] = {}
        self._failures = 0
        self._last_failure: Cause | None = None
        self._quick_failures: dict[int, int] = {}
        self._not_before: dict[int, float] = {}

    @abc.abstractmethod
    def start_node(self, name: str, index: int) -> Node: ...

    @property
    def node_count(self) -> int:
        return self.job.plan.pod_count

    @property
    def is_leaving(self) -> bool:
        """True while the nodes are stopped for a reason other than the run's state."""
        return False

    def pods(self) -> list[PodStatus]:
        return []

    def poll(self) -> bool:
        ended = {index: node for index, node in self.nodes.items() if node.process.poll()}
        for index, node in ended.items():
            node.clean_up()
            how = "was stopped by a signal" if node.was_frozen else node.process.ending
            ending, launch = f"pod {node.name} {how}", self.job.plan.launch
            if node.process.exit_code and node.kill_at is None:
                recorded = self.run.trouble_in(launch)
                told = f"{ending}. `paceline logs {self.run.name}` has its output"
                why = self.run.reserve.trouble() or (recorded.message if recorded else told)
                self._last_failure = Cause("pod", why)
            with contextlib.suppress(OSError):
                self.run.report_dead_pod(launch, index, ending)
        return bool(ended)

    def reconcile(self) -> None:
        plan = self.job.plan
        if plan.suspended:
            self._enter(State.SUSPENDED, "is suspended")
        is_wanted = not (plan.suspended or self.is_leaving or is_finished(self._conditions))
        has_result = not plan.search and any(n.process.exit_code == 0 for n in self.nodes.values())
        is_over = has_result or is_finished(self._conditions)
        for index, node in list(self.nodes.items()):
            if node.process.is_running:  # the end of a job does not wait for a frozen node
                node.kill_if_overdue(1.0 if is_over else plan.hang_timeout)
            elif node.kill_at is not None or index >= self.node_count:
                del self.nodes[index]
            elif node.process.exit_code and is_wanted:
                self._count_failure(index, self.nodes.pop(index))
        codes = [node.process.exit_code for node in self.nodes.values() if node.kill_at is None]
        if is_wanted and codes == [0] * self.node_count:
            self._enter(State.SUCCEEDED, "is successfully completed")
        count = self.node_count if is_wanted and not is_finished(self._conditions) else 0
        for index, node in self.nodes.items():
            if index >= count:
                node.stop(plan.node_grace_seconds)
        for index in range(count):
            if index not in self.nodes and time.monotonic() >= self._not_before.get(index, 0):
                self.nodes[index] = self.start_node(f"{self.job.name}-worker-{index}", index)
                self._enter(State.RUNNING, "is running")

    def kill(self) -> None:
        for node in self.nodes.values():
            node.kill_at = 0.0
            node.process.kill()

    def observe(self) -> Observation:
        is_live = any(node.process.is_running for node in self.nodes.values())
        return Observation(self._conditions, is_live, self.pods(), failure=self._last_failure)

    def _count_failure(self, index: int, node: Node) -> None:
        """Fail the job, or set the time at which the node is replaced."""
        action = LAUNCHER_POLICY.action(as_status(node.process.exit_code or 0))
        self._failures += action is ExitAction.COUNT
        if action is ExitAction.FAIL_JOB or self._failures >= self.job.plan.node_failure_limit:
            self._enter(State.FAILED, f"has failed, because pod {node.name} did")
            return
        now, streak = time.monotonic(), self._quick_failures.get(index, 0)
        self._quick_failures[index], delay = back_off(action, now - node.started_at, streak)
        self._not_before[index] = now + delay
        self._enter(State.RESTARTING, f"is restarting, because pod {node.name} has failed")

    def _enter(self, state: State, phrase: str) -> None:
        message = f"{self.run.name} {phrase}."
        self._conditions = with_state(self._conditions, state, message, time.time())

    def process_for(self, command: Command, log: LogWriter) -> ProcessGroup:
        mark = f"{strays.run_mark(self.run)}.{uuid.uuid4()}"
        return ProcessGroup("launcher", command, log, self.logs, mark)

    def variables_for(self, name: str, index: int) -> dict[str, str]:
        """Return a launcher's environment, but for what only its own machine can tell."""
        plan, source = self.job.plan, self.job.source
        inherited = {**os.environ, **source.env}
        paths = [*python_path(inherited), *(str(Path(path).parent) for path in source.includes)]
        own_path = os.pathsep.join(str(Path(plan.workdir, path)) for path in paths)
        return {
            **inherited,
            "PATH": path_with_this_python(inherited),
            "PYTHONPATH": python_path_with_alias({"PYTHONPATH": own_path}),
            # A command that calls torchrun finds these on a cluster too.
            "PYTHONUNBUFFERED": "1",
            "PET_NPROC_PER_NODE": str(plan.nproc),
            "PET_NNODES": str(plan.pod_count),
            names.POD_NAME_VARIABLE: name,
            names.POD_INDEX_VARIABLE: str(index),
            names.RUN_FOLDER_VARIABLE: str(self.run.folder),
            names.OUTPUT_VARIABLE: self.run.output.path,
        }


def launcher_in(
    scratch: Path, plan: Plan, given: dict[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Return its argv and variables. It works in `scratch`, where no file shadows its modules."""
    argv, variables = (
        [sys.executable, "-m", "paceline.launch"],
        {**given, names.SCRATCH_VARIABLE: str(scratch)},
    )
    if plan.has_hook:  # which may well run `pip install`
        variables |= sandbox.make_environment(scratch / "env")
        variables["PATH"] = os.pathsep.join([str(scratch / "env/bin"), variables["PATH"]])
        argv[0] = str(scratch / "env/bin/python")
    return argv, variables
