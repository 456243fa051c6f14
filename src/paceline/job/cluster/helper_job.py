"""The short-lived pod through which a claim is reached.

It is a Job, so that it clears itself away and never holds up `kubectl drain`.
"""

from paceline.job.cluster.launch import Json
from paceline.job.cluster.pod_patch import patched
from paceline.job.cluster.settings import Settings
from paceline.job.cluster.template import with_placement, with_registry
from paceline.job.kubeflow import ISTIO_OPT_OUT, MAIN_CONTAINER
from paceline.job.launcher_job import DEFAULT_IMAGE
from paceline.plan import CLAIM_FOLDER

HELPER_LABEL = "paceline/helper"
OWN_CLAIM_LABEL = "paceline/store"

_NAME = "helper"
_RESOURCES = {
    "requests": {"cpu": "50m", "memory": "64Mi"},
    "limits": {"cpu": "500m", "memory": "256Mi"},
}
_TAKEN_FROM_THE_PATCH = (
    *("imagePullSecrets", "nodeSelector", "priorityClassName", "securityContext"),
    *("serviceAccountName", "tolerations"),
)


def helper_job(
    settings: Settings, claim: Json, labels: dict[str, str], command: list[str], is_choosing: bool
) -> Json:
    """Unless it `is_choosing` the volume's place, it only prefers the job's nodes."""
    patch = settings.pod_patch.get("spec", {})
    own = (c for c in patch.get("containers", ()) if c.get("name") in (None, MAIN_CONTAINER))
    main: Json = next(own, {})
    container = {
        "name": _NAME,
        "image": settings.helper_image or main.get("image") or settings.image or DEFAULT_IMAGE,
        "command": command,
        "resources": _RESOURCES,
        "volumeMounts": [{"name": "store", "mountPath": CLAIM_FOLDER}],
        **{key: main[key] for key in main.keys() & {"securityContext", "imagePullPolicy"}},
    }
    spec: Json = {
        "containers": [container],
        "volumes": [
            {"name": "store", "persistentVolumeClaim": {"claimName": claim["metadata"]["name"]}}
        ],
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 2,
    }
    if settings.user and OWN_CLAIM_LABEL in claim["metadata"].get("labels", {}):
        # Not on the job's pods, where it would change the owner of the user's data too.
        spec["securityContext"] = {
            "fsGroup": settings.user,
            "fsGroupChangePolicy": "OnRootMismatch",
        }
    taken = {key: patch[key] for key in _TAKEN_FROM_THE_PATCH if key in patch}
    template = patched(with_placement({"spec": spec}, settings), {"spec": taken})
    if not is_choosing and (selector := template["spec"].pop("nodeSelector", None)):
        terms = [{"key": k, "operator": "In", "values": [v]} for k, v in selector.items()]
        wish = [{"weight": 1, "preference": {"matchExpressions": terms}}]
        affinity = {"preferredDuringSchedulingIgnoredDuringExecution": wish}
        template["spec"]["affinity"] = {"nodeAffinity": affinity}
    written = patched({}, settings.pod_patch).get("metadata", {}).get("labels", {})
    template["metadata"] = {"labels": {**written, **labels, ISTIO_OPT_OUT: "false"}}
    return {
        "kind": "Job",
        "metadata": {"generateName": "paceline-helper-", "labels": labels},
        "spec": {
            "template": with_registry(template, settings.registry),
            "backoffLimit": 0,
            "ttlSecondsAfterFinished": 5,
        },
    }
