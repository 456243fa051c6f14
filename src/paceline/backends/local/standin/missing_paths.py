"""Find the paths that a command needs and only its image has."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from paceline.backends.local.standin.image import Resolved
from paceline.backends.local.standin.volumes import SYSTEM_FOLDERS, Binding, Bindings

_WORD = r"[^\s\"';|&<>()=]+"
_RUNNERS = r"(?:python[\d.]*|torchrun|accelerate|deepspeed|bash|sh|source)"
_SCRIPT = re.compile(
    rf"(?<![-\w]){_RUNNERS}\s(?:[^;|&\n]*?\s)??[\"']?({_WORD}\.(?:py|sh))(?![\w.])"
)
_MAY_MAKE_FILES = re.compile(
    r"\b(git|curl|wget|cp|mv|ln|tar|unzip|tee|aws|gsutil|mkdir)\s|(?<![0-9&])>"
)
_NOT_FOUND = re.compile(
    r"No such file or directory: '(/[^']+)'|can't open file '(/[^']+)'|(/[^\s:']+)'?: No such file"
)
_ABSOLUTE = re.compile(r"(?<![^\s=\"'])/[\w.-]+(?:/[\w.-]+)*")


def missing_script(resolved: Resolved, volumes_may_fill: bool) -> PurePosixPath | None:
    """The script that the command starts, if it is certain not to be there."""
    text = " ".join(resolved.words).replace("\\\n", " ")
    script = _SCRIPT.search(text)
    if script is None:
        return None
    before = text[: script.start(1)]
    path = PurePosixPath(resolved.cwd, *re.findall(rf"\bcd\s+[\"']?({_WORD})", before), script[1])
    if _MAY_MAKE_FILES.search(before) or re.search(r"[$`*~]", str(path)):
        return None
    binding = resolved.bindings.covering(str(path))
    if binding and binding.volume and (volumes_may_fill or binding.read_only):
        return None
    return None if resolved.bindings.on_host(str(path)).exists() else path


def absent_paths(resolved: Resolved) -> Iterator[str]:
    """Absolute paths in the command that no volume and nothing on this machine answers to."""
    for path in _ABSOLUTE.findall(" ".join(resolved.words)):
        is_system = any(map(PurePosixPath(path).is_relative_to, (*SYSTEM_FOLDERS, "/tmp")))
        if not is_system and not resolved.bindings.covering(path) and not Path(path[:255]).exists():
            yield path


def mount_flag(path: PurePosixPath) -> str:
    if not path.suffix:
        return f"--mount FOLDER:{path}"
    return f"--mount FOLDER:{path.parent}" if len(path.parts) > 2 else f"--mount FILE:{path}"


def hint_from_output(
    lines: Sequence[str], bindings: Bindings, is_bound: Callable[[Binding], bool]
) -> str:
    """What would mend a container whose last words name a missing path."""
    found = next(filter(None, map(_NOT_FOUND.search, reversed(lines))), None)
    if found is None:
        return ""
    path = next(filter(None, found.groups()))
    binding = bindings.covering(path)
    if binding and not is_bound(binding):
        return f". It did not find {path}: pass that path in args or env, or install bubblewrap"
    if binding:
        return f". It did not find {path}, which would be {bindings.on_host(path)} here"
    return f". It did not find {path}: {mount_flag(PurePosixPath(path))} would supply that"
