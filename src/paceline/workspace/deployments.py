"""Start, update, find and stop the servers of models on a cluster."""

import base64
import contextlib
import dataclasses
import hashlib
import json
import os
import secrets
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from paceline.backends.kubernetes import pvc
from paceline.backends.kubernetes.access import bucket_access
from paceline.backends.kubernetes.jobs import POLL_SECONDS, own_by, refusal_of_pods, warnings_in
from paceline.backends.kubernetes.problems import PodWait, how_it_ended, problems_of
from paceline.backends.kubernetes.request import Launch
from paceline.backends.kubernetes.settings import Settings
from paceline.backends.settings import BackendSettings
from paceline.common.console import tell
from paceline.common.records import Json
from paceline.errors import ClusterError, InvalidValue, NotFound, PacelineError, did_you_mean
from paceline.job.names import dns_safe
from paceline.kube.api import Cluster, Refused
from paceline.kubeflow import api_objects
from paceline.kubeflow.api_objects import name_of
from paceline.kubeflow.names import MAIN_CONTAINER
from paceline.serving.options import TOKEN_VARIABLE, ServerOptions
from paceline.serving.signature import GRAPH
from paceline.store.catalog import Version
from paceline.store.runs import Pointer
from paceline.store.s3_config import configured_endpoint, configured_region
from paceline.workspace.deployment_objects import (
    DEPLOYMENT_LABEL,
    MODEL_ANNOTATION,
    ServedModel,
    object_name,
)

FORMS = ("deployment", "kserve")

_IN_A_POD = {"host": "0.0.0.0", "drain": 5}
_REVISION = "paceline/revision"
_SECONDS_TO_LEAVE = 60


@dataclass(frozen=True)
class Deployment:
    name: str
    model: str
    replicas: int
    ready: int
    address: str
    """Inside the cluster."""
    port: int
    image: str
    created: float


def described(
    version: Version,
    reference: str,
    chosen: BackendSettings,
    given: Collection[str],
    options: Mapping[str, object],
    *,
    name: str | None,
    replicas: int | None,
    env: Mapping[str, str],
) -> ServedModel:
    """Describe a server on the run's own image and packages, unless `given` has those flags."""
    settings = Settings.model_validate(chosen.given())
    if name is not None and dns_safe(name) != name:
        raise InvalidValue(f"'{name}' cannot name a deployment. Try {dns_safe(name)}.")
    if missing := [variable for variable in settings.secrets if variable not in os.environ]:
        raise InvalidValue(f"the secret {missing[0]} is not set. Run `export {missing[0]}=...`.")
    own = {key: version.about[key] for key in version.about.keys() & {"image", "pip"}}
    if version.about.get("signature", {}).get("platform") == GRAPH:
        own["pip"] = [each for each in own.get("pip", ()) if each.startswith(("torch", "numpy"))]
    settings = settings.updated(**{key: value for key, value in own.items() if key not in given})
    settings = settings if settings.store else pvc.with_shared_store(settings)
    if file := next((each for each in settings.pip if each.endswith((".txt", ".whl"))), None):
        raise InvalidValue(f"a server has no folder of code, so it lacks {file}. Give --pip NAME.")
    variables, hidden = dict(env), {variable: os.environ[variable] for variable in settings.secrets}
    if not settings.claim:
        pointer = Pointer(
            settings.store, endpoint=configured_endpoint(), region=configured_region()
        )
        variables, hidden = bucket_access(settings, pointer, env, hidden)
        variables |= env
    server = ServerOptions(**{**_IN_A_POD, **options})  # type: ignore[arg-type]
    if server.port == 0:
        raise InvalidValue("a Service needs a fixed port. Give another --port.")
    if server.needs_token:
        hidden[TOKEN_VARIABLE] = os.environ.get(TOKEN_VARIABLE, "").strip()
    name = name or dns_safe(reference.removesuffix(":latest"))
    return ServedModel(
        name, reference, 1 if replicas is None else replicas, server, settings, variables, hidden
    )


