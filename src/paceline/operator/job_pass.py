"""One pass over one job: ask `reconcile`, record its status, and then carry out its actions."""

import hashlib
import json
import math
import time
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
from paceline.operator.events import Events, announce
from paceline.operator.informer import Informer
from paceline.operator.scheduling import AUTOSCALER, POD_GROUP, Gang, autoscaler
from paceline.operator.state import Malformed, Owned, OwnedPod, read_job


@dataclass(frozen=True)
class Surroundings:
    cluster: Cluster
    events: Events
    gang: Gang | None
    jobs: Informer[Json]
    pods: Informer[OwnedPod]
    others: Mapping[str, Informer[Owned]]
    """By kind."""


class JobPass:
    def __init__(self, around: Surroundings, data: Json) -> None:
        metadata = data["metadata"]
        self._around, self._data, self._name = around, data, metadata["name"]
        self._cluster = around.cluster.within(metadata["namespace"])
        key, uid = (metadata["namespace"], self._name), metadata["uid"]
        self._pods = {n: pod for n, pod in around.pods.of_job(key).items() if pod.owner == uid}
        self._others = {
            kind: {name: each for name, each in informer.of_job(key).items() if each.owner == uid}
            for kind, informer in around.others.items()
        }

    def run(self) -> float | None:
        """When the next pass is due. Raises ClusterError for what is worth another try."""
        before, now = state.read_status(self._stored), time.time()
        try:
            job = read_job(self._data)
        except Malformed as error:
            self._report_malformed(before, str(error), now)
            return None
        group, gang = self._others.get(POD_GROUP, {}).get(self._name), self._around.gang
        is_admitted = gang is None or gang.admits(group.phase if group else "")
        its_pods, seen = pods(job), [pod.seen for pod in self._pods.values()]
        decision = reconcile(job, before, seen, now, its_pods, is_admitted)
        is_active = not decision.status.is_finished and not job.spec.run_policy.suspend
        self._record(decision.status, now, is_active, is_held=is_active and not is_admitted)
        announce(self._around.events, self._data, job, before, decision.status, self._pods, gang)
        try:
            self._act(job, its_pods, decision, is_active, is_admitted)
        except _NotCreated as error:
            is_new = not self._pods and all(c.type is State.CREATED for c in before.conditions)
            if error.refusal.status in (400, 422) and is_new:  # only an edit could mend it
                message = f"PyTorchJob {self._name} is failed because {error}"
                self._fail(decision.status, message, now)
                return None
            self._set_obstacle(error.reason, str(error), now)
            raise
        self._write(state.with_obstacle(self._stored, None))
        return decision.wake_at

    @property
    def _stored(self) -> Json:
        return self._data.get("status") or {}

    def _act(
        self,
        job: PyTorchJob,
        its_pods: list[Pod],
        decision: Decision,
        is_active: bool,
        is_admitted: bool,
    ) -> None:
        gang, staying = self._around.gang, {n for n, p in self._pods.items() if not p.seen.stopping}
        if gang:
            self._keep(POD_GROUP, [gang.group(job)] if is_active else [])
        for action in sorted(decision.actions, key=lambda action: isinstance(action, CreatePod)):
            if isinstance(action, CreatePod):
                data = pod_object(job, action.pod)
                self._create(gang.with_member(data, job, action.pod) if gang else data)
            elif isinstance(action, DeleteJob):
                self._cluster.delete("PyTorchJob", self._name, uid=self._data["metadata"]["uid"])
                self._event("Normal", "SuccessfulDeletePod", f"Deleted job: {self._name}")
            elif isinstance(action, DeletePod) or not self._stop(action):
                self._delete("Pod", action.name, self._pods[action.name].seen.uid)
                staying.discard(action.name)
        has_service = self._others["Service"].keys()
        is_due = is_active and is_admitted
        served = [p for p in its_pods if is_due or (p.name in staying and p.name in has_service)]
        self._keep("Service", [service_object(pod) for pod in served])
        if not decision.status.is_finished:
            self._keep(AUTOSCALER, list(filter(None, [autoscaler(job) if is_active else None])))

    def _stop(self, action: StopPod) -> bool:
        """By a deadline, after which the kubelet keeps the logs. False for a pod without a node."""
        pod = self._pods[action.name]
        if pod.started_at is not None and not pod.is_stopped:
            seconds = max(math.ceil(self._cluster.now() - pod.started_at + action.after), 1)
            marked = {"metadata": {"annotations": {state.STOPPED_ANNOTATION: "true"}}}
            try:
                changes = {**marked, "spec": {"activeDeadlineSeconds": seconds}}
                self._around.pods.note_written(self._cluster.patch("Pod", action.name, changes))
            except Refused as refusal:
                if refusal.status not in (404, 422):  # it is gone, or has an earlier deadline
                    raise
        return pod.started_at is not None

    def _keep(self, kind: str, wanted: list[Json]) -> None:
        """Make the job's objects of one kind these. Like its pod, a service is never changed."""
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
                self._around.others[kind].note_written(self._cluster.patch(kind, name, changes))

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
            made = self._cluster.create({**data, "metadata": metadata}, strict=False)
        except Refused as refusal:
            # Names are fixed, so a pod that the copy has yet to show cannot be made twice.
            if refusal.status == 409 and self._is_passing(kind, name):
                raise ClusterError(f"the {kind} {name} is not settled yet") from None
            self._event("Warning", f"FailedCreate{kind}", f"Error creating: {refusal.message}")
            raise _NotCreated(kind, refusal) from None
        (self._around.pods if kind == "Pod" else self._around.others[kind]).note_written(made)
        if kind in ("Pod", "Service"):
            message = f"Created {kind.lower()}: {name}"
            self._event("Normal", f"SuccessfulCreate{kind}", message, made["metadata"]["uid"])

    def _is_passing(self, kind: str, name: str) -> bool:
        """Whether what has the name is ours, or is on its way out with an earlier job."""
        other = self._cluster.get(kind, name)
        if other is None or api_objects.is_leaving(other):
            return True
        return state.job_of(other) == self._name and state.owner_of(other) is not None

    def _delete(self, kind: str, name: str, uid: str) -> None:
        try:
            self._cluster.delete(kind, name, uid=uid)
        except Refused as refusal:
            self._event("Warning", f"FailedDelete{kind}", f"Error deleting: {refusal.message}")
            raise
        noun = kind.lower() if kind in ("Pod", "Service") else kind
        self._event("Normal", f"SuccessfulDelete{kind}", f"Deleted {noun}: {name}", uid)

    def _record(
        self, status: JobStatus, now: float, is_active: bool, is_held: bool = False
    ) -> None:
        written = state.written_status(status, self._name)
        if is_held:
            written["lastReconcileTime"] = self._stored.get(
                "lastReconcileTime", api_objects.stamp(now)
            )
        obstacle = api_objects.obstacle_in(self._stored) if is_active else None
        self._write(state.with_obstacle(written, obstacle))

    def _report_malformed(self, status: JobStatus, problem: str, now: float) -> None:
        """One that has started keeps its pods, since the next edit may mend it."""
        if status.start_time is None:
            self._fail(status, f"PyTorchJob {self._name} is failed because {problem}", now)
        elif not status.is_finished:
            self._event("Warning", "InvalidSpec", problem)
            self._set_obstacle("InvalidSpec", problem, now)

    def _fail(self, status: JobStatus, message: str, now: float) -> None:
        if not status.is_finished:
            self._record(fail(status, message, now), now, is_active=False)
            self._event("Warning", "PyTorchJobFailed", message)

    def _set_obstacle(self, reason: str, message: str, now: float) -> None:
        if (api_objects.obstacle_in(self._stored) or {}).get("message") != message:
            obstacle = state.condition(api_objects.OBSTACLE, reason, message, now)
            self._write(state.with_obstacle(self._stored, obstacle))

    def _write(self, status: Json) -> None:
        """It is refused if the job has changed meanwhile, so no decision rests on an old one."""
        if status != self._stored:
            written = self._cluster.replace({**self._data, "status": status}, "status")
            self._data = state.trimmed(written)
            self._around.jobs.note_written(written)
            if state.OWN_KEY in status.keys() - self._stored.keys():
                raise ClusterError(
                    "the CRD drops part of the status. Run `paceline operator install`."
                )

    def _event(self, kind: str, reason: str, message: str, occasion: str = "") -> None:
        self._around.events.record(self._data, kind, reason, message, occasion)


class _NotCreated(ClusterError):
    def __init__(self, kind: str, refusal: Refused) -> None:
        super().__init__(f"the API server refuses a {kind}: {refusal.message}")
        self.reason, self.refusal = f"FailedCreate{kind}", refusal
