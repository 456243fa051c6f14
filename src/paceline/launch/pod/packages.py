"""Add packages to a stock image without root, and without touching the image's own."""

import site
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path


def pip_command(entries: Sequence[str], folder: Path) -> list[str]:
    place = ["--user"] if site.ENABLE_USER_SITE else ["--prefix", str(folder)]
    words = [word for entry in entries for word in _pip_words(entry)]
    settings = [f"PYTHONUSERBASE={folder}", "PIP_BREAK_SYSTEM_PACKAGES=1"]
    quiet = ["--disable-pip-version-check", "--no-warn-script-location", "--no-cache-dir"]
    return ["env", *settings, sys.executable, "-m", "pip", "install", *quiet, *place, *words]


def modules_in(folder: Path) -> str:
    return sysconfig.get_path("purelib", "posix_prefix", {"base": str(folder)})


def _pip_words(entry: str) -> list[str]:
    return ["--requirement", entry] if entry.endswith(".txt") else [entry]
