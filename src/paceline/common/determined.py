"""What Determined's users rely on: `import determined`, and the methods of a trial."""

import os
import posixpath
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NoReturn

from paceline.common.process import python_path

ALIAS_FOLDER = str(Path(__file__).parents[1] / "compat" / "alias")

REQUIRED_METHODS = {
    "train_batch": "(self, batch, epoch_idx, batch_idx)",
    "build_training_data_loader": "(self)",
    "build_validation_data_loader": "(self)",
}
EVALUATE_METHODS = ("evaluate_batch", "evaluate_full_dataset")


def python_path_with_alias(environment: Mapping[str, str]) -> str:
    return os.pathsep.join(
        [ALIAS_FOLDER, *(p for p in python_path(environment) if p != ALIAS_FOLDER)]
    )


def enable_alias() -> None:
    """Make `import determined` work in this process. An installed Determined comes first."""
    if ALIAS_FOLDER not in sys.path:
        sys.path.append(ALIAS_FOLDER)


def path_with_this_python(environment: Mapping[str, str]) -> str:
    """Return a PATH on which `python` and `torchrun` are the ones that have paceline."""
    own = str(Path(sys.executable).parent)
    others = environment.get("PATH", os.defpath).split(os.pathsep)
    return os.pathsep.join([own, *(folder for folder in others if folder != own)])


def reject(error: Exception) -> NoReturn:
    """Exit like a trial that has raised InvalidHP."""
    print(f"paceline: the trial rejected its hyperparameters: {error}", file=sys.stderr)
    raise SystemExit(0) from error


def missing_methods(class_name: str, defined: Collection[str]) -> str | None:
    """Say which required methods are absent, and how to add them."""
    missing = [name for name in REQUIRED_METHODS if name not in defined]
    if not missing:
        return None
    additions = " and ".join(f"`def {name}{REQUIRED_METHODS[name]}`" for name in missing)
    return f"the trial {class_name} has no {' and no '.join(missing)}. Add {additions}."


def evaluation_problem(class_name: str, defined: Collection[str]) -> str | None:
    count = sum(name in defined for name in EVALUATE_METHODS)
    if count == 0:
        return (
            f"the trial {class_name} has no way to validate. Add `def evaluate_batch(self, batch)`"
            " or `def evaluate_full_dataset(self, data_loader)`."
        )
    if count == 2:
        return (
            f"the trial {class_name} has both evaluate_batch and evaluate_full_dataset. "
            "Remove one of them."
        )
    return None


def batch_size_problem(global_batch_size: object, ranks: int) -> str | None:
    what = f"the hyperparameter global_batch_size is {global_batch_size!r}"
    if global_batch_size is None:
        return None
    if isinstance(global_batch_size, bool) or not isinstance(global_batch_size, int):
        return f"{what}. Make it a whole number."
    if global_batch_size < ranks:
        return f"{what}, too few rows for {ranks} ranks. Raise it, or use fewer ranks."
    return None


def storage_escape(root: str | None, storage_path: str | None, prefix: str | None) -> str | None:
    """If `checkpoint_storage` leads outside its root, return the rest of a sentence saying so."""
    if root and storage_path:
        inside = posixpath.normpath(posixpath.join(root, storage_path))
        if not f"{inside}/".startswith(f"{posixpath.normpath(root).rstrip('/')}/"):
            return f"has the storage_path '{storage_path}', which leads outside {root}. Fix that."
    if prefix and ".." in prefix.split("/"):
        return f"has the prefix '{prefix}', which leads outside its folder. Remove the '..'."
    return None