def rendered(served: ServedModel, form: str) -> list[Json]:
    """Return the objects, but for the Secret, whose values are never printed."""
    maps = served.config_maps()
    payload, namespace = name_of(maps[0]), served.settings.namespace
    main = (
        [served.inference_service(payload)]
        if form == "kserve"
        else [served.service(), served.deployment(payload)]
    )
    if served.secrets:
        keys = " ".join(f"--from-literal={key}=..." for key in served.secrets)
        tell(f"it needs a Secret: kubectl create secret generic {object_name(served.name)} {keys}")
    place = {"namespace": namespace} if namespace else {}
    return [{**each, "metadata": {**each["metadata"], **place}} for each in (*maps, *main)]


def deploy(served: ServedModel) -> Deployment:
    """Start or update the server, and wait for its replicas. If they fail, undo that."""
    cluster = Cluster(served.settings.context, served.settings.namespace)
    name, own = served.name, object_name(served.name)
    pvc.check_serves(cluster, served.settings, served.replicas)
    before, secret_before = cluster.get("Deployment", own), cluster.get("Secret", own)
    if before and DEPLOYMENT_LABEL not in before["metadata"].get("labels", {}):
        raise InvalidValue(f"the Deployment {own} is not paceline's. Give another --name.")
    if served.secrets.get(TOKEN_VARIABLE) == "":  # an update must not lock its callers out
        token = token_of(cluster, name) or secrets.token_hex(24)
        served = dataclasses.replace(served, secrets={**served.secrets, TOKEN_VARIABLE: token})
    maps = served.config_maps()
    wanted = served.deployment(name_of(maps[0]))
    template = wanted["spec"]["template"]
    if refusal := refusal_of_pods(
        cluster, Launch([{"kind": "Job", "spec": {"template": template}}], [])
    ):
        raise refusal
    try:
        for each in maps:
            cluster.apply(each)
        secret = cluster.apply(served.secret())
        # Pods read their variables once, so a changed Secret must replace them too.
        content = json.dumps(
            [template, secret.get("data"), secret["metadata"]["uid"]], sort_keys=True
        )
        mark = hashlib.sha256(content.encode()).hexdigest()[:12]
        template["metadata"].setdefault("annotations", {})[_REVISION] = mark
        own_by(cluster, applied := cluster.apply(wanted), [*maps, secret])
        _wait_for_replicas(cluster, name, mark)
        own_by(cluster, applied, [cluster.apply(served.service())])
    except (PacelineError, KeyboardInterrupt):
        with contextlib.suppress(PacelineError):
            _undo(cluster, name, before, secret_before)
        raise
    for each in cluster.find("ConfigMap", _selector(name)):
        if name_of(each) not in map(name_of, maps):
            cluster.delete("ConfigMap", name_of(each))
    return _summary(cluster, _find(cluster, name))


def listed(cluster: Cluster) -> list[Deployment]:
    return [_summary(cluster, each) for each in cluster.find("Deployment", DEPLOYMENT_LABEL)]


def find(cluster: Cluster, name: str) -> Deployment:
    return _summary(cluster, _find(cluster, name))


def ready_pod(cluster: Cluster, name: str) -> Json:
    if ready := next(filter(api_objects.is_ready, _pods(cluster, name)), None):
        return ready
    raise ClusterError(f"{name} has no ready replica. See `paceline deployment logs {name}`.")


def token_of(cluster: Cluster, name: str) -> str | None:
    stored = (cluster.get("Secret", object_name(name)) or {}).get("data", {})
    return base64.b64decode(stored.get(TOKEN_VARIABLE, "")).decode() or None


def log_lines(
    cluster: Cluster, name: str, tail: int | None, follow: bool
) -> Iterator[tuple[str, str]]:
    """Yield each replica's name with each line of its log."""
    last: dict[str, str] = {}
    while True:
        for pod in map(name_of, _pods(cluster, name)):
            since = last.get(pod, "")
            query = {"container": MAIN_CONTAINER, "timestamps": "true"}
            if since:
                query["sinceTime"] = api_objects.stamp(api_objects.seconds(since))
            elif tail is not None:
                query["tailLines"] = str(tail)
            with contextlib.suppress(Refused):  # it has not started, or has just gone
                log = cluster.request("GET", f"{cluster.path('Pod', pod)}/log", "show a log", query)
                for moment, _, line in (
                    each.partition(" ") for each in log.decode(errors="replace").splitlines()
                ):
                    if moment > since:
                        last[pod] = moment
                        yield pod, line
        if not follow:
            return
        time.sleep(2 * POLL_SECONDS)


