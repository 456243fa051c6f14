"""Settings from flags, laid over a profile of `paceline.toml`."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline.backends.kubernetes.settings import Settings
from paceline.common.validation import validated
from paceline.common.yaml_file import Document, Node, from_plain, read_bytes, read_documents
from paceline.errors import InvalidValue, UsageError, did_you_mean

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PROFILE_VARIABLE = "PACELINE_PROFILE"

_FILE, _DEFAULT, _VERSION = "paceline.toml", "default", 1


def settings_from(given: Mapping[str, Any], profile: str | None, base: Settings | None) -> Settings:
    """`base` is what a run already has. It takes a profile only if one is asked for by name."""
    nodes = {} if base and profile is None else _profile(profile or os.getenv(PROFILE_VARIABLE))
    settings = _laid_over(nodes, given, {})
    return base.updated(**settings.given()) if base else settings


def checked(given: Mapping[str, Any], **flags: str) -> Settings:
    """Without any profile. `flags` are those of keys that a command calls otherwise."""
    return _laid_over({}, given, flags)


def _laid_over(nodes: dict[str, Node], given: Mapping[str, Any], flags: dict[str, str]) -> Settings:
    for key, value in given.items():
        if value is not None:
            text = os.fspath(value) if isinstance(value, os.PathLike) else value
            nodes[key] = _with_patch_read(key, from_plain(text), Path(), flags.get(key, _flag(key)))
    return validated(Settings, Document("an option", Node(nodes, 0)))


def _flag(key: str) -> str:
    """That of a list is in the singular."""
    is_list = isinstance(Settings.model_fields[key].default, list)
    return "--" + key.replace("_", "-").removesuffix("s" if is_list else "")


def _profile(name: str | None) -> dict[str, Node]:
    path = _find_file()
    if path is None:
        if name:
            raise InvalidValue(f"the profile '{name}' needs a {_FILE}, here or above. Write one.")
        return {}
    text = read_bytes(path).decode("utf-8-sig", errors="replace")
    profiles = _profiles(path, text)
    if name and name not in profiles:
        guess = did_you_mean(name, profiles) or f" Add [profiles.{name}]."
        raise InvalidValue(f"{path} has no profile '{name}'.{guess}")
    nodes = {}
    for each in dict.fromkeys((_DEFAULT, name or _DEFAULT)):
        for key, value in profiles.get(each, {}).items():
            where = f"{path}:{_line_of(text, each, key)}"
            nodes[key] = _with_patch_read(key, from_plain(value), path.parent, where)
    return nodes


def _find_file() -> Path | None:
    own = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "paceline").expanduser()
    places = (folder / _FILE for folder in (Path.cwd(), *Path.cwd().parents, own))
    return next(filter(os.path.isfile, places), None)


def _profiles(path: Path, text: str) -> dict[str, dict[str, Any]]:
    try:
        data = tomllib.loads(re.sub(r"\r\n?", "\n", text))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Text needs quotes.") from None
    except (RecursionError, ValueError):
        raise UsageError(f"{path} nests too deeply, or has too long a number. Mend it.") from None
    if str(data.pop("version", _VERSION)) != str(_VERSION):
        raise UsageError(f"{path} is not of version {_VERSION}. Upgrade paceline.")
    profiles = data.pop("profiles", {})
    is_table = isinstance(profiles, dict)
    loose = (
        [k for k, v in profiles.items() if not isinstance(v, dict)] if is_table else ["profiles"]
    )
    if stray := next(iter([*data, *loose]), None):
        raise UsageError(
            f"{path}:{_line_of(text, '', stray)}: '{stray}' is outside any profile. Put settings "
            f"under [profiles.{_DEFAULT}] or [profiles.NAME]."
        )
    return dict(profiles)


def _line_of(text: str, profile: str, key: str) -> int:
    """tomllib keeps no places, so this looks for the key after its table's header."""
    header = re.search(rf"profiles\.[\"']?{re.escape(profile)}\b", text) if profile else None
    start = header.start() if header else 0
    found = re.search(rf"(?m)^[^#=\n]*(?<![\w-]){re.escape(key)}(?![\w-])", text[start:])
    return text.count("\n", 0, start + (found.start() if found else 0)) + 1


def _with_patch_read(key: str, node: Node, folder: Path, where: str) -> Node:
    """A patch may be given as the path of a YAML file."""
    if key == "pod_patch" and isinstance(node.value, str):
        path = folder / Path(node.value).expanduser()
        documents = read_documents(path)
        if len(documents) != 1:
            raise UsageError(f"{path} must hold one pod template, with metadata or spec.")
        node, where = documents[0].root, str(path)
    pending = [node]
    while pending:
        each = pending.pop()
        each.origin = where
        if isinstance(each.value, dict | list):
            pending += each.value.values() if isinstance(each.value, dict) else each.value
    return node
