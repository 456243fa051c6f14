"""Two operators of the same jobs would fight over their pods."""

import contextlib
import re

from paceline.common.records import Json
from paceline.errors import ClusterError
from paceline.kube.api import Cluster, Refused

KUBEFLOWS_NAMES = ("training-operator", "kubeflow-training-operator", "pytorch-operator")

_KUBEFLOWS_IMAGE = re.compile(r"(training|pytorch)-operator[^/]*$")


def refuse_beside_kubeflow(cluster: Cluster) -> None:
    for deployment in _deployments(cluster):
        metadata, spec = deployment["metadata"], deployment["spec"]
        images = (each.get("image", "") for each in spec["template"]["spec"]["containers"])
        is_theirs = metadata["name"] in KUBEFLOWS_NAMES or any(map(_KUBEFLOWS_IMAGE.search, images))
        if is_theirs and spec.get("replicas", 1):
            raise ClusterError(
                f"Kubeflow's operator runs here, as the Deployment {metadata['namespace']}/"
                f"{metadata['name']}. paceline works with it as it is. To replace it, delete that "
                "Deployment and its validating webhook first, and keep its CRD."
            )


def _deployments(cluster: Cluster) -> list[Json]:
    """All for an admin. The operator's own account may ask only for Kubeflow's usual names."""
    everywhere, found = cluster.within(None), []
    with contextlib.suppress(Refused):
        return everywhere.find("Deployment")
    for name in KUBEFLOWS_NAMES:
        with contextlib.suppress(Refused):
            found += everywhere.find("Deployment", fields=f"metadata.name={name}")
    return found
