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
