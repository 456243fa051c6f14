"""Validate a patch for a pod template, and merge it as `kubectl patch` would."""

from typing import Any

from pydantic import ValidationError

from paceline.common.redaction import looks_secret
from paceline.common.yaml_file import dotted
from paceline.kubeflow.model import PodSpec, PodTemplate
from paceline.kubeflow.names import MAIN_CONTAINER

_MERGE_KEYS = {
    **dict.fromkeys(("containers", "initContainers", "env", "volumes", "imagePullSecrets"), "name"),
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}


def patched(original: Any, patch: Any, field: str = "") -> Any:
    """Return a patched copy. Mappings merge, null removes, and lists merge by `_MERGE_KEYS`."""
    if isinstance(patch, dict):
        base = original if isinstance(original, dict) else {}
        merged = {**base, **{k: patched(base.get(k), v, k) for k, v in patch.items()}}
        return {key: value for key, value in merged.items() if value is not None}
    key = _MERGE_KEYS.get(field)
    if key is None or not isinstance(patch, list) or not all(isinstance(i, dict) for i in patch):
        return patch
    items = {item.get(key): item for item in original or ()}
    for item in patch:
        name = item.get(key, MAIN_CONTAINER if field == "containers" else None)
        if field in ("env", "volumes"):  # an entry has only one source, so replace it
            items.pop(name, None)
        items[name] = patched(items.get(name), item)
    return list(items.values())


def check_shape(patch: dict[str, Any]) -> PodSpec:
    """Return the pod spec that the patch gives.

    Raises ValueError with a message that is meant to follow the setting's name.
    """
    if unknown := sorted(patch.keys() - {"metadata", "spec"}):
        raise ValueError(f"has '{unknown[0]}'. Give a pod template: only metadata and spec.")
    try:
        bare = {"spec": {"containers": [{"name": MAIN_CONTAINER}]}}
        spec = PodTemplate.model_validate(patched(bare, patch)).spec
    except ValidationError as error:
        fault = error.errors()[0]
        raise ValueError(f"is wrong at {dotted(fault['loc'])}: {fault['msg'].lower()}.") from None
    except TypeError:
        raise ValueError("has a name that is not text. Put it in quotes.") from None
    if all(container.name != MAIN_CONTAINER for container in spec.containers):
        raise ValueError(f"removes the container {MAIN_CONTAINER}. Keep it.")
    return spec


def check_patch(patch: dict[str, Any]) -> dict[str, Any]:
    """Check the shape, and refuse a secret, since the patch is stored with the run."""
    spec = check_shape(patch)
    for entry in (e for each in (*spec.init_containers, *spec.containers) for e in each.env):
        if entry.value and looks_secret(entry.name, entry.value):
            raise ValueError(
                f"sets {entry.name}, which would be stored. Use --secret {entry.name}."
            )
    return patch
