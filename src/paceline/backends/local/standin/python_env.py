"""A throwaway virtual environment on top of the current one, for a pod's `pip install`."""

import os
import re
import shlex
import site
import sys
import sysconfig
import venv
from pathlib import Path

from paceline.alias import path_with_this_python

PACKAGE_MANAGERS = ("apt", "apt-get", "apk", "yum", "dnf", "microdnf", "conda", "mamba")
"""They would change this machine, so in a pod they do nothing."""
TOOLS = ("python", "python3", "pip", "pip3", "torchrun", *PACKAGE_MANAGERS)

# `conda run` skips its own options, and then runs the command.
_CONDA = """[ "$1" = run ] && shift && while :; do case $1 in
-n|--name|-p|--prefix) shift 2;; --cwd) cd "$2"; shift 2;; -*) shift;; *) exec "$@";;
esac; done
[ "$1" = shell.bash ] || echo paceline: skipped conda"""


def outer_path() -> str:
    return path_with_this_python(os.environ)


def make_environment(folder: Path) -> dict[str, str]:
    """The variables that activate it. Its `bin` must come first in PATH."""
    venv.EnvBuilder(system_site_packages=True, symlinks=True).create(folder)
    user_site = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    lines = [
        f"import site; site.addsitedir({path!r})\n"
        for path in (*user_site, *site.getsitepackages())
    ]
    (next(folder.glob("lib/python*/site-packages")) / "outer.pth").write_text("".join(lines))
    python = shlex.quote(str(folder / "bin/python"))
    tools = {
        **{path.name: f"exec {python} {shlex.quote(str(path))}" for path in _python_scripts()},
        **dict.fromkeys(("pip", "pip3"), f"exec {python} -m pip"),
        "torchrun": f"exec {python} -m torch.distributed.run",
        **{name: f"echo paceline: skipped {name}" for name in PACKAGE_MANAGERS},
        **dict.fromkeys(("conda", "mamba"), _CONDA),
    }
    for name, line in tools.items():
        if not (path := folder / "bin" / name).exists():
            path.write_text(f'#!/bin/sh\n{line} "$@"\n')
            path.chmod(0o755)
    return {"VIRTUAL_ENV": str(folder), "PYTHONUSERBASE": str(folder / "user")}


def _python_scripts() -> list[Path]:
    """Run by their own first line, they would see and change the outer environment."""
    scripts = []
    for folder in {Path(sysconfig.get_path("scripts")), Path(sys.executable).parent}:
        for path in folder.iterdir():
            try:
                with path.open("rb") as file:
                    start = file.read(256)
            except OSError:
                continue
            if re.match(rb"#![^\n]*python|#!/bin/sh\n'''exec'", start):
                scripts.append(path)
    return scripts
