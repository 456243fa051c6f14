"""The HorizontalPodAutoscaler of an elastic job that names metrics."""

from typing import Any

from paceline.kubeflow.model import PyTorchJob

AUTOSCALER_VERSION = "autoscaling/v2"


def autoscaler(job: PyTorchJob) -> dict[str, Any] | None:
    policy, bounds, name = job.spec.elastic_policy, job.elastic_range, job.metadata.name
    if policy is None or bounds is None or not policy.others.get("metrics"):
        return None
    return {
        "apiVersion": AUTOSCALER_VERSION,
        "kind": "HorizontalPodAutoscaler",
        "metadata": {"name": name},
        "spec": {
            "scaleTargetRef": {"apiVersion": job.api_version, "kind": job.kind, "name": name},
            "minReplicas": bounds[0],
            "maxReplicas": bounds[1],
            "metrics": policy.others["metrics"],
        },
    }
