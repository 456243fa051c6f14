"""Inspect and import the user's Python code, and find the project that holds it."""

import ast
import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.errors import InvalidValue, UsageError

_SIGNS = ("pyproject.toml", "setup.py", "setup.cfg", ".git")

_NEVER_THE_SCRIPTS = ("paceline", "transformers", "accelerate", "lightning", "pytorch_lightning")
_LARGEST_SOURCE_READ = 2**20

_installed_scripts: set[str] = set()


def project_root(folder: Path) -> Path:
    """Return the nearest project's top, else the working folder if it is above, else `folder`.

    A home folder is no project, though it may be a repository of dotfiles.
    """
    home, here = Path.home().resolve(), Path.cwd().resolve()
    above = [each for each in (folder, *folder.parents) if not home.is_relative_to(each)]
    marked = (each for each in above if any((each / sign).exists() for sign in _SIGNS))
    return next(marked, here if here in above else folder)


@contextlib.contextmanager
def import_from_path(path: str | os.PathLike[str]) -> Iterator[None]:
    """Import from the folder `path` inside the block, apart from same-named modules outside it."""
    folder = Path(path).resolve()
    if not folder.is_dir():
        raise InvalidValue(f"{path} is not a folder. Give the folder that holds the modules.")
    names = {entry.stem for entry in folder.glob("*.py")} - {"__main__"}
    names |= {entry.parent.name for entry in folder.glob("*/*.py")}

    def take_out() -> dict[str, Any]:
        taken = [name for name in sys.modules if name.partition(".")[0] in names]
        return {name: sys.modules.pop(name) for name in taken}

    hidden, wrote_bytecode = take_out(), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True  # the folder may be part of a checkpoint
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        sys.path.remove(str(folder))
        take_out()
        sys.modules.update(hidden)


def count_as_the_scripts(module: str) -> None:
    """The package that holds the training is the user's own, also if it is installed."""
    if not is_the_scripts(module):
        _installed_scripts.add(module.partition(".")[0])
        is_the_scripts.cache_clear()


@functools.cache
def is_the_scripts(module: str | None) -> bool:
    """Libraries may also lie outside site-packages, as after `pip install --target` or `-e`."""
    package = (module or "").partition(".")[0]
    if package in _installed_scripts and package not in _NEVER_THE_SCRIPTS:
        return True
    file = getattr(sys.modules.get(package), "__file__", None)
    file = file or getattr(sys.modules.get(module or ""), "__file__", None)
    if package == "__main__" or not file or package in _NEVER_THE_SCRIPTS:
        return package == "__main__"
    is_installed = "-packages" in file or file.startswith(sys.base_prefix + "/lib")
    return not (is_installed or any(Path(file).parent.parent.glob(f"{package}-*.dist-info")))


def is_overridden(method: Any, parent_class: type) -> bool:
    """Return True if the bound `method` differs from the one that `parent_class` defines."""
    function = getattr(method, "__func__", method)
    return function is not getattr(parent_class, getattr(method, "__name__", ""), None)


def parse_source(path: Path) -> ast.Module | None:
    """Parse a Python file. Return None if it is too large or too deeply nested."""
    try:
        if path.stat().st_size > _LARGEST_SOURCE_READ:
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(path.read_bytes(), str(path))
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        line, problem = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
        raise UsageError(f"{path}:{line}: this is not valid Python: {problem}.") from None
    except (RecursionError, MemoryError):
        return None


def imported_modules(path: Path) -> set[str]:
    """Return the dotted names that the file imports. Empty if it is not valid Python."""
    tree, names = None, set()
    with contextlib.suppress(UsageError):
        tree = parse_source(path) if path.suffix == ".py" else None
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names
