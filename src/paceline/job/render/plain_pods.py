"""The pods and services that an operator would make."""

from paceline.job.pods import LABEL_PREFIX, pods
from paceline.job.render.rendered import Rendered, headless_service, metadata
from paceline.job.resource import PyTorchJob

_SELECTING = ("operator-name", "job-name", "replica-type", "replica-index")


def as_pods(job: PyTorchJob) -> Rendered:
    objects = []
    for pod in pods(job):
        described = metadata(job, pod.name, labels=pod.labels, annotations=pod.annotations)
        selector = {LABEL_PREFIX + key: pod.labels[LABEL_PREFIX + key] for key in _SELECTING}
        objects += [
            {"apiVersion": "v1", "kind": "Pod", "metadata": described, "spec": pod.spec.to_json()},
            headless_service(job, pod.name, selector),
        ]
    return Rendered(
        objects, ["without an operator, nothing replaces these pods or applies runPolicy."]
    )
