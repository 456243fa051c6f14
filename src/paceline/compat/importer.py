"""Answer imports of `determined.x` with the very module `paceline.x`."""

import importlib
import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Sequence
from typing import Any

import paceline

_MODULES = {
    "determined.core": "paceline.core",
    "determined.errors": "paceline.errors",
    "determined.pytorch": "paceline.pytorch",
    "determined.pytorch.samplers": "paceline.pytorch.samplers",
    "determined.tensorboard.metric_writers.pytorch": "paceline.compat.torch_writer",
    "determined.util": "paceline.util",
}
_EMPTY_PACKAGES = ("determined.tensorboard", "determined.tensorboard.metric_writers")
_FILES = ("determined.launch", "determined.launch.wrap_rank")


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name in _MODULES or name in _EMPTY_PACKAGES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        if name.startswith("determined.") and name not in _FILES:
            raise ModuleNotFoundError(
                f"No module named '{name}': here `determined` is paceline, which has "
                f"{', '.join(_MODULES)}.",
                name=name,
            )
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        if module.__name__ in _MODULES:
            sys.modules[module.__name__] = importlib.import_module(_MODULES[module.__name__])


def install() -> None:
    def export(name: str) -> Any:
        return getattr(paceline, name)

    sys.meta_path.insert(0, _Importer())
    vars(sys.modules["determined"]).update(__getattr__=export, __all__=paceline.__all__)
