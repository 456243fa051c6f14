"""Set up a rank's Python, and attach an integration to each library as that is imported.

It is on the path only under `paceline run`, where it also reaches the Pythons that a command or a
framework starts, so any interpreter may load it. Transformers has no entry points, and Lightning's
would load outside a run too.
"""

import importlib
import importlib.machinery
import importlib.util
import io
import os
import sys
from pathlib import Path
from typing import Any

_ADAPTERS = {
    "transformers.trainer": "transformers",
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
    "torch.utils.tensorboard.writer": "tensorboard",
    "tensorboardX.writer": "tensorboard",
    "wandb": "trackers",
    "mlflow.tracking.client": "trackers",
}
_SAVERS = {"torch": "file_changes", "safetensors.torch": "file_changes"}
_IS_UNDER_VERIFY = "PACELINE_UNDO_JOURNAL" in os.environ
_INTEGRATIONS = {
    **(_ADAPTERS if os.environ.get("PACELINE_ADAPTERS") else {}),
    **(_SAVERS if _IS_UNDER_VERIFY else {}),
}
_HERE = Path(__file__).resolve().parent


def _call(integration: str, function: str, *args: Any) -> None:
    try:
        getattr(importlib.import_module("paceline.integrations." + integration), function)(*args)
    except ImportError as error:  # a command has started a Python of another environment
        print(f"paceline: the {integration} hook is off in this Python: {error}", file=sys.stderr)


def _attach(module: Any) -> None:
    _call(_INTEGRATIONS[module.__name__], "attach", module)


class _Finder:
    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, *_: object) -> Any:
        if name not in _INTEGRATIONS or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_and_attach(module: Any) -> None:
                execute(module)
                _attach(module)

            vars(spec.loader)["exec_module"] = execute_and_attach
        return spec


def _print_whole_lines() -> None:
    """Ranks that a framework starts share one pipe, where unbuffered words would interleave."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)


def _run_the_next() -> None:
    """Run the `sitecustomize` that this one hides."""
    others = [entry for entry in sys.path if Path(entry).resolve() != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _Finder())
_print_whole_lines()
if _IS_UNDER_VERIFY:
    _call("file_changes", "watch")
    if "torch" in sys.modules:  # in a forked rank
        _attach(sys.modules["torch"])
if __name__ == "sitecustomize":
    _run_the_next()
