"""Kubernetes Events on jobs, with the reasons that Kubeflow's operator gives."""

import contextlib
import hashlib
import logging
import queue
from collections.abc import Mapping

from paceline.common.records import Json
from paceline.errors import ClusterError
from paceline.job.status import State
from paceline.kube.api import Cluster, Refused
from paceline.kubeflow import api_objects
from paceline.kubeflow.model import PyTorchJob
from paceline.kubeflow.names import CONTROLLER_NAME
from paceline.kubeflow.reconcile import JobStatus
from paceline.operator.informer import Key
from paceline.operator.scheduling import Gang
from paceline.operator.state import OwnedPod

_MOST_WAITING = 5000
_MOST_REMEMBERED = 4096
"""For each job."""
_LONGEST_MESSAGE = 1024

log = logging.getLogger(__name__)


class Events:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._waiting: queue.Queue[Json] = queue.Queue(_MOST_WAITING)
        self._sent: dict[Key, dict[str, None]] = {}

    def record(self, job: Json, kind: str, reason: str, message: str, occasion: str = "") -> None:
        """`occasion` tells apart two events that have the same words."""
        metadata = job["metadata"]
        digest = hashlib.sha256(f"{metadata['uid']} {reason} {message} {occasion}".encode())
        sent = self._sent.setdefault((metadata["namespace"], metadata["name"]), {})
        if (mark := digest.hexdigest()[:16]) in sent:
            return
        sent[mark] = None
        if len(sent) > _MOST_REMEMBERED:
            del sent[next(iter(sent))]
        subject = {key: metadata[key] for key in ("name", "namespace", "uid")}
        event = {
            "kind": "Event",
            # By its name, the API server refuses one that an earlier leader has sent.
            "metadata": {"name": f"{metadata['name']}.{mark}", "namespace": metadata["namespace"]},
            "involvedObject": {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", **subject},
            "source": {"component": CONTROLLER_NAME},
            "type": kind,
            "reason": reason,
            "message": message[:_LONGEST_MESSAGE],
            "count": 1,
            **dict.fromkeys(
                ("firstTimestamp", "lastTimestamp"), api_objects.stamp(self._cluster.now())
            ),
        }
        with contextlib.suppress(queue.Full):
            self._waiting.put_nowait(event)

    def forget(self, key: Key) -> None:
        self._sent.pop(key, None)

    def run(self) -> None:
        while True:
            event = self._waiting.get()
            try:
                self._cluster.within(event["metadata"]["namespace"]).create(event)
            except ClusterError as error:
                if not (isinstance(error, Refused) and error.status in (403, 409)):
                    log.warning("an event was lost: %s", error)


def announce(
    events: Events,
    data: Json,
    job: PyTorchJob,
    before: JobStatus,
    status: JobStatus,
    pods: Mapping[str, OwnedPod],
    gang: Gang | None,
) -> None:
    if before.is_finished:
        return
    for name, pod in pods.items():
        for reason, message in pod.warnings:
            events.record(data, "Warning", reason, message, pod.seen.uid)
        if pod.seen.exit_code is not None:
            message = f"Pod: {job.metadata.namespace}.{name} exited with code {pod.seen.exit_code}"
            events.record(data, "Normal", "ExitedWithCode", message, pod.seen.uid)
    for new in (each for each in status.conditions if each not in before.conditions):
        if new.type not in (State.CREATED, State.RUNNING):
            is_warning = new.type is State.RESTARTING or new.message.startswith('job "')
            kind = "Warning" if is_warning else "Normal"
            events.record(data, kind, new.reason, new.message, str(new.time))
    if gang and status.is_finished:
        events.record(data, "Normal", "JobTerminated", "Job has been terminated. Deleting PodGroup")
    for spec in () if before.conditions else (r.template.spec for r in job.replica_specs.values()):
        if "restart_policy" in spec.model_fields_set:
            message = "The template's restartPolicy is overwritten by the replica's."
            events.record(data, "Warning", "SetPodTemplateRestartPolicy", message)
        if gang and spec.others.get("schedulerName") not in (None, "", gang.scheduler):
            message = "The template names another scheduler than the gang's, and keeps it."
            events.record(data, "Warning", "SetPodTemplateSchedulerName", message)
