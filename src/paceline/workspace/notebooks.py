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
from paceline.backends.kubernetes.jobs import JobView, look, own_by, refusal_of_pods
from paceline.backends.kubernetes.payload import zipped_modules
from paceline.backends.kubernetes.problems import Patience, how_it_ended
from paceline.backends.kubernetes.request import Launch
from paceline.backends.kubernetes.settings import CLAIM, DEFAULT_IMAGE, Settings, with_settings
from paceline.common.console import tell
from paceline.common.records import Json
from paceline.errors import ClusterError, InvalidValue, NotFound, PacelineError, did_you_mean
from paceline.job import plan as places
from paceline.job.plan import NOTEBOOK_FILE, NOTEBOOK_PORT
from paceline.kube.api import Cluster, Refused
from paceline.kubeflow import api_objects
from paceline.kubeflow.api_objects import name_of
from paceline.kubeflow.names import ISTIO_OPT_OUT, MAIN_CONTAINER
from paceline.workspace.roles import NOTEBOOK_ACCOUNT

_POLL_SECONDS = 0.5
_SECONDS_BEFORE_A_WORD = 15.0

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


@dataclass(frozen=True)
class Notebook:
    name: str
    owner: str
    image: str
    created: float
    is_ready: bool


def start(cluster: Cluster, name: str, settings: Settings) -> None:
    """Returns when it answers. One that cannot start is removed again."""
    if before := cluster.get("Job", object_name(name)):
        if not any(map(before.get("status", {}).get, ("completionTime", "failed"))):
            raise InvalidValue(
                f"the notebook {name} is there already. Connect to it, stop it, or name another."
            )
        stop(cluster, name)  # it was shut down from its own menu
    if missing := [variable for variable in settings.secrets if variable not in os.environ]:
        raise InvalidValue(f"the secret {missing[0]} is not set. Run `export {missing[0]}=...`.")
    _check_claims(cluster, settings)
    settings = _with_account(cluster, settings)
    variables = {variable: os.environ[variable] for variable in settings.secrets}
    *owned, job = notebook_objects(
        name, settings, _own_claim(cluster, settings), _login_name(cluster), variables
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
    began, patience, is_told = time.monotonic(), Patience(), False
    while True:
        seen = _look(cluster, name)
        if ready := next(filter(_is_ready, seen.pods), None):
            return ready
        if seen.job and seen.job.get("status", {}).get("completionTime"):
            raise ClusterError(f"the notebook {name} has been shut down. Start it again.")
        live = (
            pod for pod in seen.pods if api_objects.is_live(pod) and not api_objects.is_leaving(pod)
        )
        if ending := next(filter(None, map(how_it_ended, live)), None):
            raise ClusterError(f"the notebook {name} has failed: {ending}")
        if hopeless := patience.first_hopeless(seen.problems, waited := time.monotonic() - began):
            raise ClusterError(str(hopeless))
        tell(*(f"still waiting: {problem}" for problem in patience.news(seen.problems)))
        if waited > _SECONDS_BEFORE_A_WORD and not is_told and not seen.problems:
            is_told = True
            tell(f"waiting for {name} to pull its image, and to install what that lacks.")
        time.sleep(_POLL_SECONDS)


def token_of(cluster: Cluster, name: str) -> str:
    if (secret := cluster.get("Secret", object_name(name))) is None:
        raise ClusterError(
            f"the Secret of the notebook {name} is gone. Stop it and start it again."
        )
    return base64.b64decode(secret["data"][TOKEN_KEY]).decode()


def stop(cluster: Cluster, name: str) -> None:
    """Returns when its pod has gone. The files in its claims stay."""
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
        cluster.delete(kind, object_name(name))


def _is_ready(pod: Json) -> bool:
    return bool(api_objects.main_status(pod).get("ready")) and not api_objects.is_leaving(pod)


def _check_claims(cluster: Cluster, settings: Settings) -> None:
    for wanted in (found["name"] for each in settings.claims if (found := CLAIM.fullmatch(each))):
        if cluster.get("PersistentVolumeClaim", wanted) is None:
            raise NotFound(
                f"{cluster.namespace} has no claim {wanted}. Create it, or mend --claim."
            )


def _with_account(cluster: Cluster, settings: Settings) -> Settings:
    if settings.service_account:
        return settings
    with contextlib.suppress(Refused):
        if cluster.get("ServiceAccount", NOTEBOOK_ACCOUNT):
            return settings.updated(service_account=NOTEBOOK_ACCOUNT)
    tell(f"{cluster.namespace} is no project, so to submit jobs it needs a --service-account.")
    return settings


def _own_claim(cluster: Cluster, settings: Settings) -> str | None:
    if settings.claim:
        return settings.claim[0]
    if (obstacle := pvc.obstacle_to_sharing(cluster, settings)) is None:
        return pvc.shared_claim_name(settings)
    if all(claim.endswith(":ro") for claim in settings.claims):
        raise InvalidValue(f"a notebook needs a claim for its files, but {obstacle}. Give --claim.")
    return None


def _login_name(cluster: Cluster) -> str:
    with contextlib.suppress(Refused):
        return str(cluster.create({"kind": "SelfSubjectReview"})["status"]["userInfo"]["username"])
    return ""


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
