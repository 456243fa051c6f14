"""Names that Kubeflow and kubectl fix. Apart from the model, so that `check` starts quickly."""

from typing import Any

MAIN_CONTAINER = "pytorch"
ISTIO_OPT_OUT = "sidecar.istio.io/inject"
CONTROLLER_NAME = "pytorchjob-controller"
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
RESTART_POLICIES = ("Always", "OnFailure", "Never", "ExitCode")
MANAGERS = ("kubeflow.org/training-operator", "kueue.x-k8s.io/multikueue")
JOB_PORT_NAME, DEFAULT_JOB_PORT = "pytorchjob-port", 23456


def main_container(pod: dict[str, Any]) -> str:
    """Of a pod or its template. One that has none of Kubeflow's name goes by its first."""
    names = [container["name"] for container in pod["spec"]["containers"]]
    return str(MAIN_CONTAINER if MAIN_CONTAINER in names else names[0])
