"""What an experiment config asks of its nodes, and where its checkpoints should end up."""

import copy
import posixpath
import re
from typing import Any

from paceline.common.records import Json
from paceline.common.redaction import with_data_secrets
from paceline.frontends.determined.entrypoint import parse_entrypoint
from paceline.frontends.determined.schema import CONTAINER_KEYS, ExperimentConfig
from paceline.job.plan import STORAGE_KEY_VARIABLES, Final
from paceline.job.spec import BindMount, Requirements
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


def requirements_of(config: ExperimentConfig, has_gpus: bool) -> Requirements:
    environment, storage, pod = config.environment, config.checkpoint_storage, _pod_spec(config)
    main = _main_of(pod)  # its literal variables travel as `variables_of`
    main["env"] = [entry for entry in main.get("env") or () if "value" not in entry]
    image = _for_device(environment.image, has_gpus) or None
    capabilities = {"add": environment.add_capabilities, "drop": environment.drop_capabilities}
    return Requirements(
        slots=config.resources.slots_per_trial,
        has_rank_per_slot=parse_entrypoint(config.entrypoint).per_slot,
        is_single_node=bool(config.resources.is_single_node),
        bind_mounts=[
            BindMount(each.host_path, each.container_path, each.read_only, each.propagation)
            for each in config.bind_mounts
        ],
        checkpoint_folder=storage.host_path if storage.type == "shared_fs" else None,
        image=image,
        # All of Determined's own images have a torch that is too old.
        is_image_outdated=bool(image and re.search(r"(^|/)determinedai/", image)),
        always_pull_image=environment.force_pull_image,
        shm_bytes=config.resources.shm_size,
        capabilities={key: names for key, names in capabilities.items() if names},
        pod_patch=pod,
        unused_keys=config.keys_without_effect(),
        unused_keys_without_container=config.keys_without_effect(*CONTAINER_KEYS),
    )


def final_of(config: ExperimentConfig) -> Final | None:
    """Return the retention for the end. None leaves a single trial the usual checkpoints."""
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
