"""Have this Python read the launched copies of edited files. Any interpreter may load it."""

import builtins
import io
import json
import linecache
import os
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

_COPIES: "dict[str, tuple[str, int]]" = json.loads(os.environ.get("PACELINE_LAUNCHED_CODE", "{}"))


def _copy_of(file: Any) -> "str | None":
    """Return the launched copy, unless the file was written since this attempt began."""
    path = os.path.realpath(file) if isinstance(file, (str, os.PathLike)) else ""
    copy, changed_at = _COPIES.get(path, (None, 0))
    if changed_at and not (Path(path).exists() and Path(path).stat().st_ctime_ns == changed_at):
        return None
    return copy


def _redirected(open_file: "Callable[..., Any]") -> "Callable[..., Any]":
    def open_launched(file: Any, *args: Any, **kwargs: Any) -> Any:
        is_read = not set(args[0] if args else kwargs.get("mode", "r")) & set("wax+")
        return open_file((is_read and _copy_of(file)) or file, *args, **kwargs)

    return open_launched


def _install() -> None:
    get_code = SourceFileLoader.get_code

    def get_launched_code(self: SourceFileLoader, name: str) -> Any:
        if copy := _copy_of(self.path):
            return compile(Path(copy).read_bytes(), self.path, "exec", dont_inherit=True)
        return get_code(self, name)

    for path, (copy, _) in _COPIES.items():  # for tracebacks and `inspect`
        lines = Path(copy).read_text(errors="replace").splitlines(keepends=True)
        linecache.cache[path] = (0, None, lines, path)
    SourceFileLoader.get_code = get_launched_code  # type: ignore[method-assign,assignment]
    builtins.open = io.open = _redirected(io.open)
    io.open_code = _redirected(io.open_code)


if __name__ == "__main__":
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
elif __name__ == "sitecustomize" and _copy_of(sys.argv[0]):
    # Python reads the file that it is to run past every hook, so it is told to run this one.
    flags = getattr(sys, "orig_argv", [])[1 : -len(sys.argv)]
    os.execv(sys.executable, [sys.executable, *flags, __file__, *sys.argv])
else:
    _install()
