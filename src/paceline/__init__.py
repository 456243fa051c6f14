"""Run one PyTorch training job anywhere, and resume it exactly after any crash."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.client import Run, get_run, submit, verify
    from paceline.common.python_code import import_from_path
    from paceline.core.cluster_info import get_cluster_info
    from paceline.errors import InvalidHP

__version__ = "0.1.0"

LOG_FORMAT = "%(levelname)s: [%(process)s] %(name)s: %(message)s"

__all__ = [
    "LOG_FORMAT",
    "InvalidHP",
    "Run",
    "__version__",
    "core",
    "data",
    "errors",
    "get_cluster_info",
    "get_run",
    "import_from_path",
    "models",
    "pytorch",
    "submit",
    "util",
    "verify",
]

# Exports are lazy: the command line must not pay for torch, nor a pod for pydantic.
_SUBMODULES = ("core", "data", "errors", "models", "pytorch", "util")
_HOMES = {
    "InvalidHP": "errors",
    "Run": "client",
    "get_cluster_info": "core.cluster_info",
    "get_run": "client",
    "import_from_path": "util",
    "submit": "client",
    "verify": "client",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"paceline.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"paceline.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'paceline' has no attribute {name!r}")
