"""The little that the operator keeps of each object that it has made. No I/O."""

from dataclasses import dataclass

from paceline.common.records import Json
from paceline.kubeflow import api_objects
from paceline.kubeflow.names import CONTROLLER_NAME
from paceline.kubeflow.pods import LABEL_PREFIX
from paceline.kubeflow.reconcile import PodPhase, SeenPod

OPERATOR_LABELS = {f"{LABEL_PREFIX}operator-name": CONTROLLER_NAME}
JOB_LABEL = f"{LABEL_PREFIX}job-name"
DIGEST_ANNOTATION, STOPPED_ANNOTATION = "paceline/digest", "paceline/stopped"

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")


@dataclass(frozen=True, slots=True)
class Owned:
    uid: str
    owner: str | None
    is_leaving: bool
    digest: str
    """Of what it was made from, for an object that follows changes to its job."""
    phase: str


@dataclass(frozen=True, slots=True)
class OwnedPod:
    seen: SeenPod
    owner: str | None
    started_at: float | None
    """When its node took it on."""
    is_stopped: bool
    warnings: tuple[tuple[str, str], ...]
    """Reasons and messages, for events on the job."""


def job_of(data: Json) -> str:
    return str(data["metadata"].get("labels", {}).get(JOB_LABEL, ""))


def owner_of(data: Json) -> str | None:
    owners = data["metadata"].get("ownerReferences", ())
    return next((str(owner["uid"]) for owner in owners if owner.get("controller")), None)


def owned(data: Json) -> Owned:
    metadata, phase = data["metadata"], (data.get("status") or {}).get("phase", "")
    digest = metadata.get("annotations", {}).get(DIGEST_ANNOTATION, "")
    return Owned(metadata["uid"], owner_of(data), api_objects.is_leaving(data), digest, phase)


def owned_pod(data: Json) -> OwnedPod:
    metadata, phase = data["metadata"], api_objects.phase_of(data)
    ending = api_objects.main_status(data).get("state", {}).get("terminated", {})
    seen = SeenPod(
        metadata["name"],
        metadata["uid"],
        PodPhase.RUNNING if phase == "Unknown" else PodPhase(phase),
        api_objects.created_at(data),
        exit_code=None if api_objects.is_live(data) else ending.get("exitCode"),
        restarts=sum(each.get("restartCount", 0) for each in api_objects.container_statuses(data)),
        stopping=api_objects.is_leaving(data),
    )
    started_at = api_objects.seconds(data.get("status", {}).get("startTime")) or None
    is_stopped = STOPPED_ANNOTATION in metadata.get("annotations", {})
    return OwnedPod(seen, owner_of(data), started_at, is_stopped, _warnings(data))


def _warnings(pod: Json) -> tuple[tuple[str, str], ...]:
    found, start = [], f"Error pod {api_objects.name_of(pod)}"
    for status in api_objects.container_statuses(pod):
        waiting, ended = (status.get("state", {}).get(key, {}) for key in ("waiting", "terminated"))
        who = f"{start} container {status['name']}"
        if waiting.get("message") and waiting.get("reason") not in _ORDINARY_WAITS:
            found.append(
                (waiting.get("reason", "Waiting"), f"{who} waiting message: {waiting['message']}")
            )
        if ended.get("exitCode"):
            how = f"exitCode: {ended['exitCode']} terminated message: {ended.get('message', '')}"
            found.append((ended.get("reason", "Error"), f"{who} {how}"))
    for condition in pod.get("status", {}).get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            message = f"{start} condition message: {condition.get('message', '')}"
            found.append((condition.get("reason", "Unschedulable"), message))
    return tuple(found)


def trimmed(job: Json) -> Json:
    """A job is kept whole, apart from the server's notes on who has written which field."""
    metadata = {key: value for key, value in job["metadata"].items() if key != "managedFields"}
    return {**job, "metadata": metadata}
