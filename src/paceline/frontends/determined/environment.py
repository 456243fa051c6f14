"""What an experiment config asks of its pods, and where its checkpoints should end up."""

import copy
import posixpath
import re
from typing import Any

from paceline.common.records import Json
from paceline.common.redaction import with_data_secrets
from paceline.frontends.determined.schema import ExperimentConfig
from paceline.job.plan import STORAGE_KEY_VARIABLES, Final
from paceline.kubeflow.names import MAIN_CONTAINER

_THEIR_CONTAINER = "determined-container"


def variables_of(config: ExperimentConfig, has_gpus: bool) -> dict[str, str]:
    entries = _for_device(config.environment.environment_variables, has_gpus) or []
    written = (e for e in _main_of(_pod_spec(config)).get("env") or () if "value" in e)
    keys = (config.checkpoint_storage.access_key, config.checkpoint_storage.secret_key)
    in_data: dict[str, str] = {}
    with_data_secrets(config.data, in_data.setdefault)
    return {
        **in_data,
        **{str(entry.get("name")): str(entry["value"]) for entry in written},
        **dict(entry.partition("=")[::2] for entry in entries),
        **{name: key for name, key in zip(STORAGE_KEY_VARIABLES, keys, strict=True) if key},
    }


def image_of(config: ExperimentConfig, has_gpus: bool) -> str | None:
    return _for_device(config.environment.image, has_gpus) or None


def is_determineds(image: str) -> bool:
    """Those all have a torch that is too old."""
    return bool(re.search(r"(^|/)determinedai/", image))


def pod_patches(config: ExperimentConfig, workdir: str) -> list[Json]:
    """To merge into the pod template, in turn. Literal variables travel as `variables_of`."""
    environment, theirs = config.environment, _pod_spec(config)
    main = _main_of(theirs)
    main["env"] = [entry for entry in main.get("env") or () if "value" not in entry]
    mounts = [
        (
            each.host_path,
            posixpath.join(workdir, each.container_path),
            each.read_only,
            each.propagation,
        )
        for each in config.bind_mounts
    ]
    if config.checkpoint_storage.type == "shared_fs" and (
        own := config.checkpoint_storage.host_path
    ):
        mounts.append((own, own, False, None))
    volumes: list[Json] = [
        {"name": f"bind-{i}", "hostPath": {"path": mount[0]}} for i, mount in enumerate(mounts)
    ]
    container: Json = {
        "volumeMounts": [
            {"name": f"bind-{i}", "mountPath": path, "readOnly": read_only, **_propagation(shared)}
            for i, (_, path, read_only, shared) in enumerate(mounts)
        ]
    }
    if size := config.resources.shm_size:
        volumes.append({"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": str(size)}})
    if environment.force_pull_image:
        container["imagePullPolicy"] = "Always"
    changes = {"add": environment.add_capabilities, "drop": environment.drop_capabilities}
    if capabilities := {key: names for key, names in changes.items() if names}:
        container["securityContext"] = {"capabilities": capabilities}
    return [{"spec": {"containers": [container], "volumes": volumes}}, theirs]


def final_of(config: ExperimentConfig) -> Final | None:
    """A single trial whose config says nothing of it keeps what any run keeps."""
    storage = config.checkpoint_storage
    if config.searcher.name == "single" and not storage.model_fields_set:
        return None
    places = {
        "shared_fs": posixpath.join(storage.host_path or "", storage.storage_path or ""),
        "directory": storage.container_path,
        "s3": f"s3://{storage.bucket}/{storage.prefix or ''}",
        "gcs": f"gs://{storage.bucket}/{storage.prefix or ''}",
    }
    counts = (storage.save_trial_latest, storage.save_trial_best, storage.save_experiment_best)
    return Final(*counts, places.get(storage.type or ""), storage.endpoint_url)


def _for_device(value: Any, has_gpus: bool) -> Any:
    kinds = ("cuda", "gpu", "rocm", "cpu") if has_gpus else ("cpu",)
    return (
        next((value[k] for k in kinds if value.get(k)), None) if isinstance(value, dict) else value
    )


def _pod_spec(config: ExperimentConfig) -> Json:
    pod = copy.deepcopy(config.environment.pod_spec or {})
    spec = pod.get("spec") or {}
    containers = spec["containers"] = spec.get("containers") or []
    for container in (each for each in containers if each.get("name") == _THEIR_CONTAINER):
        container["name"] = MAIN_CONTAINER
    metadata = {
        k: v for k, v in (pod.get("metadata") or {}).items() if k in ("labels", "annotations")
    }
    return {"metadata": metadata, "spec": spec}


def _main_of(pod: Json) -> Json:
    return next(
        (each for each in pod["spec"]["containers"] if each.get("name") == MAIN_CONTAINER), {}
    )


def _propagation(given: str | None) -> Json:
    return (
        {"mountPropagation": "HostToContainer"}
        if (given or "").endswith(("slave", "shared"))
        else {}
    )
