"""From a job and the pods seen, its next status and what to do. No I/O, and no clock."""

import dataclasses
import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

from paceline.backoff import delay_before_retry
from paceline.job.conditions import Condition, holds, is_finished, with_condition, with_state
from paceline.job.pods import Pod, pods
from paceline.job.resource import PyTorchJob
from paceline.plan import EXIT_REPLACE_ME
from paceline.states import State

FREE_PREEMPTION_ANNOTATION = "paceline/preemption-is-free"
"""On a job whose pods exit 143 only to be replaced: that exit then counts against no limit."""

_STEADY_SECONDS = 10.0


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
    uid: str
    quick_failures: int
    not_before: float


@dataclass(frozen=True)
class JobStatus:
    conditions: list[Condition] = field(default_factory=list)
    start_time: float | None = None
    completion_time: float | None = None
    past_failures: int = 0
    """Of pods that have been replaced. Kept here, since those pods are gone."""
    replacements: list[Replacement] = field(default_factory=list)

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


Action = CreatePod | DeletePod


@dataclass(frozen=True)
class Decision:
    status: JobStatus
    actions: list[Action]


def reconcile(
    job: PyTorchJob,
    status: JobStatus,
    seen: Sequence[SeenPod],
    now: float,
    its_pods: Sequence[Pod] | None = None,
) -> Decision:
    """Call it again by `activeDeadlineSeconds`, even if no pod changes."""
    name, seen = job.metadata.name, sorted(seen, key=lambda pod: pod.name)
    if not status.conditions:
        status = _enter(status, State.CREATED, f"PyTorchJob {name} is created.", now)
    if status.is_finished:
        return Decision(status, _delete([pod for pod in seen if pod.is_live]))
    if job.spec.run_policy.suspend:
        status = _enter(status, State.SUSPENDED, f"PyTorchJob {name} is suspended.", now)
        return Decision(status, _delete(seen))
    status = _started(status, name, now)

    wanted = {pod.name: pod for pod in its_pods or pods(job)}
    # A pod that is scaled away, or on its way out, says nothing about the job.
    present = {pod.name: pod for pod in seen if pod.name in wanted and not pod.stopping}
    if message := _success(job, wanted, present):
        return reconcile(job, _finish(status, State.SUCCEEDED, message, now), seen, now)
    deadline = job.spec.run_policy.active_deadline_seconds
    if deadline is not None and now - (status.start_time or 0.0) >= deadline:
        message = f"Job {name} has failed because it was active longer than specified deadline"
        return reconcile(job, _finish(status, State.FAILED, message, now), seen, now)
    failed = [pod for pod in present.values() if pod.phase is Phase.FAILED]
    for pod in failed:
        alike = sum(
            wanted[other.name].replica_type == wanted[pod.name].replica_type for other in failed
        )
        status = _handle_failure(job, status, wanted[pod.name], pod, alike, now)
    if _is_over_limit(job, status, [pod for pod in present.values() if pod.is_live]):
        message = f"Job {name} has failed because it has reached the specified backoff limit"
        status = _finish(status, State.FAILED, message, now)
    if status.is_finished:
        return reconcile(job, status, seen, now)

    if not failed and (message := _running(job, wanted, present)):
        status = _enter(status, State.RUNNING, message, now)
    taken = {pod.name for pod in seen} | {r.pod for r in status.replacements if now < r.not_before}
    creations = [CreatePod(pod) for pod in wanted.values() if pod.name not in taken]
    surplus = [pod for pod in seen if pod.name not in wanted]
    return Decision(status, [*_delete([*failed, *surplus]), *creations])


def _started(status: JobStatus, name: str, now: float) -> JobStatus:
    if holds(status.conditions, State.SUSPENDED):
        message = f"PyTorchJob {name} is resumed."
        resumed = Condition(State.SUSPENDED, False, "PyTorchJobResumed", message, now)
        conditions = with_condition(status.conditions, resumed)
        return dataclasses.replace(status, conditions=conditions, start_time=now)
    return dataclasses.replace(status, start_time=now) if status.start_time is None else status


def _deciders(job: PyTorchJob, wanted: dict[str, Pod], present: dict[str, SeenPod]) -> list[Phase]:
    """The phases of the Master or, if there is none, of the Workers."""
    deciding = next(iter(job.replica_specs))
    names = [pod.name for pod in wanted.values() if pod.replica_type == deciding]
    return [present[name].phase if name in present else Phase.PENDING for name in names]


def _success(job: PyTorchJob, wanted: dict[str, Pod], present: dict[str, SeenPod]) -> str | None:
    enough = any if job.spec.elastic_policy else all
    if not enough(phase is Phase.SUCCEEDED for phase in _deciders(job, wanted, present)):
        return None
    if "Master" in job.replica_specs:
        return f"PyTorchJob {job.metadata.name} is successfully completed."
    return f"PyTorchJob {job.metadata.namespace}/{job.metadata.name} successfully completed."


def _running(job: PyTorchJob, wanted: dict[str, Pod], present: dict[str, SeenPod]) -> str | None:
    if Phase.RUNNING not in _deciders(job, wanted, present):
        return None
    prefix = "" if "Master" in job.replica_specs else f"{job.metadata.namespace}/"
    return f"PyTorchJob {prefix}{job.metadata.name} is running."


def _handle_failure(
    job: PyTorchJob, status: JobStatus, pod: Pod, seen: SeenPod, failed_alike: int, now: float
) -> JobStatus:
    name, kind = job.metadata.name, pod.replica_type
    policy = job.replica_specs[kind].restart_policy
    if policy == "Never":
        message = f"PyTorchJob {name} is failed because {failed_alike} {kind} replica(s) failed."
        return _finish(status, State.FAILED, message, now)
    if policy == "ExitCode" and seen.exit_code is not None and seen.exit_code < 128:
        message = f'job "{name}" is failing because "{kind}" replica(s) failed.'
        return _finish(status, State.FAILED, message, now)
    previous = next((r for r in status.replacements if r.pod == pod.name), None)
    if previous and previous.uid == seen.uid:
        return status  # counted on an earlier pass
    is_free = (
        seen.exit_code == EXIT_REPLACE_ME and FREE_PREEMPTION_ANNOTATION in job.metadata.annotations
    )
    is_quick = now - seen.created_at < _STEADY_SECONDS and not is_free
    streak = previous.quick_failures if previous and is_quick else 0
    replacement = Replacement(
        pod.name, seen.uid, streak + is_quick, now + delay_before_retry(streak)
    )
    status = dataclasses.replace(
        status,
        past_failures=status.past_failures + seen.restarts + (not is_free),
        replacements=[*(r for r in status.replacements if r is not previous), replacement],
    )
    message = f"job {name} is restarting because {kind} replica(s) failed."
    return _enter(status, State.RESTARTING, message, now)


def _is_over_limit(job: PyTorchJob, status: JobStatus, live: list[SeenPod]) -> bool:
    limit = job.spec.run_policy.backoff_limit
    failures = status.past_failures + sum(pod.restarts for pod in live)
    return limit is not None and failures >= max(limit, 1)


def _enter(status: JobStatus, state: State, message: str, now: float) -> JobStatus:
    return dataclasses.replace(
        status, conditions=with_state(status.conditions, state, message, now)
    )


def _finish(status: JobStatus, state: State, message: str, now: float) -> JobStatus:
    return dataclasses.replace(_enter(status, state, message, now), completion_time=now)


def _delete(seen: Sequence[SeenPod]) -> list[Action]:
    return [DeletePod(pod.name) for pod in seen if not pod.stopping]
