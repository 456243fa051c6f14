"""Our CustomResourceDefinition of PyTorchJob. Its fields are those that `check` knows."""

from paceline.common.records import Json
from paceline.kubeflow.check import schemas
from paceline.kubeflow.names import MAIN_CONTAINER, MANAGERS

CRD_NAME = "pytorchjobs.kubeflow.org"

_MAX_CONTAINERS = 64  # the API server wants a bound on what a rule may cost
_LONGEST_NAME = 63 - len("-worker-0")
_REPLICAS = "self.pytorchReplicaSpecs"
_OPEN = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def crd(labels: dict[str, str]) -> Json:
    root = {
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": _spec(),
            "status": _OPEN,
        },
        **_rules(
            (
                f"self.metadata.name.matches('^[a-z][-a-z0-9]{{0,{_LONGEST_NAME - 1}}}$')",
                f"the name must start with a letter, and have up to {_LONGEST_NAME} small letters, "
                "digits and dashes, so that its services can be named after it",
            )
        ),
    }
    worker = "replicaStatuses.Worker"
    version = {
        "name": "v1",
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": root},
        "subresources": {
            "status": {},
            "scale": {
                "specReplicasPath": ".spec.pytorchReplicaSpecs.Worker.replicas",
                "statusReplicasPath": f".status.{worker}.active",
                "labelSelectorPath": f".status.{worker}.selector",
            },
        },
        "additionalPrinterColumns": [
            {"name": "State", "type": "string", "jsonPath": ".status.conditions[-1:].type"},
            {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
        ],
    }
    names = {"kind": "PyTorchJob", "plural": "pytorchjobs", "singular": "pytorchjob"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": CRD_NAME, "labels": labels},
        "spec": {
            "group": "kubeflow.org",
            "scope": "Namespaced",
            "names": names,
            "versions": [version],
        },
    }


def _spec() -> Json:
    """Return the schema of `spec`, with the checks of Kubeflow's webhook as CEL rules."""
    spec = _structural(schemas.PYTORCHJOB["properties"]["spec"])
    replicas, policy = (spec["properties"][key] for key in ("pytorchReplicaSpecs", "runPolicy"))
    spec |= _rules(
        (f"!has(self.elasticPolicy) || 'Worker' in {_REPLICAS}", "elasticPolicy needs a Worker"),
        (
            "!(has(self.nprocPerNode) && has(self.elasticPolicy) "
            "&& has(self.elasticPolicy.nProcPerNode))",
            "elasticPolicy.nProcPerNode and nprocPerNode are both set: keep only nprocPerNode",
        ),
    )
    replicas |= {"maxProperties": 2} | _rules(
        ("self.all(k, k == 'Master' || k == 'Worker')", "a replica type must be Master or Worker"),
        (
            "!('Master' in self) || (has(self.Master.replicas) && self.Master.replicas == 1)",
            "the Master must have `replicas: 1`, spelled out",
        ),
    )
    replica = replicas["additionalProperties"]
    replica["required"], replica["properties"]["template"]["required"] = ["template"], ["spec"]
    replica["properties"]["replicas"]["minimum"] = 1
    containers = replica["properties"]["template"]["properties"]["spec"]["properties"]["containers"]
    containers |= {"maxItems": _MAX_CONTAINERS} | _rules(
        (
            f"self.exists(c, c.name == '{MAIN_CONTAINER}')",
            f"must have at least one container with name {MAIN_CONTAINER}",
        ),
        ("self.all(c, has(c.image) && c.image != '')", "each container needs an image"),
    )
    policy["default"] = {}  # Kubeflow's SDK cannot list a namespace where one job lacks it
    policy["properties"]["suspend"]["default"] = False
    policy["properties"]["managedBy"]["enum"] = list(MANAGERS)
    policy |= _immutable("managedBy")
    policy["properties"]["schedulingPolicy"] |= _immutable("queue")
    return spec


def _rules(*rules: tuple[str, str]) -> Json:
    return {"x-kubernetes-validations": [{"rule": rule, "message": text} for rule, text in rules]}


def _immutable(key: str) -> Json:
    now, before = (f"(has({side}.{key}) ? {side}.{key} : '')" for side in ("self", "oldSelf"))
    return _rules((f"{now} == {before}", f"{key} cannot be changed"))


def _structural(schema: Json, field: str = "") -> Json:
    """Inline references and drop descriptions, to keep the CRD small enough for kubectl apply."""
    schema = schemas.resolve(schema)
    if "oneOf" in schema:
        return {"x-kubernetes-int-or-string": True}
    if schema.get("title", "").endswith("ObjectMeta"):
        return _structural(schemas.TEMPLATE_METADATA)
    kind = schema.get("type", "object")
    result: Json = {"type": kind if isinstance(kind, str) else kind[0]}
    if schema.get("format") in ("int32", "int64"):
        result["format"] = schema["format"]
    if schema.get("required"):
        result["required"] = list(schema["required"])
    if "properties" in schema:
        result["properties"] = {k: _structural(v, k) for k, v in schema["properties"].items()}
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            result[key] = _structural(schema[key])
    if field == "env":
        result |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}
    return result
