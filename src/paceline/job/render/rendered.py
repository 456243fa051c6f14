"""The result of a conversion, and the parts that conversions share."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paceline.job.pods import pod_host_pattern
from paceline.job.resource import RESTART_TOGETHER_ANNOTATION, PyTorchJob

Json = dict[str, Any]


@dataclass(frozen=True)
class Rendered:
    objects: list[Json]
    notes: list[str]
    """What could not carry over."""


def metadata(job: PyTorchJob, name: str | None = None, **more: Any) -> Json:
    namespace = {k: v for k, v in job.metadata.to_json().items() if k == "namespace"}
    return {"name": name or job.metadata.name, **namespace, **{k: v for k, v in more.items() if v}}


def headless_service(job: PyTorchJob, name: str, selector: dict[str, str]) -> Json:
    """It has no ports, which a headless service does without, and answers before a pod is ready."""
    spec = {"clusterIP": "None", "selector": selector, "publishNotReadyAddresses": True}
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata(job, name), "spec": spec}


def lost(job: PyTorchJob, *policies: str) -> list[str]:
    """A note for each of these keys of `runPolicy` that is set, and for what needs an operator."""
    written, elastic = job.spec.run_policy.to_json(), job.spec.elastic_policy
    keys = [f"runPolicy.{key}" for key in policies if written.get(key) not in (None, "None", False)]
    keys += ["elasticPolicy.metrics"] if elastic and elastic.others.get("metrics") else []
    keys += [RESTART_TOGETHER_ANNOTATION] if job.restarts_together else []
    return [f"{key} does not carry over." for key in keys]


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def renamed(job: Json, name: str) -> Json:
    """With the hosts that its templates spell out, which are named after it."""
    old = job["metadata"].get("name", "")
    spec = with_hosts(job["spec"], old, lambda _, host: name + host[len(old) :])
    metadata = {key: value for key, value in job["metadata"].items() if key != "generateName"}
    return {**job, "metadata": {**metadata, "name": name}, "spec": spec}


def with_hosts(part: Json, job_name: str, rename: Callable[[str, str], str]) -> Json:
    """`rename` is given each pod that is used as a host, alone and with its domain."""
    pattern = re.compile(pod_host_pattern(job_name))
    renamed: Json = with_texts(
        part, lambda text: pattern.sub(lambda m: rename(m["pod"], m["host"]), text)
    )
    return renamed