def stop(cluster: Cluster, name: str) -> None:
    """Delete a deployment, and wait for its replicas to drain."""
    _delete(cluster, name := find(cluster, name).name)
    deadline = time.monotonic() + _SECONDS_TO_LEAVE
    while cluster.find("Pod", _selector(name)) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


def _wait_for_replicas(cluster: Cluster, name: str, revision: str) -> None:
    began, wait = time.monotonic(), PodWait()
    while True:
        deployment = _find(cluster, name)
        status, wanted = deployment.get("status", {}), deployment["spec"]["replicas"]
        counts = {status.get(key, 0) for key in ("replicas", "updatedReplicas", "readyReplicas")}
        if status.get("observedGeneration") == deployment["metadata"]["generation"]:
            if counts == {wanted}:
                return
            if refusal := api_objects.replica_failure(status):
                raise Refused(403, refusal["message"], "start a replica")
        pods = [  # an old replica may be failing, which is why it is being replaced
            pod
            for pod in _pods(cluster, name)
            if pod["metadata"].get("annotations", {}).get(_REVISION) == revision
            and not (api_objects.is_ready(pod) or api_objects.is_leaving(pod))
        ]
        if ending := next(filter(None, map(how_it_ended, pods)), None):
            raise ClusterError(f"{name} cannot start: {ending}.")
        problems = problems_of(deployment, pods, warnings_in(cluster), cluster.now())
        if hopeless := wait.first_hopeless(problems, time.monotonic() - began):
            raise ClusterError(str(hopeless))
        tell(*(f"still waiting: {problem}" for problem in wait.news(problems)))
        time.sleep(POLL_SECONDS)


def _undo(cluster: Cluster, name: str, before: Json | None, secret: Json | None) -> None:
    if before is None:
        _delete(cluster, name)
        return
    for old in filter(None, (secret, before)):
        metadata = {k: old["metadata"][k] for k in old["metadata"].keys() & {"name", "labels"}}
        if model := old["metadata"].get("annotations", {}).get(MODEL_ANNOTATION):
            metadata["annotations"] = {MODEL_ANNOTATION: model}
        cluster.apply({**{k: v for k, v in old.items() if k != "status"}, "metadata": metadata})
    tell(f"{name} stays as it was.")


def _delete(cluster: Cluster, name: str) -> None:
    for kind in ("Service", "Deployment", "ConfigMap", "Secret"):
        for each in cluster.find(kind, _selector(name)):
            cluster.delete(kind, name_of(each))


def _find(cluster: Cluster, name: str) -> Json:
    """A model's reference will do for the name that it gives."""
    if found := cluster.find("Deployment", _selector(dns_safe(name))):
        return found[0]
    guess = did_you_mean(name, (each.name for each in listed(cluster)))
    raise NotFound(
        f"{cluster.namespace} has no deployment '{name}'.{guess} See `paceline deployment ls`."
    )


def _pods(cluster: Cluster, name: str) -> list[Json]:
    return sorted(cluster.find("Pod", _selector(find(cluster, name).name)), key=name_of)


def _selector(name: str) -> str:
    return f"{DEPLOYMENT_LABEL}={name}"


def _summary(cluster: Cluster, deployment: Json) -> Deployment:
    metadata, spec = deployment["metadata"], deployment["spec"]
    main = next(c for c in spec["template"]["spec"]["containers"] if c["name"] == MAIN_CONTAINER)
    port = main["ports"][0]["containerPort"]
    return Deployment(
        metadata["labels"][DEPLOYMENT_LABEL],
        metadata.get("annotations", {}).get(MODEL_ANNOTATION, ""),
        spec["replicas"],
        deployment.get("status", {}).get("readyReplicas", 0),
        f"http://{name_of(deployment)}.{cluster.namespace}.svc:{port}",
        port,
        main["image"],
        api_objects.created_at(deployment),
    )
