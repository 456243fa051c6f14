"""Add packages to a stock image without root, and without touching the image's own."""

import importlib.metadata
import os
import re
import site
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from paceline.common.process import python_path


def pip_command(entries: Sequence[str], folder: Path) -> list[str]:
    place = ["--user"] if site.ENABLE_USER_SITE else ["--prefix", str(folder)]
    argv = [arg for e in entries for arg in (["--requirement", e] if e.endswith(".txt") else [e])]
    settings = [f"PYTHONUSERBASE={folder}", "PIP_BREAK_SYSTEM_PACKAGES=1"]
    quiet = ["--disable-pip-version-check", "--no-warn-script-location", "--no-cache-dir"]
    return ["env", *settings, sys.executable, "-m", "pip", "install", *quiet, *place, *argv]


def modules_in(folder: Path) -> str:
    return sysconfig.get_path("purelib", "posix_prefix", {"base": str(folder)})


def installed_version(name: str) -> str | None:
    """Return the version of the package that a child process would import, or None."""
    search = [*python_path(os.environ), *sys.path]
    found = next(iter(importlib.metadata.distributions(name=name, path=search)), None)
    return found.version if found else None


def is_older(version: str, bound: str) -> bool:
    ours, theirs = (list(map(int, re.findall("[0-9]+", text))) for text in (version, bound))
    return ours < theirs
