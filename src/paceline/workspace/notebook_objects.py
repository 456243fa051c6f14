"""The objects of a notebook: JupyterLab as a Job, with paceline sent along."""

import base64
import importlib.metadata
import json
import re
import secrets

from paceline.backends.kubernetes.payload import zipped_modules
from paceline.backends.kubernetes.settings import CLAIM, DEFAULT_IMAGE, Settings, with_settings
from paceline.common.records import Json
from paceline.job import plan as places
from paceline.job.plan import NOTEBOOK_FILE, NOTEBOOK_PORT
from paceline.kubeflow.names import ISTIO_OPT_OUT, MAIN_CONTAINER

NOTEBOOK_LABEL, OWNER_ANNOTATION = "paceline/notebook", "paceline/owner"
TOKEN_KEY = "JUPYTER_TOKEN"
_PASSED_TO_JOBS = (
    *("image", "helper_image", "registry", "pull_secret", "pip", "user", "store", "form"),
    *("claims", "cluster_secrets", "tolerations", "queue", "gpu_resource", "storage_class"),
)
_BOOT = (
    "import sys, zipfile; "
    f"zipfile.ZipFile('{places.PAYLOAD_FOLDER}/paceline.zip').extractall(sys.argv[1]); "
    "sys.path[0] = sys.argv[1]; "
    "from paceline.launch.pod.notebook import main; main()"
)
_PROBE = f"import socket; socket.create_connection(('127.0.0.1', {NOTEBOOK_PORT}))"


def object_name(notebook: str) -> str:
    return f"notebook-{notebook}"


def notebook_objects(
    name: str, settings: Settings, own_claim: str | None, owner: str, variables: dict[str, str]
) -> list[Json]:
    """The Job is last. `own_claim` keeps its home, and its files unless a claim is named."""
    metadata = {"name": object_name(name), "labels": {NOTEBOOK_LABEL: name}}
    kept = f"{places.CLAIM_FOLDER}/notebooks/{name}" if own_claim else places.WORK_FOLDER
    claims = filter(None, map(CLAIM.fullmatch, settings.claims))
    wishes = {
        "home": f"{kept}/home",
        "folder": next((c["path"] for c in claims if not c["read_only"]), f"{kept}/files"),
        "needs": [*_requirements(), "kubernetes", "jupyterlab"],
        "pip": settings.pip,
        "profile": {k: v for k, v in settings.given().items() if k in _PASSED_TO_JOBS and v},
    }
    code = zipped_modules(lambda path: not path.startswith("ui/"))
    sent = {"paceline.zip": code, NOTEBOOK_FILE: json.dumps(wishes).encode()}
    hidden = {**variables, TOKEN_KEY: secrets.token_hex(24)}
    template = _template(name, own_claim)
    job = {
        "metadata": {**metadata, "annotations": {OWNER_ANNOTATION: owner}},
        "spec": {
            "template": with_settings(template, settings, MAIN_CONTAINER),
            "backoffLimit": 1000,
        },
    }
    encoded = {key: base64.b64encode(data).decode() for key, data in sent.items()}
    return [
        {"kind": "ConfigMap", "metadata": metadata, "binaryData": encoded},
        {"kind": "Secret", "metadata": metadata, "stringData": hidden},
        {"kind": "Job", **job},
    ]


def _template(name: str, own_claim: str | None) -> Json:
    volumes: dict[str, Json] = {
        places.PAYLOAD_FOLDER: {"configMap": {"name": object_name(name)}},
        places.WORK_FOLDER: {"emptyDir": {}},
        "/dev/shm": {"emptyDir": {"medium": "Memory"}},
    }
    if own_claim:
        volumes[places.CLAIM_FOLDER] = {"persistentVolumeClaim": {"claimName": own_claim}}
    named = {f"paceline-{path.rpartition('/')[2]}": path for path in volumes}
    container = {
        "name": MAIN_CONTAINER,
        "image": DEFAULT_IMAGE,
        "command": ["python3", "-c", _BOOT, f"{places.WORK_FOLDER}/lib"],
        "envFrom": [{"secretRef": {"name": object_name(name)}}],
        "volumeMounts": [{"name": volume, "mountPath": path} for volume, path in named.items()],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "startupProbe": {
            "exec": {"command": ["python3", "-I", "-S", "-c", _PROBE]},
            "periodSeconds": 2,
            "timeoutSeconds": 10,
            "failureThreshold": 900,
        },
    }
    return {
        "metadata": {"labels": {NOTEBOOK_LABEL: name, ISTIO_OPT_OUT: "false"}},
        "spec": {
            "containers": [container],
            "volumes": [{"name": volume, **volumes[path]} for volume, path in named.items()],
            "restartPolicy": "OnFailure",
            "terminationGracePeriodSeconds": 10,
        },
    }


def _requirements() -> list[str]:
    """paceline's own, without those of extras."""
    declared = importlib.metadata.requires("paceline") or ()
    return [re.sub(r"\s+", " ", each) for each in declared if "extra ==" not in each]
