"""A run's status, derived by one pure function from the store and the pods seen."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.job.plan import Plan
from paceline.job.status import Cause, Condition, PodStatus, RunStatus, State, holds
from paceline.store.attempts import Attempt, End, Outcome, PodActivity, Presence
from paceline.store.runs import RunFolder


@dataclass(frozen=True)
class Observation:
    plan: Plan
    conditions: list[Condition]
    has_live_pods: bool
    attempts: Sequence[Attempt]
    presences: Sequence[Presence]
    saved_train_seconds: float
    """What the newest checkpoint holds."""
    pod_trouble: str | None = None
    """How the pod that failed last has ended."""
    ended_trials: int = 0
    can_resume: bool = True


def observe(
    run: RunFolder,
    plan: Plan,
    conditions: list[Condition],
    has_live_pods: bool,
    pod_trouble: str | None = None,
) -> Observation:
    """All that `derive` needs from the store."""
    return Observation(
        plan,
        conditions,
        has_live_pods,
        run.attempts.history(),
        list(run.presences.read(plan.launch).values()),
        run.checkpoints.saved_train_seconds(),
        pod_trouble,
        len(run.search.finished_places()) if plan.search else 0,
        run.can_resume(plan),
    )


def derive(before: RunStatus, seen: Observation) -> RunStatus:
    ends = [attempt.end for attempt in seen.attempts if attempt.end]
    last = seen.attempts[-1] if seen.attempts else None
    current = last if last and last.start.launch == seen.plan.launch else None
    end = current.end if current else None
    state = _state(seen, current)
    step, total_steps, train_seconds = _progress(before, seen, current)
    if search := seen.plan.search:
        step, total_steps = seen.ended_trials, search.trials
    cause = next((other.cause for other in reversed(ends) if other.cause), None)
    if state is State.FAILED and not (end and end.gave_up):
        cause = Cause("pod", seen.pod_trouble or seen.conditions[-1].message)
    return dataclasses.replace(
        before,
        state=state,
        step=step,
        total_steps=total_steps,
        restarts=sum(map(_led_to_restart, ends)),
        preemptions=sum(other.outcome is Outcome.PREEMPTED for other in ends),
        cause=cause,
        gave_up=end.gave_up if end else None,
        nodes=len(current.start.members) if current else seen.plan.nodes,
        nproc=seen.plan.nproc,
        train_seconds=train_seconds,
        conditions=seen.conditions,
        number=seen.plan.number,
        can_resume=seen.can_resume or not seen.attempts,
        trials=search.trials if search else None,
    )


def derive_for_manifest(
    before: RunStatus,
    plan: Plan,
    conditions: list[Condition],
    pods: list[PodStatus],
    first_failure: Cause | None,
) -> RunStatus:
    latest = next(condition for condition in reversed(conditions) if condition.status)
    state, cause, gave_up = latest.type, first_failure, None
    if not state.is_active and any(pod.phase in ("Pending", "Running") for pod in pods):
        state = State.RUNNING
    if state is State.FAILED:
        cause, gave_up = first_failure or Cause("pod", latest.message), latest.message.rstrip(".")
    return dataclasses.replace(
        before,
        state=state,
        cause=cause,
        gave_up=gave_up,
        nodes=plan.nodes,
        conditions=conditions,
        pods=pods,
    )


def as_launched(before: RunStatus, plan: Plan) -> RunStatus:
    """Until its pods have been looked at."""
    return dataclasses.replace(
        before,
        is_manifest=plan.program.kind == "manifest",
        state=State.CREATED,
        gave_up=None,
        conditions=[],
        pods=[],
        nodes=plan.nodes,
        nproc=plan.nproc,
        number=plan.number,
        trials=plan.search.trials if plan.search else None,
    )


def as_lost(status: RunStatus, suspended: bool, disk_trouble: str | None = None) -> RunStatus:
    """For a run that is recorded as active, while nothing of it is alive."""
    status = dataclasses.replace(status, pods=[])
    if suspended:
        return dataclasses.replace(status, state=State.SUSPENDED)
    message = disk_trouble or "its processes were killed, the machine went down, or its disk failed"
    return dataclasses.replace(
        status, state=State.FAILED, cause=Cause("lost", message, step=status.step), gave_up=None
    )


def _state(seen: Observation, current: Attempt | None) -> State:
    """A run comes to rest only when its pods are gone."""
    end = current.end if current else None
    if not seen.has_live_pods:
        if end and end.is_final and end.cause and end.cause.kind == "change":
            return State.SUSPENDED
        if end and end.is_final:
            return State.SUCCEEDED if end.outcome is Outcome.SUCCEEDED else State.FAILED
        for state in (State.FAILED, State.SUSPENDED):
            if holds(seen.conditions, state):
                return state
    if current is None:
        return State.CREATED
    is_winding_down = end and (end.is_final or end.outcome is Outcome.STOPPED)
    return State.RUNNING if end is None or is_winding_down else State.RESTARTING


def _progress(
    before: RunStatus, seen: Observation, current: Attempt | None
) -> tuple[int | None, int | None, float]:
    reached: PodActivity | End | None = current.end if current else None
    if current and reached is None:
        first = current.start.members[0]
        of_first = (
            p for p in seen.presences if (p.member, p.attempt) == (first, current.start.number)
        )
        reached = next((presence.vitals for presence in of_first), None)
    if reached is None or reached.step is None:
        return before.step, before.total_steps, seen.saved_train_seconds
    is_kept = (
        seen.has_live_pods
        if isinstance(reached, PodActivity)
        else reached.outcome is Outcome.SUCCEEDED
    )
    seconds = reached.train_seconds if is_kept else 0.0
    return (
        reached.step,
        reached.total_steps or before.total_steps,
        max(seconds, seen.saved_train_seconds),
    )


def _led_to_restart(end: End) -> bool:
    return end.outcome is Outcome.FAILED and end.gave_up is None
