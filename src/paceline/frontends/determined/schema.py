"""The keys of a Determined experiment config."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from paceline.common.determined import storage_escape
from paceline.errors import did_you_mean
from paceline.job.names import IMAGE_NAME
from paceline.job.plan import DEFAULT_MAX_RESTARTS
from paceline.kubeflow.patch import check_shape


def _length_in(*units: str) -> Any:
    def check(value: Any) -> dict[str, Any]:
        if type(value) is int:
            value = {"batches": value}
        if not isinstance(value, dict) or len(value) != 1:
            raise ValueError(f"must have one of {', '.join(units)}, as in {{batches: 100}}.")
        ((unit, count),) = value.items()
        if unit not in units:
            guess = did_you_mean(str(unit), units) or f" Use one of {', '.join(units)}."
            raise ValueError(f"has the unknown unit '{unit}'.{guess}")
        is_number = type(count) in (int, float) and 0 <= count < 2**62
        if not is_number or (unit != "minutes" and count != int(count)):
            raise ValueError(f"has {unit}: {count!r}. Give a whole number from 0, unquoted.")
        return {unit: count if unit == "minutes" else int(count)}

    return BeforeValidator(check)


def _variables(value: Any) -> Any:
    for entries in value.values() if isinstance(value, dict) else [value]:
        for entry in entries if isinstance(entries, list) else [None] if entries else []:
            if not isinstance(entry, str) or not entry.partition("=")[0] or "\0" in entry:
                raise ValueError("must be a list of NAME=value.")
    return value


def _command(value: Any) -> Any:
    if isinstance(value, list) and value and not any(isinstance(v, dict | list) for v in value):
        return [str(word) for word in value]
    if not isinstance(value, str) or not value.strip():
        raise ValueError("must be a command such as `python3 train.py`, or module:TrialClass.")
    return value


def _bytes(value: Any) -> Any:
    """Parse a size. Units are binary, whether the text says 4G, 4gb or 4GiB."""
    if not isinstance(value, str):
        return value
    if not (size := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([kmgtp]?)i?b?", value.lower())):
        raise ValueError(f"is '{value}'. Give a size such as 4G.")
    return int(float(size[1]) * 1024 ** ("kmgtp".find(size[2]) + 1 if size[2] else 0))


def _image(value: Any) -> Any:
    names = value.values() if isinstance(value, dict) else [value]
    if not all(name is None or re.fullmatch(IMAGE_NAME, str(name)) for name in names):
        raise ValueError("must be the name of an image, or map cpu and cuda to such names.")
    return value


def _pod(pod: dict[str, Any] | None) -> dict[str, Any] | None:
    parts = {key: part for key, part in (pod or {}).items() if key in ("metadata", "spec") and part}
    check_shape(parts)
    return pod


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(f"is '{path}'. Give an absolute path.")
    return path


_AbsolutePath = Annotated[str, AfterValidator(_absolute)]
_Rungs = Annotated[int, Field(ge=1, le=64)]
_UNITS = ("batches", "epochs", "records")
Length = Annotated[dict[str, Any], _length_in(*_UNITS)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}


class Searcher(Section):
    name: Literal["single", "random", "grid", "adaptive_asha", "async_halving"]
    metric: str | None = None
    smaller_is_better: bool = True
    max_length: Length | None = None
    source_checkpoint_uuid: str | None = None
    source_trial_id: str | int | None = None
    max_trials: int | None = Field(default=None, ge=1)
    max_concurrent_trials: int = Field(default=16, ge=0)
    max_time: int | None = Field(default=None, ge=1, lt=2**62)
    time_metric: str | None = None
    divisor: float = Field(default=4, gt=1, le=1000)
    max_rungs: _Rungs = 5
    num_rungs: _Rungs | None = None
    bracket_rungs: list[_Rungs] = Field(default_factory=list, max_length=64)
    mode: Literal["aggressive", "standard", "conservative"] = "standard"
    stop_once: Any = None

    @model_validator(mode="after")
    def _can_rank(self) -> "Searcher":
        if self.name != "single" and not self.metric:
            raise ValueError("needs a metric to rank its trials by. Add, say, metric: val_loss.")
        return self


class BindMountSection(Section):
    host_path: _AbsolutePath
    container_path: str
    read_only: bool = False
    propagation: str | None = None


class Resources(Section):
    slots_per_trial: int = Field(default=1, ge=0)
    shm_size: Annotated[int | None, BeforeValidator(_bytes)] = None
    max_slots: int | None = Field(default=None, ge=0)
    is_single_node: bool | None = None
    slots: Any = None
    resource_pool: Any = None
    priority: Any = None
    weight: Any = None
    devices: Any = None
    native_parallel: Any = None
    agent_label: Any = None


class Storage(Section):
    save_trial_best: int = Field(default=1, ge=0)
    save_trial_latest: int = Field(default=1, ge=0)
    save_experiment_best: int = Field(default=0, ge=0)
    type: Literal["shared_fs", "directory", "s3", "gcs", "azure"] | None = None
    host_path: _AbsolutePath | None = None
    storage_path: str | None = None
    container_path: str | None = None
    checkpoint_path: Any = None
    tensorboard_path: Any = None
    propagation: Any = None
    bucket: str | None = None
    prefix: str | None = None
    endpoint_url: str | None = None
    access_key: str | None = None
    secret_key: str | None = None
    container: Any = None
    connection_string: Any = None
    account_url: Any = None
    credential: Any = None

    @model_validator(mode="after")
    def _has_its_place(self) -> "Storage":
        needs = {
            "shared_fs": "host_path",
            "directory": "container_path",
            "s3": "bucket",
            "gcs": "bucket",
        }
        if (key := needs.get(self.type or "")) and not getattr(self, key):
            raise ValueError(f"is of type {self.type}, and needs {key}.")
        if escape := storage_escape(self.host_path, self.storage_path, self.prefix):
            raise ValueError(escape)
        return self


class Environment(Section):
    environment_variables: Annotated[Any, BeforeValidator(_variables)] = Field(default_factory=list)
    image: Annotated[object, BeforeValidator(_image)] = None
    pod_spec: Annotated[dict[str, Any] | None, AfterValidator(_pod)] = None
    force_pull_image: bool = False
    registry_auth: Any = None
    add_capabilities: list[str] | None = None
    drop_capabilities: list[str] | None = None
    proxy_ports: Any = None
    ports: Any = None


class Reproducibility(Section):
    experiment_seed: int | None = Field(default=None, ge=0, lt=2**32)


class Optimizations(Section):
    aggregation_frequency: int = Field(default=1, ge=1)
    average_aggregated_gradients: bool = True
    average_training_metrics: Any = None
    gradient_compression: Any = None
    grad_updates_size_file: Any = None
    tensor_fusion_threshold: Any = None
    tensor_fusion_cycle_time: Any = None
    auto_tune_tensor_fusion: Any = None
    mixed_precision: Any = None


class ExperimentConfig(Section):
    entrypoint: Annotated[Any, BeforeValidator(_command)]
    searcher: Searcher = Searcher(name="single")
    name: str | None = None
    description: str | None = None
    labels: Any = None
    workspace: Any = None
    project: Any = None
    debug: Any = None
    data: dict[Any, Any] = Field(default_factory=dict)
    hyperparameters: dict[str, Any] = Field(default_factory=dict)
    resources: Resources = Resources()
    max_restarts: int = Field(default=DEFAULT_MAX_RESTARTS, ge=0)
    preemption_timeout: int = Field(default=3600, ge=0)
    min_validation_period: Length = {"batches": 0}
    min_checkpoint_period: Annotated[dict[str, Any], _length_in(*_UNITS, "minutes")] = {
        "batches": 0
    }
    scheduling_unit: int = Field(default=100, ge=1)
    checkpoint_policy: Literal["best", "all", "none"] = "best"
    perform_initial_validation: bool = False
    checkpoint_storage: Storage = Storage()
    environment: Environment = Environment()
    reproducibility: Reproducibility = Reproducibility()
    optimizations: Optimizations = Optimizations()
    records_per_epoch: Any = None
    bind_mounts: list[BindMountSection] = Field(default_factory=list)
    profiling: Any = None
    log_policies: Any = None
    retention_policy: Any = None
    integrations: Any = None
    slurm: Any = None
    pbs: Any = None
    security: Any = None
    tensorboard_storage: Any = None
    data_layer: Any = None
    internal: Any = None

    def keys_without_effect(self, *also: str) -> list[str]:
        """Return the keys that are set but only tolerated: untyped fields that default to None."""
        used, defaults = _SEARCHERS_KEYS[self.searcher.name], Searcher.model_fields
        unused = {key for keys in _SEARCHERS_KEYS.values() for key in keys} - set(used)
        also += tuple(
            f"searcher.{k}" for k in unused if getattr(self.searcher, k) != defaults[k].default
        )
        also += ("resources.max_slots",) * (self.searcher.name == "single")
        sections = {f"{name}.": value for name, value in self if isinstance(value, Section)}
        return [
            prefix + key
            for prefix, section in {"": self, **sections}.items()
            for key, field in type(section).model_fields.items()
            for value in [getattr(section, key)]
            if (prefix + key in also and value)
            or (field.annotation is Any and field.default is None and value is not None)
            if key not in _DESCRIPTIVE
        ]


_SEARCHERS_KEYS = {
    "single": (),
    "grid": ("max_concurrent_trials",),
    "random": ("max_concurrent_trials", "max_trials"),
    "async_halving": ("max_concurrent_trials", "max_trials", "divisor", "num_rungs"),
    "adaptive_asha": (
        "max_concurrent_trials",
        "max_trials",
        "divisor",
        "max_rungs",
        "mode",
        "bracket_rungs",
    ),
}
_DESCRIPTIVE = ("labels", "workspace", "project", "debug")
CONTAINER_KEYS = (
    "resources.shm_size",
    "resources.is_single_node",
    "environment.image",
    "environment.pod_spec",
    "environment.force_pull_image",
    "environment.add_capabilities",
    "environment.drop_capabilities",
)
