"""A stored PyTorchJob as the model that the rules take, or why it cannot be one."""

from pydantic import ValidationError

from paceline.common.records import Json
from paceline.kubeflow import api_objects
from paceline.kubeflow.model import PyTorchJob
from paceline.kubeflow.names import MAIN_CONTAINER, MANAGERS

_MOST_PODS = 10_000


class Malformed(Exception):
    """Its text finishes the sentence 'the job is failed because ...'."""


def is_ours(data: Json) -> bool:
    manager = (data.get("spec", {}).get("runPolicy") or {}).get("managedBy")
    return manager in (None, MANAGERS[0]) and not api_objects.is_leaving(data)


def read_job(data: Json) -> PyTorchJob:
    try:
        job = PyTorchJob.model_validate({key: data[key] for key in data.keys() - {"status"}})
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise Malformed(f"{place} is wrong: {fault['msg']}.") from None
    if not 1 <= job.pod_count <= _MOST_PODS:
        raise Malformed(f"it has {job.pod_count} replicas. Give from 1 to {_MOST_PODS:,}.")
    if job.spec.elastic_policy and "Worker" not in job.replica_specs:
        raise Malformed("elasticPolicy needs a Worker.")
    for kind, replica in job.replica_specs.items():
        if all(each.name != MAIN_CONTAINER for each in replica.template.spec.containers):
            raise Malformed(f"the {kind} has no container named {MAIN_CONTAINER}.")
    return job
