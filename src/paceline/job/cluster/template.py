"""What the settings add to a pod template: of a composed job, a manifest's or a helper's."""

from typing import Any

from paceline.job.cluster.pod_patch import patched
from paceline.job.cluster.settings import CLAIM, TOLERATION, Settings

Json = dict[str, Any]

_HARDENED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def with_settings(template: Json, settings: Settings, main: str) -> Json:
    """`main` names the container that trains."""
    resources = {"cpu": settings.cpu, "memory": settings.memory}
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


def with_placement(template: Json, settings: Settings) -> Json:
    """What every pod of ours needs in order to be admitted and scheduled."""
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
