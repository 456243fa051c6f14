"""The options of `--on k8s`, and what they add to a pod template."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from paceline.backends.settings import YAML_FILE, BackendSettings, as_list
from paceline.common.records import Json
from paceline.common.redaction import looks_secret
from paceline.job.names import IMAGE_NAME
from paceline.job.options import Flag
from paceline.job.plan import (
    CLAIM_SCHEME,
)
from paceline.kubeflow.names import MAIN_CONTAINER
from paceline.kubeflow.patch import check_patch, patched
from paceline.kubeflow.quantity import parse_quantity

_NAME = r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?"
_LABEL_KEY = r"([-a-z0-9.]+/)?[A-Za-z0-9]([-\w.]*[A-Za-z0-9])?"
_FOLDERS = r"(/(?!\.\.?(/|$))[-\w.+=@]+)*/?"
TOLERATION = re.compile(
    rf"(?P<key>{_LABEL_KEY})(=(?P<value>[-\w.]*))?"
    r"(:(?P<effect>NoSchedule|PreferNoSchedule|NoExecute))?"
)
CLAIM = re.compile(rf"(?P<name>{_NAME}):(?P<path>/[^:]+)(?P<read_only>:ro)?")


_HARDENED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}

DEFAULT_IMAGE = "pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime"
DISK = "ephemeral-storage"


def _shaped(pattern: str, example: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            shown = re.sub(r"//[^/]*@", "//", text)  # without a password
            raise ValueError(f"is '{shown}'. Give {example}.")
        return text

    return AfterValidator(check)


def _quantity(example: str, least: float) -> BeforeValidator:
    def check(value: object) -> str:
        if (parse_quantity(value) or 0) < least:
            raise ValueError(f"is '{value}'. Give a quantity such as {example}.")
        return str(value)

    return BeforeValidator(check)


def _requirement(text: str) -> str:
    if looks_secret("", text):
        raise ValueError("holds a password, which would be stored. Use --secret PIP_INDEX_URL.")
    if not text.strip() or text.startswith("-"):
        raise ValueError(f"is '{text}'. Give a package, a wheel or a requirements.txt.")
    return text


def _as_pairs(value: object) -> object:
    entries = as_list(value)
    if not isinstance(entries, list | tuple):
        return value
    if not all(isinstance(entry, str) and "=" in entry for entry in entries):
        raise ValueError("needs a label and its value. Write KEY=VALUE.")
    return dict(entry.split("=", 1) for entry in entries)


_Name = Annotated[str, _shaped(_NAME, "a name of small letters, digits and dashes")]
_Image = Annotated[str, _shaped(IMAGE_NAME, "a name such as registry.example.com/team/app:1")]
_Bytes = Annotated[str, _quantity("16Gi", 2**20)]
_Cores = Annotated[str, _quantity("4 or 500m", 0.001)]
_Many = BeforeValidator(as_list)
_Store = _shaped(
    rf"({CLAIM_SCHEME}{_NAME}|s3://[-\w.]+){_FOLDERS}", "claim://NAME or s3://BUCKET/FOLDER"
)


class Settings(BackendSettings):
    context: Annotated[
        str | None, Flag(str, "--context", "C", "The kubeconfig's context. [default: its current]")
    ] = None
    namespace: Annotated[
        _Name | None, Flag(str, "--namespace -n", "NAME", "[default: the context's]")
    ] = None
    store: Annotated[str, _Store] | None = None
    image: Annotated[
        _Image | None,
        Flag(str, "--image", "IMAGE", "Any with Python and torch. [default: PyTorch's own]"),
    ] = None
    registry: Annotated[
        _Image | None,
        Flag(str, "--registry", "PREFIX", "Put before every image, for an air-gapped site."),
    ] = None
    pull_secret: Annotated[
        _Name | None, Flag(str, "--pull-secret", "SECRET", "For a private registry.")
    ] = None
    pip: Annotated[
        list[Annotated[str, AfterValidator(_requirement)]],
        _Many,
        Flag(list, "--pip", "PACKAGE", "Install it, or a requirements.txt, in each pod."),
    ] = []
    gpus: Annotated[
        int | None, Field(ge=0, le=1024), Flag(int, "--gpus", "N", "For each node.")
    ] = None
    gpu_resource: Annotated[str, _shaped(_LABEL_KEY, "one like amd.com/gpu")] = "nvidia.com/gpu"
    cpu: Annotated[_Cores | None, Flag(str, "--cpu", "N", "For each node.")] = None
    memory: Annotated[
        _Bytes | None, Flag(str, "--memory", "SIZE", "For each node, such as 16Gi.")
    ] = None
    disk: Annotated[
        _Bytes | None,
        Flag(str, "--disk", "SIZE", "Of the node's disk, for each pod. [default: what it stages]"),
    ] = None
    claims: Annotated[
        list[Annotated[str, _shaped(CLAIM.pattern, "NAME:/PATH[:ro]")]],
        _Many,
        Flag(list, "--claim", "NAME:/PATH[:ro]", "Mount a persistent volume claim (PVC)."),
    ] = []
    cluster_secrets: Annotated[
        list[_Name],
        _Many,
        Flag(list, "--cluster-secret", "SECRET", "Its keys become environment variables."),
    ] = []
    node_selector: Annotated[
        dict[str, str],
        BeforeValidator(_as_pairs),
        Flag(list, "--node-selector", "K=V", "Only nodes with this label."),
    ] = {}
    tolerations: Annotated[
        list[Annotated[str, _shaped(TOLERATION.pattern, "KEY[=VALUE][:NoSchedule]")]],
        _Many,
        Flag(list, "--toleration", "K[=V][:EFFECT]", "Also nodes with this taint."),
    ] = []
    queue: Annotated[_Name | None, Flag(str, "--queue", "NAME", "Wait in this queue of Kueue.")] = (
        None
    )
    service_account: Annotated[
        _Name | None, Flag(str, "--service-account", "NAME", "For the pods.")
    ] = None
    user: Annotated[
        int | None,
        Field(ge=0, lt=2**31),
        Flag(int, "--user", "UID", "Run as this user. [default: the image's]"),
    ] = None
    pod_patch: Annotated[
        dict[str, Any],
        AfterValidator(check_patch),
        YAML_FILE,
        Flag(str, "--pod-patch", "FILE", "YAML to merge into the pod template."),
    ] = {}
    form: Annotated[
        Literal["auto", "pytorchjob", "job"],
        Flag(str, "--form", "FORM", "pytorchjob or job. [default: what the cluster serves]"),
    ] = "auto"
    storage_class: _Name | None = None
    storage_size: _Bytes = "50Gi"
    helper_image: _Image | None = None
    forward_credentials: Annotated[
        bool | None,
        Flag(bool, "--forward-credentials", None, "Send your S3 keys even if they expire."),
    ] = None

    @property
    def claim(self) -> tuple[str, str] | None:
        """The name of the store's PVC and the folder in it, if the store is on one."""
        if not (self.store or "").startswith(CLAIM_SCHEME):
            return None
        name, _, folder = (self.store or "").removeprefix(CLAIM_SCHEME).partition("/")
        return name, folder.strip("/")


