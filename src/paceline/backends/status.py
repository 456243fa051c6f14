"""Derive a run's status from what a backend sees of its nodes and from the run's folder."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from paceline.common.records import from_json
from paceline.job.plan import Plan
from paceline.job.status import Cause, Condition, PodStatus, Problem, RunStatus, State, holds
from paceline.store.attempts import Attempt, End, Outcome, PodActivity, Presence
from paceline.store.folder import DamagedFile
from paceline.store.runs import RunFolder


@dataclass(frozen=True)
class Observation:
    """One look at a run's nodes."""

    conditions: list[Condition] = field(default_factory=list)
    """The states that the scheduler has put the job through."""
    has_live_nodes: bool = False
    pods: list[PodStatus] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    failure: Cause | None = None
    """How a node has failed. It is the cause unless the launchers have recorded a better one."""
    endings: dict[str, str] = field(default_factory=dict)
    """Why each ended node has ended, by name, where the scheduler knows."""
    restarts: int = 0
    """The restarts of a manifest's pods, in all launches."""
    is_lost: bool = False
    """True if the run is recorded as active, and nothing of it is alive."""


@dataclass(frozen=True)
class History:
    """What the launchers and the ranks have written into the run's folder."""

    attempts: Sequence[Attempt] = ()
    presences: Sequence[Presence] = ()
    """Only that of the open attempt's first member, which has its progress."""
    saved_train_seconds: float = 0.0
    """The training time that the newest checkpoint holds."""
    ended_trials: int = 0
    can_resume: bool = True

    @classmethod
    def read(cls, run: RunFolder, plan: Plan) -> "History":
        if plan.program.kind == "manifest":
            return cls()
        attempts = run.attempts.history()
        first = [m.index for each in attempts[-1:] if not each.end for m in each.start.members[:1]]
        return cls(
            attempts,
            list(run.presences.read(plan.launch, first).values()),
            run.checkpoints.saved_train_seconds(),
            len(run.search.finished_places()) if plan.search else 0,
            run.can_resume(plan),
        )


def derive_status(
    before: RunStatus, plan: Plan, seen: Observation, history: History | None
) -> RunStatus:
    """Return the next status. `history` is None while no node has started. This does no I/O."""
    if seen.is_lost and plan.suspended:
        status = dataclasses.replace(before, state=State.SUSPENDED)
    elif seen.is_lost:
        why = "its processes were killed, the machine went down, or its disk failed"
        cause = Cause("lost", seen.failure.message if seen.failure else why, step=before.step)
        status = dataclasses.replace(before, state=State.FAILED, cause=cause, gave_up=None)
    elif history is None:
        state = State.RESTARTING if before.state is State.RUNNING else before.state
        status = dataclasses.replace(before, state=state if state.is_active else State.CREATED)
    elif plan.program.kind == "manifest":
        status = _from_conditions(before, plan, seen)
    else:
        status = _from_attempts(before, plan, seen, history)
    has_recovered = status.state is State.RUNNING and not status.is_manifest
    problems = [each for each in seen.problems if not (has_recovered and each.kind == "crash")]
    return dataclasses.replace(
        status,
        pods=seen.pods,
        problems=problems if status.state.is_active else [],
        parent=plan.parent,
    )


def first_status(before: RunStatus, name: str, plan: Plan) -> RunStatus:
    """Return the status that a launch has until its nodes have been looked at."""
    return dataclasses.replace(
        before,
        name=name,
        is_manifest=plan.program.kind == "manifest",
        state=State.CREATED,
        gave_up=None,
        conditions=[],
        pods=[],
        nodes=plan.nodes,
        nproc=plan.nproc,
        number=plan.number,
        parent=plan.parent,
        trials=plan.search.trials if plan.search else None,
    )


def stored_status(entry: RunFolder) -> RunStatus:
    """Read the status that was last written to a run's folder on this machine."""
    with contextlib.suppress(DamagedFile):  # it is not synced while the run is active
        if stored := entry.status.read():
            return from_json(RunStatus, stored)
    if not entry.exists():
        entry.read_job()  # raises the error for a removed run
    return RunStatus(entry.name, Path(entry.folder.path).stat().st_mtime)


