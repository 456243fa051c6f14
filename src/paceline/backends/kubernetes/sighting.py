"""One look at a job's objects in the cluster."""

from dataclasses import dataclass

from paceline.backends.kubernetes import objects
from paceline.backends.kubernetes.api import Cluster, Json, Refused
from paceline.backends.kubernetes.problems import problems_of
from paceline.backends.status import Problem
from paceline.job.cluster.launch import STAGE_LABEL
from paceline.job.conditions import Condition, is_finished, with_state
from paceline.states import State

_BATCH_STATES = {"Complete": State.SUCCEEDED, "Failed": State.FAILED}


@dataclass(frozen=True)
class Sighting:
    job: Json | None
    """Of a manifest with several, the latest."""
    pods: list[Json]
    conditions: list[Condition]
    problems: list[Problem]

    @property
    def has_live_pods(self) -> bool:
        return any(map(objects.is_live, self.pods))

    @property
    def stage(self) -> int:
        return _stage(self.job) if self.job else 0


def look(cluster: Cluster, labels: str, kinds: tuple[str, ...] = ("Job",)) -> Sighting:
    jobs = [job for kind in filter(cluster.serves, kinds) for job in cluster.find(kind, labels)]
    job = max((job for job in jobs if not objects.is_leaving(job)), key=_stage, default=None)
    pods = sorted(cluster.find("Pod", labels), key=objects.name_of)
    if job is None:
        return Sighting(None, pods, [], [])
    own = [pod for pod in pods if _stage(pod) == _stage(job)]
    conditions = _conditions(job, own)
    if is_finished(conditions):
        return Sighting(job, pods, conditions, [])
    return Sighting(
        job, pods, conditions, problems_of(job, own, warnings_in(cluster), cluster.now())
    )


def _stage(data: Json) -> int:
    return int(data["metadata"].get("labels", {}).get(STAGE_LABEL, 0))


def warnings_in(cluster: Cluster) -> list[Json]:
    try:
        return [{"message": "", **event} for event in cluster.find("Event", fields="type=Warning")]
    except Refused:  # the pods' own statuses tell most of it
        return []


def _conditions(job: Json, pods: list[Json]) -> list[Condition]:
    label, written = (
        f"{job['kind']} {objects.name_of(job)}",
        job.get("status", {}).get("conditions"),
    )
    conditions = with_state([], State.CREATED, f"{label} is created.", objects.created_at(job))
    if job["kind"] == "PyTorchJob":
        return objects.kubeflow_conditions(job.get("status") or {}) or conditions
    if started := [pod for pod in pods if objects.phase_of(pod) != "Pending"]:
        moment = objects.created_at(started[0])
        conditions = with_state(conditions, State.RUNNING, f"{label} is running.", moment)
    for each in written or ():
        if each["status"] == "True" and (state := _BATCH_STATES.get(each["type"])):
            message, moment = each.get("message"), objects.seconds(each.get("lastTransitionTime"))
            how = "is successfully completed" if state is State.SUCCEEDED else f"failed: {message}"
            conditions = with_state(conditions, state, f"{label} {how}.", moment)
    return conditions
