"""The keys of a Determined experiment config."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from paceline.errors import did_you_mean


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
    metric: str
    smaller_is_better: bool = True
    max_length: Length | None = None
    source_checkpoint_uuid: Any = None
    source_trial_id: Any = None
    max_trials: Any = None
    max_concurrent_trials: Any = None
    max_time: Any = None
    time_metric: Any = None
    divisor: Any = None
    max_rungs: Any = None
    num_rungs: Any = None
    bracket_rungs: Any = None
    mode: Any = None
    stop_once: Any = None


class Resources(Section):
    slots_per_trial: int = Field(default=1, ge=0)
    shm_size: Any = None
    max_slots: Any = None
    resource_pool: Any = None
    priority: Any = None
    weight: Any = None
    is_single_node: Any = None
    devices: Any = None
    native_parallel: Any = None
    agent_label: Any = None


class Storage(Section):
    save_trial_best: int = Field(default=1, ge=0)
    save_trial_latest: int = Field(default=1, ge=0)
    save_experiment_best: int = Field(default=0, ge=0)
    type: Any = None
    host_path: Any = None
    storage_path: Any = None
    container_path: Any = None
    checkpoint_path: Any = None
    tensorboard_path: Any = None
    propagation: Any = None
    bucket: Any = None
    prefix: Any = None
    endpoint_url: Any = None
    access_key: Any = None
    secret_key: Any = None
    container: Any = None
    connection_string: Any = None
    account_url: Any = None
    credential: Any = None


class Environment(Section):
    environment_variables: Annotated[Any, BeforeValidator(_variables)] = Field(default_factory=list)
    image: Any = None
    pod_spec: Any = None
    force_pull_image: Any = None
    registry_auth: Any = None
    add_capabilities: Any = None
    drop_capabilities: Any = None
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
    searcher: Searcher
    name: str | None = None
    description: str | None = None
    labels: Any = None
    workspace: Any = None
    project: Any = None
    debug: Any = None
    data: dict[Any, Any] = Field(default_factory=dict)
    hyperparameters: dict[str, Any] = Field(default_factory=dict)
    resources: Resources = Resources()
    max_restarts: int = Field(default=5, ge=0)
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
    bind_mounts: Any = None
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

    def keys_without_effect(self) -> list[str]:
        """Those that are set, and only accepted: the untyped fields that default to None."""
        sections = {name: value for name, value in self if isinstance(value, Section)}
        return [
            f"{prefix}{key}"
            for prefix, section in {"": self, **{f"{k}.": v for k, v in sections.items()}}.items()
            for key, field in type(section).model_fields.items()
            if field.annotation is Any
            and field.default is None
            and key in section.model_fields_set
            and key not in _DESCRIPTIVE
        ]


_DESCRIPTIVE = ("labels", "workspace", "project", "debug")
