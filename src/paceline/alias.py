"""Make `import determined` mean paceline for child processes, without installing that name."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

ALIAS_FOLDER = str(Path(__file__).parent / "compat" / "alias")


def python_path_with_alias(environment: Mapping[str, str]) -> str:
    others = environment.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join([ALIAS_FOLDER, *(p for p in others if p and p != ALIAS_FOLDER)])


def enable_alias() -> None:
    """For this process too, unless Determined itself is installed."""
    if ALIAS_FOLDER not in sys.path:
        sys.path.append(ALIAS_FOLDER)


def path_with_this_python(environment: Mapping[str, str]) -> str:
    """So that `python` and `torchrun` in a child mean the ones that have paceline."""
    own = str(Path(sys.executable).parent)
    others = environment.get("PATH", os.defpath).split(os.pathsep)
    return os.pathsep.join([own, *(folder for folder in others if folder != own)])
