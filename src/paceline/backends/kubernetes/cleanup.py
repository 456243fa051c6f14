"""Take a run's objects out of the cluster."""

import time

from paceline.backends.kubernetes import objects
from paceline.backends.kubernetes.api import Cluster, Refused
from paceline.job.cluster.launch import ID_LABEL

_KINDS = ("PyTorchJob", "Job", "Service", "ConfigMap", "Secret")


def delete_objects(cluster: Cluster, run_id: str, *, kill: bool = False) -> None:
    """Its pods get SIGTERM and their grace period or, with `kill`, a second."""
    labels = f"{ID_LABEL}={run_id}"
    for kind in filter(cluster.serves, _KINDS):
        try:
            found = cluster.find(kind, labels)
        except Refused as refusal:
            if kind == "Job" or not (refusal.is_denied or refusal.status == 404):
                raise
            continue  # the user has made none, or they go with the job that owns them
        for each in found:
            cluster.delete(kind, objects.name_of(each))
    for pod in cluster.find("Pod", labels) if kill else ():
        cluster.delete("Pod", objects.name_of(pod), grace_seconds=1)


def wait_for_pods_to_end(cluster: Cluster, run_id: str, patience: float = 60.0) -> None:
    deadline = time.monotonic() + patience
    while any(map(objects.is_live, cluster.find("Pod", f"{ID_LABEL}={run_id}"))):
        if time.monotonic() > deadline:
            return
        time.sleep(0.2)
