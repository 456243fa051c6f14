"""The PyTorchJob of a job that paceline composes: each of its pods runs the launcher."""

from collections.abc import Mapping, Sequence
from typing import Any

from paceline.job.kubeflow import ISTIO_OPT_OUT, MAIN_CONTAINER
from paceline.job.pods import REPLICA_INDEX_LABEL
from paceline.job.reconcile import FREE_PREEMPTION_ANNOTATION
from paceline.masking import SECRETS_VARIABLE
from paceline.plan import POD_ADDRESS_VARIABLE, POD_INDEX_VARIABLE, POD_NAME_VARIABLE, Plan

DEFAULT_IMAGE = "pytorch/pytorch:2.6.0-cuda12.4-cudnn9-runtime"

# The launcher's budget should be what ends a job. This limit is for pods that never get that far.
_POD_FAILURES_BEYOND_BUDGET = 5
_SECONDS_FOR_THE_LAUNCHER_TO_LEAVE = 10
_OWN_FIELDS = {
    POD_NAME_VARIABLE: "metadata.name",
    POD_INDEX_VARIABLE: f"metadata.labels['{REPLICA_INDEX_LABEL}']",
    POD_ADDRESS_VARIABLE: "status.podIP",
}


def launcher_job(
    name: str, plan: Plan, env: Mapping[str, str], secrets: Sequence[str]
) -> dict[str, Any]:
    """Workers only, since Kubeflow would count the job a success once a Master exits."""
    values = {**env, **({SECRETS_VARIABLE: ",".join(secrets)} if secrets else {})}
    container = {
        "name": MAIN_CONTAINER,
        "image": DEFAULT_IMAGE,
        "command": ["python", "-m", "paceline.launch"],
        "env": [
            # Kubernetes would expand $(NAME), and turn $$ into $.
            *({"name": key, "value": value.replace("$", "$$")} for key, value in values.items()),
            *(
                {"name": key, "valueFrom": {"fieldRef": {"fieldPath": path}}}
                for key, path in _OWN_FIELDS.items()
            ),
        ],
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    template = {
        "metadata": {"labels": {ISTIO_OPT_OUT: "false"}, "annotations": {ISTIO_OPT_OUT: "false"}},
        "spec": {
            "containers": [container],
            "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
            "terminationGracePeriodSeconds": plan.grace_seconds
            + _SECONDS_FOR_THE_LAUNCHER_TO_LEAVE,
        },
    }
    worker = {"replicas": plan.pod_count, "restartPolicy": "ExitCode", "template": template}
    limit = plan.most_pods * (plan.max_restarts + _POD_FAILURES_BEYOND_BUDGET)
    return {
        "apiVersion": "kubeflow.org/v1",
        "kind": "PyTorchJob",
        "metadata": {"name": name, "annotations": {FREE_PREEMPTION_ANNOTATION: "true"}},
        "spec": {
            "nprocPerNode": str(plan.nproc),
            "pytorchReplicaSpecs": {"Worker": worker},
            "runPolicy": {"backoffLimit": limit},
        },
    }
