"""Small helpers. `import_from_path`, `is_overridden` and `json_encode` are public."""

import contextlib
import importlib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from paceline.errors import InvalidValue

__all__ = ["import_from_path", "is_overridden", "json_encode"]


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


def is_overridden(method: Any, parent_class: type) -> bool:
    """Whether the bound `method` differs from the one that `parent_class` defines."""
    function = getattr(method, "__func__", method)
    return function is not getattr(parent_class, getattr(method, "__name__", ""), None)


def json_encode(value: Any, indent: int | None = None, sort_keys: bool = False) -> str:
    """JSON for values that may hold tensors, arrays and other objects."""
    return json.dumps(jsonable(value), indent=indent, sort_keys=sort_keys)


def jsonable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if hasattr(value, "tolist"):
        return jsonable(value.tolist())
    return value if value is None or isinstance(value, str | int | float) else str(value)
