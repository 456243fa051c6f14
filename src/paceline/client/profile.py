"""Read a profile from the nearest `paceline.toml`."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.common.yaml_file import read_bytes
from paceline.errors import InvalidValue, UsageError, did_you_mean

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PROFILE_VARIABLE = "PACELINE_PROFILE"
_FILE, _DEFAULT, _VERSION = "paceline.toml", "default", 1


@dataclass(frozen=True)
class Value:
    """The value of one key, from a profile or from a flag."""

    value: Any
    origin: str
    """The file and line, or the flag, for error messages."""
    folder: Path = Path()
    """A relative path in the value starts here."""


def read_profile(name: str | None) -> dict[str, Value]:
    """Return the named profile, or $PACELINE_PROFILE, laid over the default one."""
    name, path = name or os.getenv(PROFILE_VARIABLE), _find_file()
    if path is None:
        if name:
            raise InvalidValue(
                f"there is no {_FILE} here or above. Write one with a table [profiles.{name}]."
            )
        return {}
    text = read_bytes(path).decode("utf-8-sig", errors="replace")
    profiles = _profiles(path, text)
    if name and name not in profiles:
        guess = did_you_mean(name, profiles) or f" Add [profiles.{name}]."
        raise InvalidValue(f"{path} has no profile '{name}'.{guess}")
    return {
        key: Value(value, f"{path}:{_line_of(text, each, key)}", path.parent)
        for each in (_DEFAULT, name or _DEFAULT)
        for key, value in profiles.get(each, {}).items()
    }


def _find_file() -> Path | None:
    own = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "paceline").expanduser()
    places = (folder / _FILE for folder in (Path.cwd(), *Path.cwd().parents, own))
    return next(filter(os.path.isfile, places), None)


def _profiles(path: Path, text: str) -> dict[str, dict[str, Any]]:
    try:
        data = tomllib.loads(re.sub(r"\r\n?", "\n", text))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f'{path} is not valid TOML: {error}. Write [profiles.NAME], and below it key = "text".'
        ) from None
    except (RecursionError, ValueError):
        raise UsageError(f"{path} nests too deeply, or has too long a number. Fix it.") from None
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
    """tomllib keeps no line numbers, so this looks for the key after its table's header."""
    header = re.search(rf"profiles\.[\"']?{re.escape(profile)}\b", text) if profile else None
    start = header.start() if header else 0
    found = re.search(rf"(?m)^[^#=\n]*(?<![\w-]){re.escape(key)}(?![\w-])", text[start:])
    return text.count("\n", 0, start + (found.start() if found else 0)) + 1
