"""A notebook pod's first process: it installs what the image lacks, and becomes JupyterLab."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from paceline.common.determined import path_with_this_python, python_path_with_alias
from paceline.common.process import python_path
from paceline.job.plan import NOTEBOOK_FILE, NOTEBOOK_PORT, PAYLOAD_FOLDER, WORK_FOLDER
from paceline.launch.pod import boot
from paceline.launch.pod.packages import installed_version, is_older, modules_in, pip_command


def main() -> None:
    settings = json.loads(Path(PAYLOAD_FOLDER, NOTEBOOK_FILE).read_text())
    home, folder = Path(settings["home"]), Path(settings["folder"])
    usual = os.umask(0)  # the next notebook may be another user
    try:
        for each in (home, folder):
            each.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        boot.fail(f"{error.filename} cannot be made: {error.strerror}. Check the PVC, and --user")
    os.umask(usual)
    os.chdir(folder)
    _set_environment(home, settings["profile"])
    missing = [*filter(_is_missing, settings["needs"]), *settings["pip"]]
    if missing and subprocess.call(pip_command(missing, home / ".local")):
        boot.fail(
            f"pip could not install {', '.join(missing)}. Choose an image that has them, or name "
            "an index by --secret PIP_INDEX_URL"
        )
    flags = ["--ip=127.0.0.1", f"--port={NOTEBOOK_PORT}", "--no-browser", "--allow-root"]
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *flags])


def _set_environment(home: Path, profile: dict[str, Any]) -> None:
    """Provide the `paceline` command, and a profile that gives jobs the notebook's image."""
    work, packages = Path(WORK_FOLDER), home / ".local"
    for folder in (work / "bin", work / "config/paceline"):
        folder.mkdir(parents=True, exist_ok=True)
    (work / "bin/paceline").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m paceline "$@"\n')
    (work / "bin/paceline").chmod(0o755)
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in profile.items()]
    (work / "config/paceline/paceline.toml").write_text("".join(["[profiles.default]\n", *lines]))
    paths = [sys.path[0], modules_in(packages), *python_path(os.environ)]
    os.environ.update(
        HOME=str(home),
        USER=os.environ.get("USER", "paceline"),
        XDG_CONFIG_HOME=str(work / "config"),
        JUPYTER_RUNTIME_DIR=str(work / "jupyter"),  # it holds the token, which no PVC should
        JUPYTER_PATH=str(packages / "share/jupyter"),
        PATH=os.pathsep.join([f"{work}/bin", path_with_this_python(os.environ), f"{packages}/bin"]),
        PYTHONPATH=python_path_with_alias({"PYTHONPATH": os.pathsep.join(paths)}),
    )
    if (app := packages / "share/jupyter/lab").exists() or _is_missing("jupyterlab"):
        os.environ["JUPYTERLAB_DIR"] = str(app)


def _is_missing(requirement: str) -> bool:
    """Return True if the package is absent, or older than the requirement's lower bound."""
    parts = re.match(r"([-\w.]+)(?:[^;]*?>=\s*([0-9.]+))?", requirement)
    assert parts is not None
    if f"python_version {'<' if sys.version_info >= (3, 11) else '>='}" in requirement:
        return False
    version = installed_version(parts[1])
    return version is None or is_older(version, parts[2] or "")
