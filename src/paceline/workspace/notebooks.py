"""Start, find and stop notebooks. Each is JupyterLab in a batch Job, with paceline sent along."""

import base64
import contextlib
import importlib.metadata
import json
import os
import re
import secrets
import time
from dataclasses import dataclass

from paceline.backends.kubernetes import pvc
from paceline.backends.kubernetes.access import with_mounted_keys
from paceline.backends.kubernetes.jobs import JobView, look, own_by, refusal_of_pods
from paceline.backends.kubernetes.payload import (
    config_map,
    libraries_name,
    libraries_payload,
    payload_volume,
    unpacking_command,
    zipped_modules,
)
from paceline.backends.kubernetes.problems import PodWait, how_it_ended
from paceline.backends.kubernetes.request import Launch
from paceline.backends.kubernetes.settings import CLAIM, DEFAULT_IMAGE, Settings, with_settings
from paceline.common.console import tell
from paceline.common.libraries import LIBRARIES
from paceline.common.records import Json
from paceline.errors import ClusterError, InvalidValue, NotFound, PacelineError, did_you_mean
from paceline.job import plan as places
from paceline.job.plan import NOTEBOOK_FILE, NOTEBOOK_PORT
from paceline.kube.api import Cluster, Refused
from paceline.kubeflow import api_objects
from paceline.kubeflow.api_objects import name_of
from paceline.kubeflow.names import ISTIO_OPT_OUT, MAIN_CONTAINER

NOTEBOOK_ACCOUNT = "paceline-notebook"
NOTEBOOK_LABEL, OWNER_ANNOTATION = "paceline/notebook", "paceline/owner"
TOKEN_KEY = "JUPYTER_TOKEN"

_POLL_SECONDS = 0.5
_NOTICE_AFTER_SECONDS = 15.0
_PASSED_TO_JOBS = (
    *("image", "helper_image", "registry", "pull_secret", "pip", "user", "store", "form"),
    *("claims", "cluster_secrets", "tolerations", "queue", "gpu_resource", "storage_class"),
)
_FOR_SPEED = ("httptools", "orjson", "uvloop")
_PROBE = f"import socket; socket.create_connection(('127.0.0.1', {NOTEBOOK_PORT}))"


@dataclass(frozen=True)
class Notebook:
    name: str
    owner: str
    image: str
    created: float
    is_ready: bool


def start(cluster: Cluster, name: str, settings: Settings) -> None:
    """Start a notebook and wait until it is ready. If it cannot start, remove it."""
    if before := cluster.get("Job", _object_name(name)):
        if not any(map(before.get("status", {}).get, ("completionTime", "failed"))):
            raise InvalidValue(
                f"the notebook {name} is there already. Connect to it, stop it, or name another."
            )
        stop(cluster, name)  # it was shut down from its own menu
    if missing := [variable for variable in settings.secrets if variable not in os.environ]:
        raise InvalidValue(f"the secret {missing[0]} is not set. Run `export {missing[0]}=...`.")
    _check_pvcs(cluster, settings)
    settings = _with_account(cluster, settings)
    variables = {variable: os.environ[variable] for variable in settings.secrets}
    *owned, job = _objects(
        name, settings, _home_pvc(cluster, settings), _login_name(cluster), variables
    )
    if refusal := refusal_of_pods(cluster, Launch([job], [])):
        raise refusal
    try:
        for each in owned:
            cluster.delete(each["kind"], name_of(each))
            cluster.create(each)
        own_by(cluster, cluster.create(job), owned)
        ready_pod(cluster, name)
    except (PacelineError, KeyboardInterrupt):
        with contextlib.suppress(PacelineError):
            _delete(cluster, name)
        raise


def ready_pod(cluster: Cluster, name: str) -> Json:
    """Wait for the notebook's pod to be ready. Raises ClusterError if it never will be."""
    began, wait, is_told = time.monotonic(), PodWait(), False
    while True:
        seen = _look(cluster, name)
        if ready := next(filter(api_objects.is_ready, seen.pods), None):
            return ready
        if seen.job and seen.job.get("status", {}).get("completionTime"):
            raise ClusterError(f"the notebook {name} has been shut down. Start it again.")
        live = (
            pod for pod in seen.pods if api_objects.is_live(pod) and not api_objects.is_leaving(pod)
        )
        if ending := next(filter(None, map(how_it_ended, live)), None):
            raise ClusterError(f"the notebook {name} has failed: {ending}")
        if hopeless := wait.first_hopeless(seen.problems, waited := time.monotonic() - began):
            raise ClusterError(str(hopeless))
        tell(*(f"still waiting: {problem}" for problem in wait.news(seen.problems)))
        if waited > _NOTICE_AFTER_SECONDS and not is_told and not seen.problems:
            is_told = True
            tell(f"waiting for {name} to pull its image, and to install what that lacks.")
        time.sleep(_POLL_SECONDS)


def token_of(cluster: Cluster, name: str) -> str:
    if (secret := cluster.get("Secret", _object_name(name))) is None:
        raise ClusterError(
            f"the Secret of the notebook {name} is gone. Stop it and start it again."
        )
    return base64.b64decode(secret["data"][TOKEN_KEY]).decode()