def _from_conditions(before: RunStatus, plan: Plan, seen: Observation) -> RunStatus:
    """A manifest's pods have no launcher, so Kubeflow's conditions are all that is known."""
    latest = next(condition for condition in reversed(seen.conditions) if condition.status)
    state, cause, gave_up = latest.type, seen.failure, None
    if not state.is_active and seen.has_live_nodes:
        state = State.RUNNING
    if state is State.FAILED:
        cause, gave_up = cause or Cause("pod", latest.message), latest.message.rstrip(".")
    return dataclasses.replace(
        before,
        state=state,
        cause=cause,
        gave_up=gave_up,
        restarts=seen.restarts,
        nodes=plan.nodes,
        conditions=seen.conditions,
    )


def _from_attempts(before: RunStatus, plan: Plan, seen: Observation, history: History) -> RunStatus:
    ends = [attempt.end for attempt in history.attempts if attempt.end]
    last = history.attempts[-1] if history.attempts else None
    current = last if last and last.start.launch == plan.launch else None
    end = current.end if current else None
    state = _state(seen, current)
    step, total_steps, train_seconds = _progress(before, seen, history, current)
    if plan.search:
        step, total_steps = history.ended_trials, plan.search.trials
    cause = next((each.cause for each in reversed(ends) if each.cause), None)
    if cause and cause.kind == "rejection" and not (end and end.cause):
        cause = None  # it has been resumed since
    if state is State.FAILED and not (end and end.gave_up):
        cause = seen.failure or Cause("pod", seen.conditions[-1].message)
    return dataclasses.replace(
        before,
        state=state,
        step=step,
        total_steps=total_steps,
        restarts=sum(each.outcome is Outcome.FAILED and each.gave_up is None for each in ends),
        preemptions=sum(each.outcome is Outcome.PREEMPTED for each in ends),
        cause=cause and _explained(cause, seen.endings),
        gave_up=end.gave_up if end else None,
        bad_nodes=sorted({each.node for each in ends if each.node and each.leaves_node}),
        nodes=len(current.start.members) if current else plan.nodes,
        nproc=plan.nproc,
        train_seconds=train_seconds,
        conditions=seen.conditions,
        number=plan.number,
        can_resume=history.can_resume or not history.attempts,
        trials=plan.search.trials if plan.search else None,
    )


def _state(seen: Observation, current: Attempt | None) -> State:
    """A run comes to rest only when its nodes are gone."""
    end = current.end if current else None
    if not seen.has_live_nodes:
        if end and end.is_final:
            return end.state
        for state in (State.FAILED, State.SUSPENDED):
            if holds(seen.conditions, state):
                return state
    if current is None:
        return State.CREATED
    is_winding_down = end and (end.is_final or end.outcome is Outcome.STOPPED)
    return State.RUNNING if end is None or is_winding_down else State.RESTARTING


def _progress(
    before: RunStatus, seen: Observation, history: History, current: Attempt | None
) -> tuple[int | None, int | None, float]:
    """Return the step, the total of steps, and the seconds spent on steps that were kept."""
    reached: PodActivity | End | None = current.end if current else None
    if current and reached is None:
        first = (current.start.members[0], current.start.number)
        reached = next(
            (p.vitals for p in history.presences if (p.member, p.attempt) == first), None
        )
    if reached is None or reached.step is None:
        return before.step, before.total_steps, history.saved_train_seconds
    is_kept = (
        seen.has_live_nodes
        if isinstance(reached, PodActivity)
        else reached.outcome is Outcome.SUCCEEDED
    )
    seconds = max(reached.train_seconds if is_kept else 0.0, history.saved_train_seconds)
    return reached.step, reached.total_steps or before.total_steps, seconds


def _explained(cause: Cause, endings: dict[str, str]) -> Cause:
    """The launchers know only that a node was lost. The scheduler may know why."""
    if not (ending := next(filter(None, map(endings.get, cause.lost_pods)), None)):
        return cause
    at = "" if cause.step is None else f" at step {cause.step}"
    return dataclasses.replace(cause, message=f"{ending}{at}")
