"""Under `paceline verify`, note each file in the journal before the script changes it."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from paceline.integrations.patching import wrap
from paceline.store.undo import own_journal

# These write from native code, which raises no audit event.
_SAVERS = {
    "torch": ("f", ["save", "export.save", "jit.RecursiveScriptModule.save"]),
    "safetensors.torch": ("filename", ["save_file"]),
}


def watch() -> None:
    own_journal()  # before the script can change its environment
    sys.addaudithook(_on_event)


def attach(module: ModuleType) -> None:
    keyword, functions = _SAVERS[module.__name__]
    for *holders, name in (each.split(".") for each in functions):
        if hasattr(owner := functools.reduce(getattr, holders, module), name):  # the JIT may be off
            wrap(owner, name, functools.partial(_save, keyword))


def _save(keyword: str, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _on_open(args[1] if args[1:] else kwargs.get(keyword), None, os.O_TRUNC)
    return save(*args, **kwargs)


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if handle := _HANDLERS.get(event):
        handle(*args)


def _on_open(file: Any, _mode: object, flags: int) -> None:
    """An append loses nothing, and NumPy maps a dataset of any size as "r+"."""
    path = _entry(file) if flags & (os.O_TRUNC | os.O_CREAT) else None
    if path and (flags & os.O_TRUNC or not path.exists()):
        own_journal().note(path.resolve())


def _on_entry(file: Any, folder_fd: int | None = None) -> None:
    """Of a folder, each file is noted."""
    if path := _entry(file, folder_fd):
        for each in _tree(path):
            own_journal().note(each)


def _on_rename(old: Any, new: Any, old_fd: int, new_fd: int) -> None:
    if (source := _entry(old, old_fd)) and (target := _entry(new, new_fd)):
        restored = {each: own_journal().note(each) for each in _tree(source)}
        has_any = any(restored.values())
        for each, is_restored in restored.items():
            is_moved = is_restored or (has_any and each.is_dir())
            own_journal().note(target / each.relative_to(source), is_moved_here=is_moved)


def _on_new(file: Any, folder_fd: int | None) -> None:
    if (path := _entry(file, folder_fd)) and not os.path.lexists(path):
        own_journal().note(path)


def _entry(file: Any, folder_fd: int | None = None) -> Path | None:
    """Return the absolute path, without following a link at its end.

    None for a descriptor, and for a name that is relative to one, as inside `rmtree`.
    """
    if not isinstance(file, str | bytes | os.PathLike) or folder_fd not in (None, -1):
        return None
    path = Path(os.fsdecode(file))
    return path.resolve() if path.name == ".." else path.parent.resolve() / path.name


def _tree(path: Path) -> list[Path]:
    return [path, *path.rglob("*")] if path.is_dir() and not path.is_symlink() else [path]


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "os.rename": _on_rename,
    "os.remove": _on_entry,
    "shutil.rmtree": _on_entry,
    "os.mkdir": lambda path, _mode, folder_fd: _on_new(path, folder_fd),
    "os.symlink": lambda _target, path, folder_fd: _on_new(path, folder_fd),
}
