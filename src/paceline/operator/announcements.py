"""Kubeflow's events for what a pass has found."""

from collections.abc import Mapping

from paceline.common.records import Json
from paceline.job.status import State
from paceline.kubeflow.model import PyTorchJob
from paceline.kubeflow.reconcile import JobStatus
from paceline.operator.events import Events
from paceline.operator.facts import OwnedPod
from paceline.operator.gang import Gang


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
