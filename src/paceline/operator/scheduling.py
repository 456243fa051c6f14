"""A job's optional objects: a PodGroup for gang scheduling, and an autoscaler."""

import collections
import math
from dataclasses import dataclass

from paceline.common.records import Json
from paceline.kubeflow.model import PyTorchJob
from paceline.kubeflow.names import LAST_APPLIED
from paceline.kubeflow.pods import Pod, pods
from paceline.kubeflow.quantity import parse_quantity

AUTOSCALER, POD_GROUP = "HorizontalPodAutoscaler", "PodGroup"


@dataclass(frozen=True)
class Gang:
    """A gang scheduler: Volcano, or any that runs the coscheduling plug-in."""

    scheduler: str

    @property
    def is_volcano(self) -> bool:
        return self.scheduler == "volcano"

    @property
    def api_version(self) -> str:
        return (
            "scheduling.volcano.sh/v1beta1" if self.is_volcano else "scheduling.x-k8s.io/v1alpha1"
        )

    def admits(self, phase: str) -> bool:
        """Return True if pods may be created while their PodGroup is in this phase."""
        return not self.is_volcano or phase not in ("", "Pending")

    def group(self, job: PyTorchJob) -> Json:
        policy = job.spec.run_policy.others.get("schedulingPolicy") or {}
        members = policy.get("minAvailable") or job.pod_count
        spec = {
            "minMember": members,
            "minResources": policy.get("minResources") or _requests(pods(job)[:members]),
        }
        if self.is_volcano:
            spec["queue"] = policy.get("queue") or "default"
            spec["priorityClassName"] = policy.get("priorityClass")
        else:
            spec["scheduleTimeoutSeconds"] = policy.get("scheduleTimeoutSeconds")
        annotations = {k: v for k, v in job.metadata.annotations.items() if k != LAST_APPLIED}
        return {
            "apiVersion": self.api_version,
            "kind": POD_GROUP,
            "metadata": {"name": job.metadata.name, "annotations": annotations},
            "spec": {key: value for key, value in spec.items() if value},
        }

    def with_group(self, data: Json, job: PyTorchJob, pod: Pod) -> Json:
        section, added = "labels", {"scheduling.x-k8s.io/pod-group": job.metadata.name}
        if self.is_volcano:
            section, added = "annotations", {"scheduling.k8s.io/group-name": job.metadata.name}
            added["volcano.sh/task-spec"] = pod.replica_type.lower()
        metadata = {**data["metadata"], section: {**data["metadata"].get(section, {}), **added}}
        scheduler = data["spec"].get("schedulerName") or self.scheduler
        return {**data, "metadata": metadata, "spec": {**data["spec"], "schedulerName": scheduler}}


def _requests(members: list[Pod]) -> dict[str, str]:
    """Sum the pods' requests. As in Kubernetes, a missing request defaults to the limit."""
    totals: dict[str, float] = collections.defaultdict(float)
    for container in (each for pod in members for each in pod.spec.containers):
        asked = {**container.resources.get("limits", {}), **container.resources.get("requests", {})}
        for name, quantity in asked.items():
            totals[name] += parse_quantity(quantity) or 0
    return {
        name: str(int(total)) if total.is_integer() else f"{math.ceil(round(total * 1000, 3))}m"
        for name, total in totals.items()
    }


def autoscaler(job: PyTorchJob) -> Json | None:
    """Return the HorizontalPodAutoscaler of an elastic job that names metrics."""
    policy, bounds, name = job.spec.elastic_policy, job.elastic_range, job.metadata.name
    if policy is None or bounds is None or not policy.others.get("metrics"):
        return None
    return {
        "apiVersion": "autoscaling/v2",
        "kind": AUTOSCALER,
        "metadata": {"name": name},
        "spec": {
            "scaleTargetRef": {"apiVersion": job.api_version, "kind": job.kind, "name": name},
            "minReplicas": bounds[0],
            "maxReplicas": bounds[1],
            "metrics": policy.others["metrics"],
        },
    }
