"""One pod template for all replicas, for an Indexed Job or a TrainJob. Index 0 is the Master."""

import json
import re
from collections.abc import Callable, Collection

from paceline.job.pods import LABEL_PREFIX, REPLICA_INDEX_LABEL, operator_variables, pods
from paceline.job.render.rendered import Json, with_hosts, with_texts
from paceline.job.resource import PyTorchJob

_INDEX_FIELD = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
_RANK_VARIABLES = ("RANK", "PET_NODE_RANK")
_LARGEST_BACKOFF_LIMIT = 2**31 - 1


def one_template(
    job: PyTorchJob, host_of: Callable[[int], str], without: Collection[str], notes: list[str]
) -> Json:
    """`without` are variables that the target sets itself."""
    (kind, first), *rest = job.replica_specs.items()
    for _, worker in rest:
        ours, theirs = first.template.to_json(), worker.template.to_json()
        differences = _differences(ours, theirs, "template")
        differences += ["restartPolicy"] * (first.restart_policy != worker.restart_policy)
        if differences:
            notes.append(
                f"all pods get the Master's template; the Worker's differs in "
                f"{', '.join(differences[:6])}."
            )
    template = first.template.to_json()
    added = [
        {"name": name, "valueFrom": {"fieldRef": {"fieldPath": _INDEX_FIELD}}}
        if name in _RANK_VARIABLES
        else {"name": name, "value": value}
        for name, value in operator_variables(job, kind, 0).items()
        if name not in without
    ]
    taken = {*without, *(entry["name"] for entry in added)}
    for container in template["spec"]["containers"]:
        container["env"] = [
            *(e for e in container.get("env", ()) if e["name"] not in taken),
            *added,
        ]
    if first.restart_policy == "Always":
        notes.append("restartPolicy Always does not carry over: it becomes OnFailure.")
    in_place = first.restart_policy in ("Always", "OnFailure")
    template["spec"]["restartPolicy"] = "OnFailure" if in_place else "Never"
    labels = template.setdefault("metadata", {}).setdefault("labels", {})
    labels[f"{LABEL_PREFIX}job-name"] = job.metadata.name  # affinities often select by it
    notes += _label_notes(json.dumps(template), job)
    index_label = f"metadata.labels['{REPLICA_INDEX_LABEL}']"
    template = with_texts(template, lambda text: text.replace(index_label, _INDEX_FIELD))
    hosts = {pod.name: host_of(index) for index, pod in enumerate(pods(job))}
    return with_hosts(template, job.metadata.name, lambda pod, host: hosts.get(pod, host))


def _label_notes(template: str, job: PyTorchJob) -> list[str]:
    used = sorted(set(re.findall(rf"{re.escape(LABEL_PREFIX)}([a-z-]+)", template)) - {"job-name"})
    notes = [
        f"the template uses the label {name}, which pods no longer have."
        for name in used
        if name != "replica-index"
    ]
    if "replica-index" in used and len(job.replica_specs) > 1:
        notes.append("the label replica-index now counts the Master too: worker 0 reads 1.")
    return notes


def failure_rules(job: PyTorchJob, container: str) -> Json:
    """The fields of a batch Job that stand for the restart policy and the back-off limit."""
    policy, limit = (
        next(iter(job.replica_specs.values())).restart_policy,
        job.spec.run_policy.backoff_limit,
    )
    if policy == "Never":
        return {"backoffLimit": 0}
    if limit is None:
        rules: Json = {"backoffLimit": _LARGEST_BACKOFF_LIMIT}
    else:  # Kubernetes fails at the limit for restarts in place, and past it for failed pods
        rules = {"backoffLimit": max(limit - (policy == "ExitCode"), 0)}
    if policy == "ExitCode":
        codes = {"containerName": container, "operator": "In", "values": list(range(1, 128))}
        rules["podFailurePolicy"] = {"rules": [{"action": "FailJob", "onExitCodes": codes}]}
    return rules


def _differences(ours: object, theirs: object, path: str) -> list[str]:
    if isinstance(ours, list) and isinstance(theirs, list) and path.endswith("ontainers"):
        ours, theirs = ({c["name"]: c for c in side} for side in (ours, theirs))
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return [path] if ours != theirs else []
    keys = dict.fromkeys((*ours, *theirs))
    return [
        d for key in keys for d in _differences(ours.get(key), theirs.get(key), f"{path}.{key}")
    ]
