"""Read fields of Kubernetes objects, as the API server returns them in JSON."""

import datetime
import re
import time
from collections.abc import Iterator

from paceline.common.records import Json
from paceline.job.status import Condition, State
from paceline.kubeflow.names import DISRUPTION_TARGET, main_container

REPLICA_FAILURE = "ReplicaFailure"
"""Our operator's condition for a refused pod or an invalid spec, as a Deployment has it."""

# The timestamps in a pod's log have nine decimals, and are in the node's time zone.
_STAMP = re.compile(r"([-\d]+T[:\d]+)(\.\d+)?([-+][:\d]+)?")


def name_of(data: Json) -> str:
    return str(data["metadata"]["name"])


def seconds(stamp: str | None) -> float:
    """Parse an RFC 3339 timestamp to Unix time. A missing one gives 0."""
    if not stamp:
        return 0.0
    whole, fraction, zone = _STAMP.findall(stamp)[0]
    moment = datetime.datetime.fromisoformat(whole + (zone or "+00:00"))
    return moment.timestamp() + float(f"0{fraction}")


def stamp(moment: float) -> str:
    """Format Unix time as an RFC 3339 timestamp."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))


def kubeflow_conditions(status: Json) -> list[Condition]:
    return [
        Condition(
            State(each["type"]),
            each["status"] == "True",
            each.get("reason", ""),
            each.get("message", ""),
            seconds(each.get("lastTransitionTime")),
        )
        for each in status.get("conditions") or ()
        if each["type"] in set(State)
    ]


def replica_failure(status: Json) -> Json | None:
    conditions = status.get("conditions") or ()
    return next((each for each in conditions if each["type"] == REPLICA_FAILURE), None)


def created_at(data: Json) -> float:
    return seconds(data["metadata"].get("creationTimestamp"))


def phase_of(pod: Json) -> str:
    return str(pod.get("status", {}).get("phase", "Pending"))


def is_live(pod: Json) -> bool:
    """Return True until the pod has succeeded or failed."""
    return phase_of(pod) not in ("Succeeded", "Failed")


def is_leaving(data: Json) -> bool:
    """Return True if the object is being deleted."""
    return "deletionTimestamp" in data["metadata"]


def is_disrupted(pod: Json) -> bool:
    """Return True if the cluster ends the pod for a reason of its own, such as a drain."""
    conditions = pod.get("status", {}).get("conditions") or ()
    return any((each["type"], each["status"]) == (DISRUPTION_TARGET, "True") for each in conditions)


def is_running(pod: Json) -> bool:
    """Return True if the main container is running, so that exec can reach it."""
    return is_live(pod) and "running" in main_status(pod).get("state", {})


def is_ready(pod: Json) -> bool:
    return bool(main_status(pod).get("ready")) and not is_leaving(pod)


def container_statuses(pod: Json) -> Iterator[Json]:
    for key in ("initContainerStatuses", "containerStatuses"):
        yield from pod.get("status", {}).get(key, ())


def main_status(pod: Json) -> Json:
    return next((s for s in container_statuses(pod) if s["name"] == main_container(pod)), {})


def ending_of(status: Json) -> Json:
    """Return a container's latest `terminated` state, or {} if it has never exited."""
    states = (status.get(key, {}).get("terminated") for key in ("state", "lastState"))
    return next((s for s in states if s and s.get("reason") != "ContainerStatusUnknown"), {})


def pvcs_of(pod: Json) -> list[str]:
    """Return the names of the PVCs that the pod mounts."""
    sources = (volume.get("persistentVolumeClaim") for volume in pod["spec"].get("volumes", ()))
    return [source["claimName"] for source in sources if source]
