"""The pods and services that an operator would make."""

from paceline.job.operated.pod_objects import pod_object, service_object
from paceline.job.pods import pods
from paceline.job.render.rendered import Rendered, metadata
from paceline.job.resource import PyTorchJob


def as_pods(job: PyTorchJob) -> Rendered:
    objects = [
        {**each, "metadata": {**metadata(job), **each["metadata"]}}
        for pod in pods(job)
        for each in (pod_object(job, pod), service_object(pod))
    ]
    return Rendered(
        objects, ["without an operator, nothing replaces these pods or applies runPolicy."]
    )
