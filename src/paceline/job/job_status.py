"""What `reconcile` is told of pods, what it remembers of a job, and what it asks for."""

import enum
from dataclasses import dataclass, field

from paceline.job.conditions import Condition, holds, is_finished
from paceline.job.pods import Pod
from paceline.states import State


class Phase(str, enum.Enum):
    PENDING = "Pending"
    RUNNING = "Running"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


@dataclass(frozen=True)
class SeenPod:
    name: str
    uid: str
    phase: Phase
    created_at: float
    exit_code: int | None = None
    """Of the main container. 128 plus the number for a signal."""
    restarts: int = 0
    """Of its containers, in place."""
    stopping: bool = False

    @property
    def is_live(self) -> bool:
        return self.phase in (Phase.PENDING, Phase.RUNNING)


@dataclass(frozen=True)
class Replacement:
    """The latest time that a failed pod was given up for a new one."""

    pod: str
    quick_failures: int
    not_before: float


@dataclass(frozen=True)
class ReplicaCounts:
    type: str
    active: int = 0
    succeeded: int = 0
    failed: int = 0


@dataclass(frozen=True)
class JobStatus:
    """Record it before acting on its decision. Then nothing is lost or counted twice."""

    conditions: list[Condition] = field(default_factory=list)
    start_time: float | None = None
    completion_time: float | None = None
    replicas: list[ReplicaCounts] = field(default_factory=list)
    past_failures: int = 0
    """Of pods that have been replaced. Kept here, since those pods are gone."""
    replacements: list[Replacement] = field(default_factory=list)
    dismissed: list[str] = field(default_factory=list)
    """The uids of pods that are accounted for, and only have to go."""

    @property
    def is_finished(self) -> bool:
        return is_finished(self.conditions)

    @property
    def has_succeeded(self) -> bool:
        return holds(self.conditions, State.SUCCEEDED)


@dataclass(frozen=True)
class CreatePod:
    pod: Pod


@dataclass(frozen=True)
class DeletePod:
    name: str


@dataclass(frozen=True)
class StopPod:
    """End its work, and keep the pod with its logs."""

    name: str
    after: float


@dataclass(frozen=True)
class DeleteJob:
    pass


Action = CreatePod | DeletePod | StopPod | DeleteJob


@dataclass(frozen=True)
class Decision:
    status: JobStatus
    actions: list[Action]
    wake_at: float | None = None
    """When to call again, even if nothing changes."""
