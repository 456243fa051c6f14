"""A JobStatus as the `status` of a PyTorchJob, and back. That is all the state that there is."""

import dataclasses

from paceline.common.records import Json, from_json, to_json
from paceline.errors import FormatError
from paceline.kube.api import selector
from paceline.kubeflow import api_objects
from paceline.kubeflow.pods import LABEL_PREFIX
from paceline.kubeflow.reconcile import JobStatus, ReplicaCounts
from paceline.operator.facts import JOB_LABEL, OPERATOR_LABELS

OWN_KEY = "paceline"

_VERSION = 1
_OWN_FIELDS = ("past_failures", "replacements", "dismissed")
_COUNTS = ("active", "succeeded", "failed")


def read_status(stored: Json) -> JobStatus:
    """Also one that Kubeflow's operator has written."""
    own = stored.get(OWN_KEY) or {}
    if own.get("version", _VERSION) > _VERSION:
        raise FormatError("a later release of paceline has written this status. Upgrade to it.")
    counts = (stored.get("replicaStatuses") or {}).items()
    return dataclasses.replace(
        from_json(JobStatus, {key: own[key] for key in _OWN_FIELDS if key in own}),
        conditions=api_objects.kubeflow_conditions(stored),
        start_time=api_objects.seconds(stored.get("startTime")) or None,
        completion_time=api_objects.seconds(stored.get("completionTime")) or None,
        replicas=[ReplicaCounts(kind, *(c.get(key, 0) for key in _COUNTS)) for kind, c in counts],
    )


def written_status(status: JobStatus, name: str) -> Json:
    own = to_json(status)
    times = {"startTime": status.start_time, "completionTime": status.completion_time}
    return {
        "conditions": [
            condition(each.type.value, each.reason, each.message, each.time, each.status)
            for each in status.conditions
        ],
        "replicaStatuses": {each.type: _replica_status(each, name) for each in status.replicas},
        **{key: api_objects.stamp(moment) for key, moment in times.items() if moment is not None},
        OWN_KEY: {"version": _VERSION, **{key: own[key] for key in _OWN_FIELDS if own[key]}},
    }


def condition(kind: str, reason: str, message: str, moment: float, holds: bool = True) -> Json:
    times = dict.fromkeys(("lastUpdateTime", "lastTransitionTime"), api_objects.stamp(moment))
    return {"type": kind, "status": str(holds), "reason": reason, "message": message, **times}


def with_obstacle(stored: Json, obstacle: Json | None) -> Json:
    """It goes last, so that `kubectl get` shows it as the state."""
    others = [
        each for each in stored.get("conditions") or () if each["type"] != api_objects.OBSTACLE
    ]
    return {"replicaStatuses": {}, **stored, "conditions": [*others, *filter(None, [obstacle])]}


def _replica_status(counts: ReplicaCounts, name: str) -> Json:
    labels = {
        JOB_LABEL: name,
        **OPERATOR_LABELS,
        f"{LABEL_PREFIX}replica-type": counts.type.lower(),
    }
    numbers = {key: getattr(counts, key) for key in _COUNTS if getattr(counts, key)}
    return {**numbers, "selector": selector(labels)}
