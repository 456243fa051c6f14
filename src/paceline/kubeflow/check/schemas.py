"""The schemas of Kubernetes's own kinds, from kubernetes-validate, and of PyTorchJob."""

import functools
import importlib.util
import json
from pathlib import Path
from typing import Any

Schema = dict[str, Any]

PYTORCHJOB_API = "kubeflow.org/v1"
QUANTITY = "io.k8s.apimachinery.pkg.api.resource.Quantity"

_TEXT, _FLAG = {"type": "string"}, {"type": "boolean"}
_INT32, _INT64 = {"type": "integer", "format": "int32"}, {"type": "integer"}


def _ref(name: str) -> Schema:
    return {"$ref": name}


def _object(required: tuple[str, ...] = (), **properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": required}


def _map(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


TEMPLATE_METADATA = _object(
    labels=_map(_TEXT),
    annotations=_map(_TEXT),
    finalizers=_list(_TEXT),
    name=_TEXT,
    namespace=_TEXT,
)
_TEMPLATE = _object(metadata=TEMPLATE_METADATA, spec=_ref("io.k8s.api.core.v1.PodSpec"))
_ELASTIC_POLICY = _object(
    minReplicas=_INT32,
    maxReplicas=_INT32,
    maxRestarts=_INT32,
    nProcPerNode=_INT32,
    rdzvBackend=_TEXT,
    rdzvHost=_TEXT,
    rdzvPort=_INT32,
    rdzvId=_TEXT,
    rdzvConf=_list(_object(key=_TEXT, value=_TEXT)),
    standalone=_FLAG,
    metrics=_list(_ref("io.k8s.api.autoscaling.v2.MetricSpec")),
)
_RUN_POLICY = _object(
    cleanPodPolicy=_TEXT,
    backoffLimit=_INT32,
    activeDeadlineSeconds=_INT64,
    ttlSecondsAfterFinished=_INT32,
    suspend=_FLAG,
    managedBy=_TEXT,
    schedulingPolicy=_object(
        minAvailable=_INT32,
        minResources=_map(_ref(QUANTITY)),
        priorityClass=_TEXT,
        queue=_TEXT,
        scheduleTimeoutSeconds=_INT32,
    ),
)
PYTORCHJOB = _object(
    ("spec",),
    apiVersion=_TEXT,
    kind=_TEXT,
    metadata=_ref("io.k8s.apimachinery.pkg.apis.meta.v1.ObjectMeta"),
    spec=_object(
        ("pytorchReplicaSpecs",),
        pytorchReplicaSpecs=_map(_object(replicas=_INT32, restartPolicy=_TEXT, template=_TEMPLATE)),
        nprocPerNode=_TEXT,
        elasticPolicy=_ELASTIC_POLICY,
        runPolicy=_RUN_POLICY,
    ),
    status={"type": "object"},
)


def resolve(schema: Schema) -> Schema:
    """Follow a `$ref`, and set `title` to the name of the definition."""
    if "$ref" not in schema:
        return schema
    name = schema["$ref"].rpartition("/")[2]
    return {**_definitions()[name], "title": name}


@functools.cache
def built_in_kinds() -> dict[str, dict[str, Schema]]:
    """Return the schemas of Kubernetes's own kinds, by kind and then by apiVersion."""
    kinds: dict[str, dict[str, Schema]] = {}
    for name, schema in _definitions().items():
        for entry in schema.get("x-kubernetes-group-version-kind", ()):
            version = f"{entry['group']}/{entry['version']}".lstrip("/")
            kinds.setdefault(entry["kind"], {})[version] = _ref(name)
    return kinds


@functools.cache
def _definitions() -> dict[str, Schema]:
    """Load the newest version's schemas, so that no recent field is reported as unknown."""
    package = importlib.util.find_spec("kubernetes_validate")  # importing it would be slow
    assert package and package.origin
    folders = Path(package.origin).with_name("kubernetes-json-schema").glob("v1.*-local")
    newest = max(folders, key=lambda folder: int(folder.name.split(".")[1]))
    text = (newest / "_definitions.json").read_bytes()
    definitions: dict[str, Schema] = json.loads(text)["$defs"]
    return definitions
