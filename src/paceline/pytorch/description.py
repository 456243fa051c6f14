"""What a checkpoint needs for its trial to be built again: hyperparameters and source files."""

import contextlib
import importlib
import sys
import sysconfig
from pathlib import Path

from paceline.common.python_code import project_root
from paceline.common.records import dump_json, jsonable
from paceline.common.redaction import without_secrets
from paceline.job.plan import PAYLOAD_FOLDER
from paceline.pytorch.settings import TrialSettings
from paceline.training.checkpoint.files import LOAD_DATA_FILE

CODE_FOLDER = "code"
_MOST_CODE_BYTES = 8 * 2**20


def describe_trial(trial: object | None, settings: TrialSettings) -> dict[str, bytes]:
    """File names and contents. Only imported modules count as code, never data."""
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
    """A pod lacks the rule's libraries, and has only the files that the rule has let through."""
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
