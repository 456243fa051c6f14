"""The status of a run, as every backend reports it."""

import dataclasses
import enum
from dataclasses import dataclass, field

from paceline.common.console import counted
from paceline.job.plan import Parent


class State(str, enum.Enum):
    CREATED = "Created"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"

    @property
    def is_active(self) -> bool:
        return self in (State.CREATED, State.RUNNING, State.RESTARTING)

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Condition:
    type: State
    status: bool
    reason: str
    message: str
    time: float


def holds(conditions: list[Condition], state: State) -> bool:
    return any(condition.type is state and condition.status for condition in conditions)


def is_finished(conditions: list[Condition]) -> bool:
    return holds(conditions, State.SUCCEEDED) or holds(conditions, State.FAILED)


def with_state(
    conditions: list[Condition], state: State, message: str, now: float
) -> list[Condition]:
    return with_condition(
        conditions, Condition(state, True, f"PyTorchJob{state.value}", message, now)
    )


def with_condition(conditions: list[Condition], new: Condition) -> list[Condition]:
    same = (new.type, new.status, new.reason)
    if is_finished(conditions) or any((c.type, c.status, c.reason) == same for c in conditions):
        return conditions
    rivals = {State.RUNNING: State.RESTARTING, State.RESTARTING: State.RUNNING}
    kept = [c for c in conditions if c.type not in (new.type, rivals.get(new.type))]
    if new.status and new.type in (State.SUCCEEDED, State.FAILED):
        kept = [
            dataclasses.replace(c, status=False) if c.type is State.RUNNING else c for c in kept
        ]
    elif new.status and new.type is State.SUSPENDED and holds(kept, State.RUNNING):
        kept = with_condition(kept, dataclasses.replace(new, type=State.RUNNING, status=False))
    return [*kept, new]


@dataclass(frozen=True)
class Cause:
    kind: str
    """exception, mistake, change, divergence, unused, rejection, signal, exit, hang, pod, lost."""
    message: str
    rank: int | None = None
    pod: str | None = None
    step: int | None = None
    signal: str | None = None
    exit_code: int | None = None
    traceback: str | None = None
    place: str | None = None
    consequences: list[str] = field(default_factory=list)
    stacks: dict[str, str] = field(default_factory=dict)
    lost_pods: list[str] = field(default_factory=list)
    """If the cause is that pods vanished without a report: their names. `message` has the first."""


@dataclass(frozen=True)
class PodStatus:
    name: str
    phase: str
    restarts: int
    exit_code: int | None
    pid: int | None
    node: str | None = None


@dataclass(frozen=True)
class Problem:
    """Why an active run on a cluster is not running."""

    kind: str
    reason: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.reason.rstrip('.')}. {self.remedy}."


@dataclass(frozen=True)
class RunStatus:
    name: str
    created: float
    is_manifest: bool = False
    state: State = State.CREATED
    step: int | None = None
    total_steps: int | None = None
    restarts: int = 0
    """The restarts after failures. A preemption or a change of size does not count."""
    preemptions: int = 0
    cause: Cause | None = None
    """The cause of the latest failure, also if the run has recovered from it."""
    gave_up: str | None = None
    bad_nodes: list[str] = field(default_factory=list)
    """The cluster's nodes that have been the first cause of a failure twice."""
    nodes: int = 1
    nproc: int = 1
    wall_seconds: float = 0.0
    """Excludes the time that the run spent suspended or ended."""
    train_seconds: float = 0.0
    """The time spent on steps that were not trained again."""
    conditions: list[Condition] = field(default_factory=list)
    pods: list[PodStatus] = field(default_factory=list)
    """Listed only for a manifest, or on a cluster."""
    cluster: str | None = None
    """Its context and namespace. None for a local run."""
    problems: list[Problem] = field(default_factory=list)
    number: int = 0
    can_resume: bool = True
    """False if its script would start again from the top, since paceline keeps no state of it."""
    trials: int | None = None
    """A search's number of trials. Its `step` counts ended trials, and its size is a trial's."""
    parent: Parent | None = None
    stopped_at_rung: int | None = None
    """The rung, counted from 1, at which its search has stopped this trial early."""

    @property
    def is_waiting_for_pods(self) -> bool:
        is_pending = not any(pod.phase in ("Running", "Succeeded", "Failed") for pod in self.pods)
        return self.cluster is not None and self.state.is_active and is_pending

    @property
    def has_several_ranks(self) -> bool:
        return self.nodes * self.nproc > 1

    @property
    def goodput(self) -> float | None:
        if not self.wall_seconds or not self.train_seconds:
            return None
        return min(self.train_seconds / self.wall_seconds, 1.0)


def describe_state(status: RunStatus) -> str:
    """A trial that was stopped early or rejected has not failed, and has not finished either."""
    if status.state is State.SUCCEEDED and not status.trials:
        if status.cause and status.cause.kind == "rejection":
            return "Rejected"
        if status.stopped_at_rung:
            return f"Stopped at rung {status.stopped_at_rung}"
    return str(status.state)


def describe_size(status: RunStatus) -> str:
    if status.is_manifest:
        return counted(status.nodes, "pod")
    ranks = counted(status.nodes * status.nproc, "rank")
    size = ranks if status.nodes == 1 else f"{ranks} ({status.nodes} nodes)"
    return f"{size} a trial" if status.trials else size


def describe_step(status: RunStatus) -> str | None:
    if status.step is None:
        return None
    if status.trials:
        return f"{status.step}/{status.trials} trials"
    return f"{status.step}/{status.total_steps}" if status.total_steps else str(status.step)