def with_settings(template: Json, settings: Settings, main: str) -> Json:
    """Apply the settings to a pod template. `main` names the container that trains."""
    resources = {"cpu": settings.cpu, "memory": settings.memory, DISK: settings.disk}
    limits = {**resources, settings.gpu_resource: settings.gpus and str(settings.gpus)}
    amounts: Json = {name: value for name, value in limits.items() if value}
    claims = {f"claim-{i}": CLAIM.fullmatch(text) for i, text in enumerate(settings.claims)}
    mounted = {name: claim for name, claim in claims.items() if claim}
    own = next(each for each in template["spec"]["containers"] if each["name"] == main)
    if settings.gpus == 0 and own.get("resources"):
        amounts[settings.gpu_resource] = None  # which removes a manifest's
    container = {
        "name": main,
        "image": settings.image,
        "resources": {"limits": amounts, "requests": amounts} if amounts else None,
        "envFrom": [
            *own.get("envFrom", ()),
            *({"secretRef": {"name": name}} for name in settings.cluster_secrets),
        ],
        "volumeMounts": [
            {"name": name, "mountPath": claim["path"], "readOnly": bool(claim["read_only"])}
            for name, claim in mounted.items()
        ],
    }
    volumes = [
        {"name": name, "persistentVolumeClaim": {"claimName": claim["name"]}}
        for name, claim in mounted.items()
    ]
    spec = _without_empty({"containers": [_without_empty(container)], "volumes": volumes})
    template = with_placement(patched(template, {"spec": spec}), settings)
    return with_registry(patched(template, _aimed_at(settings.pod_patch, main)), settings.registry)


def pod_resources(settings: Settings) -> Json:
    """Return the `resources` that the settings give the main container."""
    bare = {"spec": {"containers": [{"name": MAIN_CONTAINER}]}}
    main = with_settings(bare, settings, MAIN_CONTAINER)["spec"]["containers"][0]
    return dict(main.get("resources", {}))


def with_placement(template: Json, settings: Settings) -> Json:
    """Add what every pod of ours needs in order to be admitted and scheduled."""
    spec = {
        "nodeSelector": settings.node_selector,
        "tolerations": [
            *template["spec"].get("tolerations", ()),
            *map(_toleration, settings.tolerations),
        ],
        "imagePullSecrets": settings.pull_secret and [{"name": settings.pull_secret}],
        "serviceAccountName": settings.service_account,
    }
    if settings.user is not None:
        identity: Json = {"runAsUser": settings.user, "runAsGroup": settings.user}
        if settings.user:  # all that the Pod Security level `restricted` asks for
            identity |= {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
            for key in ("initContainers", "containers"):
                names = (each["name"] for each in template["spec"].get(key, ()))
                spec[key] = [{"name": name, "securityContext": _HARDENED} for name in names]
        spec["securityContext"] = identity
    result: Json = patched(template, {"spec": _without_empty(spec)})
    return result


def with_registry(template: Json, registry: str | None) -> Json:
    prefix, spec = f"{(registry or '').rstrip('/')}/", dict(template["spec"])
    for key in spec.keys() & {"initContainers", "containers"} if registry else ():
        spec[key] = [
            {**each, "image": prefix + each.get("image", "").removeprefix(prefix)}
            for each in spec[key]
        ]
    return {**template, "spec": spec}


def _aimed_at(patch: Json, main: str) -> Json:
    """A container without a name is the main one."""
    containers = patch.get("spec", {}).get("containers")
    named = [{"name": main, **each} for each in containers or ()]
    return {**patch, "spec": {**patch["spec"], "containers": named}} if named else patch


def _toleration(text: str) -> Json:
    match = TOLERATION.fullmatch(text)
    assert match is not None
    operator = "Exists" if match["value"] is None else "Equal"
    return _without_empty({**match.groupdict(), "operator": operator})


def _without_empty(part: Json) -> Json:
    return {key: value for key, value in part.items() if value}
