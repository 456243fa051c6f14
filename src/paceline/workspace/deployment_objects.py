"""The Kubernetes objects of a served model: a Deployment, or KServe's InferenceService."""

import base64
import dataclasses
import hashlib
import json
import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass

from paceline.backends.kubernetes.access import with_mounted_keys
from paceline.backends.kubernetes.payload import (
    MAX_CONFIG_MAP_BYTES,
    config_map,
    libraries_name,
    libraries_payload,
    payload_volume,
    server_payload,
    unpacking_command,
)
from paceline.backends.kubernetes.request import labelled, literal_entry
from paceline.backends.kubernetes.settings import (
    DEFAULT_IMAGE,
    Settings,
    pod_resources,
    with_settings,
)
from paceline.common.records import Json, to_json
from paceline.common.redaction import SECRETS_VARIABLE
from paceline.errors import InvalidValue
from paceline.job import plan as places
from paceline.kubeflow.names import MAIN_CONTAINER
from paceline.kubeflow.quantity import amount
from paceline.serving.files import handler_files
from paceline.serving.options import ServerOptions

DEPLOYMENT_LABEL, MODEL_ANNOTATION = "paceline/deployment", "paceline/model"

_MOST_REPLICAS = 1000
_SECONDS_TO_END = 25


@dataclass(frozen=True)
class ServedModel:
    name: str
    reference: str
    replicas: int
    options: ServerOptions
    settings: Settings
    variables: Mapping[str, str]
    secrets: Mapping[str, str]

    def __post_init__(self) -> None:
        if not 1 <= self.replicas <= _MOST_REPLICAS:
            raise InvalidValue(f"--replicas is {self.replicas}. Give 1 to {_MOST_REPLICAS}.")

    def config_maps(self) -> list[Json]:
        """They are named after their content, so that an update leaves the old replicas theirs."""
        claim, options = self.settings.claim, self.options
        handler = handler_files(options.handler)
        told = {
            "store": posixpath.join(places.CLAIM_FOLDER, claim[1])
            if claim
            else self.settings.store,
            "reference": self.reference,
            "options": to_json(dataclasses.replace(options, handler=None)),
            "handler": {name: data.decode("latin-1") for name, data in handler.items()},
            "pip": self.settings.pip,
        }
        files = {"paceline.zip": server_payload(), places.SERVER_FILE: json.dumps(told).encode()}
        if sum(map(len, files.values())) > MAX_CONFIG_MAP_BYTES:
            raise InvalidValue("the handler is too large to be sent. Register it with the model.")
        name = (
            f"{object_name(self.name)}-{hashlib.sha256(b''.join(files.values())).hexdigest()[:8]}"
        )
        both = {name: files} if claim else {name: files, libraries_name(name): libraries_payload()}
        return [config_map({**self._metadata, "name": k}, content) for k, content in both.items()]

    def secret(self) -> Json:
        data = {k: base64.b64encode(os.fsencode(v)).decode() for k, v in self.secrets.items()}
        return _object("v1", "Secret", self._metadata, data=data)

    def service(self) -> Json:
        port = {"name": "http", "port": self.options.port, "targetPort": self.options.port}
        spec = {"selector": self._metadata["labels"], "ports": [port]}
        return _object("v1", "Service", self._metadata, spec=spec)

    def deployment(self, payload: str) -> Json:
        labels = self._metadata["labels"]
        apart = {"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"}
        template = self._template(payload)
        template["spec"].setdefault("affinity", {}).setdefault(
            "podAntiAffinity",
            {
                "preferredDuringSchedulingIgnoredDuringExecution": [
                    {"weight": 1, "podAffinityTerm": apart}
                ]
            },
        )
        spec = {
            "replicas": self.replicas,
            "selector": {"matchLabels": labels},
            "strategy": {"rollingUpdate": {"maxUnavailable": 0, "maxSurge": "25%"}},
            "revisionHistoryLimit": 0,
            "template": labelled(template, labels),
        }
        metadata = {**self._metadata, "annotations": {MODEL_ANNOTATION: self.reference}}
        return _object("apps/v1", "Deployment", metadata, spec=spec)

    def inference_service(self, payload: str) -> Json:
        """KServe finds the server by its container's name, and routes to its one port."""
        spec = self._template(payload)["spec"]
        containers = [
            {**each, "name": "kserve-container"} if each["name"] == MAIN_CONTAINER else each
            for each in spec["containers"]
        ]
        predictor = {**spec, "containers": containers, "minReplicas": self.replicas}
        annotations = {"serving.kserve.io/deploymentMode": "Standard"}
        metadata = {"name": self.name, "annotations": annotations}
        return _object(
            "serving.kserve.io/v1beta1", "InferenceService", metadata, spec={"predictor": predictor}
        )

    @property
    def _metadata(self) -> Json:
        return {"name": object_name(self.name), "labels": {DEPLOYMENT_LABEL: self.name}}

    def _template(self, payload: str) -> Json:
        settings, port, own = self.settings, self.options.port, object_name(self.name)
        volumes: dict[str, Json] = {
            places.PAYLOAD_FOLDER: payload_volume(payload, has_libraries=not settings.claim),
            places.WORK_FOLDER: {"emptyDir": {}},
        }
        if settings.claim:
            volumes[places.CLAIM_FOLDER] = {
                "persistentVolumeClaim": {"claimName": settings.claim[0]}
            }
        named = {path: f"paceline-{posixpath.basename(path)}" for path in volumes}
        cpus = amount(pod_resources(settings), "cpu")
        variables = {
            # torch would count the host's cores, and be throttled.
            **({"OMP_NUM_THREADS": str(max(int(cpus), 1))} if cpus else {}),
            **self.variables,
            SECRETS_VARIABLE: ",".join(sorted(self.secrets)),
        }

        def probe(state: str, period: int, failures: int) -> Json:
            timing = {"periodSeconds": period, "timeoutSeconds": 10, "failureThreshold": failures}
            return {"httpGet": {"path": f"/v2/health/{state}", "port": port}, **timing}

        container = {
            "name": MAIN_CONTAINER,
            "image": DEFAULT_IMAGE,
            "command": unpacking_command("paceline.launch.pod.server"),
            "ports": [{"containerPort": port, "protocol": "TCP"}],
            "env": [literal_entry(name, value) for name, value in variables.items()],
            "envFrom": [{"secretRef": {"name": own}}] * bool(self.secrets),
            "volumeMounts": [
                {"name": name, "mountPath": path, "readOnly": path != places.WORK_FOLDER}
                for path, name in named.items()
            ],
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "startupProbe": probe("ready", 1, 1800),
            "readinessProbe": probe("ready", 2, 3),
            "livenessProbe": probe("live", 10, 6),
        }
        spec = {
            "containers": [container],
            "volumes": [{"name": name, **volumes[path]} for path, name in named.items()],
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": self.options.drain + _SECONDS_TO_END,
        }
        template: Json = {"spec": spec}
        if not settings.claim:
            template = with_mounted_keys(
                template, own if self.secrets else None, settings.cluster_secrets
            )
        return with_settings(template, settings, MAIN_CONTAINER)


def object_name(deployment: str) -> str:
    return f"model-{deployment}"


def _object(version: str, kind: str, metadata: Json, **fields: object) -> Json:
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}
