"""A run's status on a cluster, from a sighting and from its store."""

import dataclasses
import time

from paceline.backends.kubernetes.jobs import JobView
from paceline.backends.kubernetes.problems import how_it_ended
from paceline.backends.status import derive, derive_for_manifest, observe
from paceline.common.records import Json
from paceline.job.plan import EXIT_REPLACE_ME
from paceline.job.spec import Job
from paceline.job.status import (
    Cause,
    Condition,
    PodStatus,
    RunStatus,
    State,
    is_finished,
    with_state,
)
from paceline.kubeflow import api_objects
from paceline.store.runs import RunFolder


def status_of_composed(before: RunStatus, job: Job, seen: JobView, run: RunFolder) -> RunStatus:
    plan, trouble, told = job.plan, run.trouble_in(job.plan.launch), _first_ending(seen.pods)
    if trouble and "OOMKilled" not in (told or ""):
        told = trouble.message
    conditions = _conditions(before, job, seen)
    observed = observe(run, plan, conditions, seen.has_live_pods, told or _remembered(before, seen))
    if plan.search and any(map(api_objects.is_running, seen.pods)):  # other lanes may wait for room
        problems = [each for each in seen.problems if each.kind not in ("schedule", "refused")]
        seen = dataclasses.replace(seen, problems=problems)
    status = _explained(derive(before, observed), seen)
    if status.state is State.RUNNING:  # it has got over any crash
        problems = [each for each in seen.problems if each.kind != "crash"]
        seen = dataclasses.replace(seen, problems=problems)
    ends = [a.end.time for a in observed.attempts if a.end and a.start.launch == plan.launch]
    return _with_sighting(status, job, seen, ends[-1:])


def status_of_manifest(before: RunStatus, job: Job, seen: JobView) -> RunStatus:
    assert job.manifest is not None
    conditions, pods = _conditions(before, job, seen), [_pod_status(pod) for pod in seen.pods]
    is_early = seen.job is not None and seen.stage + 1 < len(job.manifest.jobs)
    if is_early and conditions[-1].type is State.SUCCEEDED:
        message = "the command that was to send the next job has been cut off."
        conditions = with_state(conditions[:1], State.FAILED, message, conditions[-1].time)
    ending = _first_ending(seen.pods)
    cause = Cause("exit", ending) if ending and not job.plan.suspended else before.cause
    # Kubeflow's operator may leave the pods of a finished job running.
    counted = [] if seen.job and is_finished(conditions) else pods
    status = derive_for_manifest(before, job.plan, conditions, counted, cause)
    restarts = max(before.restarts, sum(pod.restarts for pod in pods))
    return _with_sighting(dataclasses.replace(status, restarts=restarts), job, seen, [])


def as_waiting(before: RunStatus, job: Job, seen: JobView) -> RunStatus:
    """For an active run none of whose pods runs, without a look at its store."""
    state = State.RESTARTING if before.state is State.RUNNING else before.state
    status = dataclasses.replace(before, state=state if state.is_active else State.CREATED)
    return _with_sighting(status, job, seen, [])


def _conditions(before: RunStatus, job: Job, seen: JobView) -> list[Condition]:
    """Only `stop` suspends a run. A job that a queue holds back is waiting."""
    if seen.job and not job.plan.suspended:
        return [each for each in seen.conditions if each.type is not State.SUSPENDED]
    if is_finished(before.conditions):
        return before.conditions
    state, message = (
        State.FAILED,
        "its job was deleted from the cluster before it was seen to end.",
    )
    if job.plan.suspended:
        state, message = State.SUSPENDED, f"{job.name} is suspended."
    return with_state(before.conditions, state, message, time.time())


def _remembered(before: RunStatus, seen: JobView) -> str | None:
    is_unchanged = seen.job is None and before.state is State.FAILED
    return before.cause.message if is_unchanged and before.cause else None


def _first_ending(pods: list[Json]) -> str | None:
    """A pod that was told to leave is no cause."""

    def ending(pod: Json) -> Json:
        return api_objects.ending_of(api_objects.main_status(pod))

    own = [pod for pod in pods if ending(pod).get("exitCode") != EXIT_REPLACE_ME]
    own.sort(key=lambda pod: (api_objects.is_leaving(pod), ending(pod).get("finishedAt") or ""))
    return next(filter(None, map(how_it_ended, own)), None)


def _explained(status: RunStatus, seen: JobView) -> RunStatus:
    """The launchers know only that a pod was lost. The cluster may know why."""
    if cause := status.cause:
        for pod in seen.pods:
            lost, ending = f"pod {api_objects.name_of(pod)} was lost", how_it_ended(pod)
            if ending and lost in cause.message:
                cause = dataclasses.replace(cause, message=cause.message.replace(lost, ending))
    return dataclasses.replace(status, cause=cause)


def _with_sighting(status: RunStatus, job: Job, seen: JobView, ends: list[float]) -> RunStatus:
    assert job.cluster is not None
    is_active = status.state.is_active
    moments = ends or [condition.time for condition in status.conditions[-1:]]
    until = time.time() if is_active or not moments else moments[-1]
    return dataclasses.replace(
        status,
        wall_seconds=job.cluster.earlier_seconds + max(until - job.cluster.launched, 0.0),
        pods=[_pod_status(pod) for pod in seen.pods],
        problems=seen.problems if is_active else [],
    )


def _pod_status(pod: Json) -> PodStatus:
    main = api_objects.main_status(pod)
    return PodStatus(
        api_objects.name_of(pod),
        api_objects.phase_of(pod),
        sum(each.get("restartCount", 0) for each in api_objects.container_statuses(pod)),
        main.get("state", {}).get("terminated", {}).get("exitCode"),
        pid=None,
        node=pod["spec"].get("nodeName"),
    )
