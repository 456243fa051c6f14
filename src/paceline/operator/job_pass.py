"""One pass over one job: ask `reconcile`, record its status, and then carry out its actions."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

from paceline.common.records import Json
from paceline.errors import ClusterError
from paceline.job.status import State
from paceline.kube.api import Cluster, Refused
from paceline.kubeflow import api_objects
from paceline.kubeflow.model import PyTorchJob
from paceline.kubeflow.pods import Pod, pod_object, pods, service_object
from paceline.kubeflow.reconcile import (
    CreatePod,
    Decision,
    DeleteJob,
    DeletePod,
    JobStatus,
    StopPod,
    fail,
    reconcile,
)
from paceline.operator import state
from paceline.operator.events import Event, EventRecorder, status_events
from paceline.operator.informer import Informer
from paceline.operator.scheduling import AUTOSCALER, POD_GROUP, Gang, autoscaler
from paceline.operator.state import InvalidSpec, OwnedObject, OwnedPod, read_job


@dataclass(frozen=True)
class Context:
    """The connection and the caches that all passes share."""

    cluster: Cluster
    events: EventRecorder
    gang: Gang | None
    jobs: Informer[Json]
    pods: Informer[OwnedPod]
    others: Mapping[str, Informer[OwnedObject]]
    """The informers for Services, autoscalers and PodGroups, by kind."""


class JobPass:
    def __init__(self, context: Context, data: Json, now: float) -> None:
        metadata = data["metadata"]
        self._context, self._data, self._name = context, data, metadata["name"]
        self._cluster, self._now = context.cluster.within(metadata["namespace"]), now
        key, uid = (metadata["namespace"], self._name), metadata["uid"]
        self._pods = {n: pod for n, pod in context.pods.of_job(key).items() if pod.owner == uid}
        self._others = {
            kind: {name: each for name, each in informer.of_job(key).items() if each.owner == uid}
            for kind, informer in context.others.items()
        }

    def run(self) -> float | None:
        """Return the time of the next pass, if one is due. Raises ClusterError to be retried."""
        before = state.read_status(self._stored)
        try:
            job = read_job(self._data)
        except InvalidSpec as error:
            self._report_invalid(before, str(error))
            return None
        group, gang = self._others.get(POD_GROUP, {}).get(self._name), self._context.gang
        is_admitted = gang is None or gang.admits(group.phase if group else "")
        job_pods, seen = pods(job), [pod.seen for pod in self._pods.values()]
        decision = reconcile(job, before, seen, self._now, job_pods, is_admitted)
        is_active = not decision.status.is_finished and not job.spec.run_policy.suspend
        self._record(decision.status, is_active, is_held=is_active and not is_admitted)
        for event in status_events(job, before, decision.status, self._pods, gang):
            self._event(event)
        try:
            self._act(job, job_pods, decision, is_active, is_admitted)
        except _NotCreated as error:
            is_new = not self._pods and all(c.type is State.CREATED for c in before.conditions)
            if error.refusal.status in (400, 422) and is_new:  # a retry cannot help
                self._fail(decision.status, str(error))
                return None
            self._set_replica_failure(error.reason, str(error))
            raise
        self._write(state.with_replica_failure(self._stored, None))
        return decision.wake_at

    @property
    def _stored(self) -> Json:
        return self._data.get("status") or {}

    def _act(
        self,
        job: PyTorchJob,
        job_pods: list[Pod],
        decision: Decision,
        is_active: bool,
        is_admitted: bool,
    ) -> None:
        gang, remaining = (
            self._context.gang,
            {n for n, p in self._pods.items() if not p.seen.stopping},
        )
        if gang:
            self._sync_objects(POD_GROUP, [gang.group(job)] if is_active else [])
        for action in sorted(decision.actions, key=lambda action: isinstance(action, CreatePod)):
            if isinstance(action, CreatePod):
                data = pod_object(job, action.pod)
                self._create(gang.with_group(data, job, action.pod) if gang else data)
            elif isinstance(action, DeleteJob):
                self._cluster.delete("PyTorchJob", self._name, uid=self._data["metadata"]["uid"])
                self._event(Event("Normal", "SuccessfulDeletePod", f"Deleted job: {self._name}"))
            elif isinstance(action, DeletePod) or not self._stop(action):
                self._delete("Pod", action.name, self._pods[action.name].seen.uid)
                remaining.discard(action.name)
        # A job that is not running gets no new Services, and keeps those of its remaining pods.
        in_use = remaining & self._others["Service"].keys()
        served = [pod for pod in job_pods if (is_active and is_admitted) or pod.name in in_use]
        self._sync_objects("Service", [service_object(pod) for pod in served])
        if not decision.status.is_finished:
            self._sync_objects(
                AUTOSCALER, list(filter(None, [autoscaler(job) if is_active else None]))
            )

    def _stop(self, action: StopPod) -> bool:
        """Stop a pod by a deadline, which keeps its logs. Return False if it has no node yet."""
        pod = self._pods[action.name]
        if pod.started_at is not None and not pod.is_stopped:
            seconds = max(math.ceil(self._cluster.now() - pod.started_at + action.after), 1)
            marked = {"metadata": {"annotations": {state.STOPPED_ANNOTATION: "true"}}}
            try:
                changes = {**marked, "spec": {"activeDeadlineSeconds": seconds}}
                self._context.pods.record_write(self._cluster.patch("Pod", action.name, changes))
            except Refused as refusal:
                if refusal.status not in (404, 422):  # it is gone, or has an earlier deadline
                    raise
        return pod.started_at is not None

    def _sync_objects(self, kind: str, wanted: list[Json]) -> None:
        """Create, patch and delete the job's objects of one kind. A Service is never patched."""
        present, by_name = self._others[kind], {api_objects.name_of(each): each for each in wanted}
        for name, each in present.items():
            if name not in by_name and not each.is_leaving:
                self._delete(kind, name, each.uid)
        for name, data in by_name.items():
            digest = hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]
            annotations = {
                **data["metadata"].get("annotations", {}),
                state.DIGEST_ANNOTATION: digest,
            }
            if name not in present:
                self._create({**data, "metadata": {**data["metadata"], "annotations": annotations}})
            elif kind != "Service" and present[name].digest != digest:
                spec = {key: value for key, value in data["spec"].items() if key != "queue"}
                changes = {"metadata": {"annotations": annotations}, "spec": spec}
                self._context.others[kind].record_write(self._cluster.patch(kind, name, changes))

    def _create(self, data: Json) -> None:
        kind, name, uid = data["kind"], api_objects.name_of(data), self._data["metadata"]["uid"]
        owner = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "name": self._name}
        metadata = {
            **data["metadata"],
            "labels": {
                **data["metadata"].get("labels", {}),
                **state.OPERATOR_LABELS,
                state.JOB_LABEL: self._name,
            },
            "ownerReferences": [
                {**owner, "uid": uid, "controller": True, "blockOwnerDeletion": True}
            ],
        }
        try:
            created = self._cluster.create({**data, "metadata": metadata}, strict=False)
        except Refused as refusal:
            # Names are fixed, so a pod that is missing from the cache cannot be created twice.
            if refusal.status == 409 and self._conflict_will_clear(kind, name):
                raise ClusterError(f"the name of the {kind} {name} is still in use") from None
            self._event(
                Event("Warning", f"FailedCreate{kind}", f"Error creating: {refusal.message}")
            )
            raise _NotCreated(kind, refusal) from None
        (self._context.pods if kind == "Pod" else self._context.others[kind]).record_write(created)
        if kind in ("Pod", "Service"):
            message = f"Created {kind.lower()}: {name}"
            self._event(
                Event("Normal", f"SuccessfulCreate{kind}", message, created["metadata"]["uid"])
            )

    def _conflict_will_clear(self, kind: str, name: str) -> bool:
        """Return True if the name is held by this job, or by an object that will soon be gone."""
        other = self._cluster.get(kind, name)
        if other is None or api_objects.is_leaving(other):
            return True
        return state.job_of(other) == self._name and state.owner_of(other) is not None

    def _delete(self, kind: str, name: str, uid: str) -> None:
        try:
            self._cluster.delete(kind, name, uid=uid)
        except Refused as refusal:
            self._event(
                Event("Warning", f"FailedDelete{kind}", f"Error deleting: {refusal.message}")
            )
            raise
        noun = kind.lower() if kind in ("Pod", "Service") else kind
        self._event(Event("Normal", f"SuccessfulDelete{kind}", f"Deleted {noun}: {name}", uid))

    def _record(self, status: JobStatus, is_active: bool, is_held: bool = False) -> None:
        """Store a JobStatus. `is_held` means that the gang scheduler has not admitted the job."""
        written = state.written_status(status, self._name)
        if is_held:
            since = self._stored.get("lastReconcileTime", api_objects.stamp(self._now))
            written["lastReconcileTime"] = since
        failure = api_objects.replica_failure(self._stored) if is_active else None
        self._write(state.with_replica_failure(written, failure))

    def _report_invalid(self, status: JobStatus, problem: str) -> None:
        """Fail a new job. A started one keeps its pods, since the next edit may fix its spec."""
        if status.start_time is None:
            self._fail(status, problem)
        elif not status.is_finished:
            self._event(Event("Warning", "InvalidSpec", problem))
            self._set_replica_failure("InvalidSpec", problem)

    def _fail(self, status: JobStatus, problem: str) -> None:
        if not status.is_finished:
            message = f"PyTorchJob {self._name} is failed because {problem}"
            self._record(fail(status, message, self._now), is_active=False)
            self._event(Event("Warning", "PyTorchJobFailed", message))

    def _set_replica_failure(self, reason: str, message: str) -> None:
        if (api_objects.replica_failure(self._stored) or {}).get("message") != message:
            failure = state.condition(api_objects.REPLICA_FAILURE, reason, message, self._now)
            self._write(state.with_replica_failure(self._stored, failure))

    def _write(self, status: Json) -> None:
        """Store the status. A 409 for a job that has changed ends the pass before it acts."""
        if status != self._stored:
            written = self._cluster.replace({**self._data, "status": status}, "status")
            self._data = state.without_managed_fields(written)
            self._context.jobs.record_write(written)
            if state.OWN_KEY in status.keys() - self._stored.keys():
                raise ClusterError(
                    "the CRD drops part of the status. Run `paceline operator install`."
                )

    def _event(self, event: Event) -> None:
        self._context.events.record(self._data, event)


class _NotCreated(ClusterError):
    def __init__(self, kind: str, refusal: Refused) -> None:
        super().__init__(f"the API server refuses a {kind}: {refusal.message}")
        self.reason, self.refusal = f"FailedCreate{kind}", refusal
