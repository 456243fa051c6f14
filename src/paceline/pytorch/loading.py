"""Build a trained trial from a checkpoint, for inference."""

import contextlib
import importlib
import os
import sys
import sysconfig
from pathlib import Path
from typing import Any, TypeVar

import torch

from paceline.common.determined import enable_alias
from paceline.common.python_code import import_from_path, project_root
from paceline.common.records import dump_json, jsonable, load_json
from paceline.common.redaction import without_secrets
from paceline.errors import FormatError, InvalidValue
from paceline.job.plan import PAYLOAD_FOLDER
from paceline.pytorch.context import PyTorchTrialContext
from paceline.pytorch.settings import TrialSettings
from paceline.pytorch.startup import refusing_to_train
from paceline.pytorch.trial import PyTorchTrial
from paceline.store.determined_layout import LOAD_DATA_FILE, METADATA_FILE
from paceline.store.folder import Folder
from paceline.training import sharding
from paceline.training.checkpoint import files, sharded
from paceline.training.checkpoint.portable import thaw
from paceline.training.checkpoint.resume import locate
from paceline.training.distributed import single_rank
from paceline.training.replica import Replica

M = TypeVar("M", bound=torch.nn.Module)

CODE_FOLDER = "code"
_MOST_CODE_BYTES = 8 * 2**20


class CheckpointLoadContext(PyTorchTrialContext):
    """A context of one rank on the CPU, whose `wrap_model` neither moves nor wraps."""

    def __init__(
        self, hparams: dict[str, Any] | None = None, exp_conf: dict[str, Any] | None = None
    ) -> None:
        super().__init__(hparams, exp_conf, Replica(single_rank(), torch.device("cpu")))

    def wrap_model(self, model: M, **options: Any) -> M:
        sharding.materialize(model)
        self.models.append(model)
        return model


def load_trial_from_checkpoint_path(
    path: str | os.PathLike[str],
    trial_class: type[PyTorchTrial] | None = None,
    trial_kwargs: dict[str, Any] | None = None,
    torch_load_kwargs: dict[str, Any] | None = None,
    **more_torch_load_kwargs: Any,
) -> Any:
    """Return the trial with its weights. Without `trial_class`, the checkpoint's code is run."""
    folder = locate(os.fspath(path))
    load_data = _load_data(folder)
    context = CheckpointLoadContext(load_data.get("hparams"), load_data.get("experiment_config"))
    if trial_class is not None:
        trial = trial_class(context, **(trial_kwargs or {}))
    else:
        code = Path(folder.path, CODE_FOLDER)
        module, name = _class_in(code, load_data.get("trial_cls_spec") or "")
        enable_alias()
        with import_from_path(code), refusing_to_train():
            trial = getattr(importlib.import_module(module), name)(context, **(trial_kwargs or {}))
    where = f"{folder}/{files.state_file(folder)}"
    options = {**(torch_load_kwargs or {}), **more_torch_load_kwargs}
    state = files.load_tensors(folder.read(files.state_file(folder)) or b"", where, **options)
    weights = sharded.joined(thaw(state.get("models_state_dict", [])), folder)
    if len(weights) != len(context.models):
        raise FormatError(
            f"{where} holds {len(weights)} models, and {type(trial).__name__} wraps "
            f"{len(context.models)}. Pass the trial_class that wrote it."
        )
    for model, saved in zip(context.models, weights, strict=True):
        files.load_weights(model, saved, where)
    return trial


def _load_data(folder: Folder) -> dict[str, Any]:
    """Read the trial's description. Determined up to 0.17.6 stored it in metadata.json."""
    name = LOAD_DATA_FILE if folder.size(LOAD_DATA_FILE) else METADATA_FILE
    try:
        data = dict(load_json(folder.read(name) or b"{}"))
    except (ValueError, TypeError) as error:
        raise FormatError(f"{folder}/{name} is not a JSON object: {error}") from None
    return {"trial_cls_spec": str((data.get("experiment_config") or {}).get("entrypoint")), **data}


def _class_in(code: Path, spec: str) -> tuple[str, str]:
    module, _, name = spec.partition(":")
    base = code.joinpath(*module.split("."))
    if not (Path(f"{base}.py").is_file() or base.is_dir()) or not name.isidentifier():
        raise InvalidValue(f"{code} does not hold the trial's class '{spec}'. Pass trial_class=.")
    return module, name


def describe_trial(trial: object | None, settings: TrialSettings) -> dict[str, bytes]:
    """Return the files that describe the trial in a checkpoint: settings and imported code."""
    if settings.distributed.rank:
        return {}
    module_name = type(trial).__module__ if trial else "__main__"
    source = getattr(sys.modules.get(module_name), "__file__", None)
    files: dict[str, bytes] = {}
    if source:
        path = Path(source).resolve()
        if module_name == "__main__":
            spec = sys.modules[module_name].__spec__
            module_name = spec.name if spec else path.stem
        depth = module_name.count(".") + (path.name == "__init__.py")
        files = _imported_files(path.parents[min(depth, len(path.parents) - 1)], path)
    load_data = {
        "trial_type": "PyTorchTrial",
        "experiment_config": without_secrets(settings._exp_conf),
        "hparams": settings._hparams,
        "trial_cls_spec": f"{module_name}:{type(trial).__qualname__}" if trial else None,
        "is_trainer": True,
    }
    return {**files, LOAD_DATA_FILE: dump_json(jsonable(load_data), indent=2).encode()}


def _is_left_out(root: Path, path: Path) -> bool:
    """Apply the project's ignore rules, except in a pod, whose files have passed them."""
    if Path(PAYLOAD_FOLDER).exists():
        return False
    project = importlib.import_module("paceline.store.project")
    return bool(project.is_left_out(project_root(root), path))


def _imported_files(root: Path, main: Path) -> dict[str, bytes]:
    installed = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib")]
    installed.append(Path(__file__).resolve().parents[1])
    skipped = (f"{sys.base_prefix}/lib", *(f"{folder}/" for folder in installed))
    files: dict[str, bytes] = {}
    size = 0
    for module in list(sys.modules.values()):
        name = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(name, str) or not name.endswith(".py") or "-packages" in name:
            continue
        if name.startswith(skipped) or not name.startswith("/"):
            continue
        path = Path(name).resolve()
        is_own = path.is_relative_to(root) and not any(map(path.is_relative_to, installed))
        if is_own and (path == main or not _is_left_out(root, path)):
            with contextlib.suppress(OSError):
                size += path.stat().st_size
                if size <= _MOST_CODE_BYTES:
                    files[f"{CODE_FOLDER}/{path.relative_to(root).as_posix()}"] = path.read_bytes()
    return files