def stop(cluster: Cluster, name: str) -> None:
    """Delete a notebook and wait for its pod to go. The files in its PVCs stay."""
    _look(cluster, name)
    _delete(cluster, name)
    deadline = time.monotonic() + 60
    while cluster.find("Pod", f"{NOTEBOOK_LABEL}={name}") and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def listed(cluster: Cluster) -> list[Notebook]:
    return [
        Notebook(
            job["metadata"]["labels"][NOTEBOOK_LABEL],
            job["metadata"].get("annotations", {}).get(OWNER_ANNOTATION, ""),
            job["spec"]["template"]["spec"]["containers"][0]["image"],
            api_objects.created_at(job),
            bool(job.get("status", {}).get("ready")),
        )
        for job in cluster.find("Job", NOTEBOOK_LABEL)
    ]


def _look(cluster: Cluster, name: str) -> JobView:
    if (seen := look(cluster, f"{NOTEBOOK_LABEL}={name}")).job is None:
        guess = did_you_mean(name, (each.name for each in listed(cluster)))
        raise NotFound(
            f"{cluster.namespace} has no notebook '{name}'.{guess} See `paceline notebook ls`."
        )
    return seen


def _delete(cluster: Cluster, name: str) -> None:
    for kind in ("Job", "Secret", "ConfigMap"):
        cluster.delete(kind, _object_name(name))
    cluster.delete("ConfigMap", libraries_name(_object_name(name)))


def _check_pvcs(cluster: Cluster, settings: Settings) -> None:
    for wanted in (found["name"] for each in settings.claims if (found := CLAIM.fullmatch(each))):
        if cluster.get("PersistentVolumeClaim", wanted) is None:
            raise NotFound(f"{cluster.namespace} has no PVC {wanted}. Create it, or fix --claim.")


def _with_account(cluster: Cluster, settings: Settings) -> Settings:
    if settings.service_account:
        return settings
    with contextlib.suppress(Refused):
        if cluster.get("ServiceAccount", NOTEBOOK_ACCOUNT):
            return settings.updated(service_account=NOTEBOOK_ACCOUNT)
    tell(f"{cluster.namespace} is no project, so to submit jobs it needs a --service-account.")
    return settings


def _home_pvc(cluster: Cluster, settings: Settings) -> str | None:
    """Return the PVC for the notebook's home folder, or None if only --claim gives it one."""
    if settings.claim:
        return settings.claim[0]
    if (reason := pvc.obstacle_to_sharing(cluster, settings)) is None:
        return pvc.shared_claim_name(settings)
    if all(claim.endswith(":ro") for claim in settings.claims):
        raise InvalidValue(f"a notebook needs a PVC for its files, but {reason}. Give --claim.")
    return None


def _login_name(cluster: Cluster) -> str:
    with contextlib.suppress(Refused):
        return str(cluster.create({"kind": "SelfSubjectReview"})["status"]["userInfo"]["username"])
    return ""


def _object_name(notebook: str) -> str:
    return f"notebook-{notebook}"


def _objects(
    name: str, settings: Settings, home_pvc: str | None, owner: str, variables: dict[str, str]
) -> list[Json]:
    """Return the ConfigMaps, the Secret and the Job.

    `home_pvc` holds the home folder, and also the working folder unless --claim gives one.
    """
    metadata = {"name": _object_name(name), "labels": {NOTEBOOK_LABEL: name}}
    root = f"{places.CLAIM_FOLDER}/notebooks/{name}" if home_pvc else places.WORK_FOLDER
    claims = filter(None, map(CLAIM.fullmatch, settings.claims))
    config = {
        "home": f"{root}/home",
        "folder": next((c["path"] for c in claims if not c["read_only"]), f"{root}/files"),
        "needs": [*_requirements(), "kubernetes", "jupyterlab"],
        "pip": settings.pip,
        "profile": {k: v for k, v in settings.given().items() if k in _PASSED_TO_JOBS and v},
    }
    code = zipped_modules(lambda path: not path.startswith("ui/"))
    files = {"paceline.zip": code, NOTEBOOK_FILE: json.dumps(config).encode()}
    environment = {**variables, TOKEN_KEY: secrets.token_hex(24)}
    template = with_mounted_keys(
        _template(name, home_pvc), _object_name(name), settings.cluster_secrets
    )
    job = {
        "metadata": {**metadata, "annotations": {OWNER_ANNOTATION: owner}},
        "spec": {
            "template": with_settings(template, settings, MAIN_CONTAINER),
            "backoffLimit": 1000,
        },
    }
    return [
        config_map(metadata, files),
        config_map({**metadata, "name": libraries_name(_object_name(name))}, libraries_payload()),
        {"kind": "Secret", "metadata": metadata, "stringData": environment},
        {"kind": "Job", **job},
    ]


def _template(name: str, home_pvc: str | None) -> Json:
    volumes: dict[str, Json] = {
        places.PAYLOAD_FOLDER: payload_volume(_object_name(name), has_libraries=True),
        places.WORK_FOLDER: {"emptyDir": {}},
        "/dev/shm": {"emptyDir": {"medium": "Memory"}},
    }
    if home_pvc:
        volumes[places.CLAIM_FOLDER] = {"persistentVolumeClaim": {"claimName": home_pvc}}
    named = {f"paceline-{path.rpartition('/')[2]}": path for path in volumes}
    container = {
        "name": MAIN_CONTAINER,
        "image": DEFAULT_IMAGE,
        "command": unpacking_command("paceline.launch.pod.notebook"),
        "envFrom": [{"secretRef": {"name": _object_name(name)}}],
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
    """Return paceline's requirements, but for extras, those that travel and those for speed."""
    declared = importlib.metadata.requires("paceline") or []
    declared = [each for each in declared if not each.startswith((*LIBRARIES, *_FOR_SPEED))]
    return [re.sub(r"\s+", " ", each) for each in declared if "extra ==" not in each]
