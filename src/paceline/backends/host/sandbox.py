"""Give a process its own mounts, through bubblewrap, and a throwaway virtual environment.

This changes what the process sees. It is no security boundary.
"""

import functools
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import paceline
from paceline.common.determined import path_with_this_python

if TYPE_CHECKING:  # a local script's start should not pay for pydantic
    from paceline.kubeflow.model import Volume

_NEEDED_FOLDERS = ("/usr/bin", "/usr/lib", "/bin", "/lib", "/etc/hosts")

PACKAGE_MANAGERS = ("apt", "apt-get", "apk", "yum", "dnf", "microdnf", "conda", "mamba")
"""They would change this machine, so in a pod they do nothing."""
TOOLS = ("python", "python3", "pip", "pip3", "torchrun", *PACKAGE_MANAGERS)

# `conda run` skips its own options, and then runs the command.
_CONDA = """[ "$1" = run ] && shift && while :; do case $1 in
-n|--name|-p|--prefix) shift 2;; --cwd) cd "$2"; shift 2;; -*) shift;; *) exec "$@";;
esac; done
[ "$1" = shell.bash ] || echo paceline: skipped conda"""

LOOPBACK = "127.0.0.1"

LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"


@dataclass(frozen=True)
class Binding:
    pod_path: PurePosixPath
    host_path: Path
    read_only: bool = False
    volume: "Volume | None" = None
    """None for a --mount."""


@functools.cache
def bubblewrap() -> str | None:
    """Return the path of bwrap, if it is installed and this user may use it."""
    program = None if os.environ.get("PACELINE_NO_BUBBLEWRAP") else shutil.which("bwrap")
    trial = [program or "", "--dev-bind", "/", "/", "--unshare-uts", "--hostname", "trial", "true"]
    return (
        program if program and subprocess.run(trial, capture_output=True).returncode == 0 else None
    )


def would_hide(pod_path: PurePosixPath, others: Sequence[str]) -> bool:
    """Return True if a mount there would cover Python, paceline, the system or one of `others`."""
    needed = (sys.prefix, sys.base_prefix, paceline.__file__, *_NEEDED_FOLDERS, *others)
    spellings = (spelt for path in needed for spelt in (Path(path), Path(path).resolve()))
    return any(path.is_relative_to(pod_path) for path in spellings)


def wrapper(
    bindings: Sequence[Binding], hostname: str, hosts: Sequence[str], cwd: str, folder: Path
) -> list[str]:
    """Return the argv that goes before the command."""
    own_hosts = folder / "hosts"
    known = Path("/etc/hosts").read_text(errors="replace") if Path("/etc/hosts").exists() else ""
    own_hosts.write_text(
        "".join([known, "\n", *(f"{LOOPBACK} {host}\n" for host in (hostname, *hosts))])
    )
    bindings = [Binding(PurePosixPath("/etc/hosts"), own_hosts), *bindings]
    targets = [Path(os.path.realpath(binding.pod_path)) for binding in bindings]
    argv = [bubblewrap() or "", "--die-with-parent", "--unshare-uts", "--hostname", hostname[:63]]
    argv += _mirror(Path("/"), [target for target in targets if not target.exists()])
    for binding, target in zip(bindings, targets, strict=True):
        argv += ["--bind", str(binding.host_path), str(target)]
    for binding, target in zip(bindings, targets, strict=True):
        argv += ["--remount-ro", str(target)] if binding.read_only else []
    return [*argv, "--chdir", cwd, "--"]


def _mirror(folder: Path, new_paths: Sequence[Path]) -> Iterator[str]:
    """Bind the folder's entries one by one, so that making `new_paths` changes nothing on disk."""
    yield from ("--dir", str(folder))
    for entry in folder.iterdir() if os.access(folder, os.R_OK) else ():
        if entry.is_symlink():
            yield from ("--symlink", str(entry.readlink()), str(entry))
        elif entry.is_dir() and any(path.is_relative_to(entry) for path in new_paths):
            yield from _mirror(entry, new_paths)
        else:
            yield from ("--dev-bind-try", str(entry), str(entry))


def outer_path() -> str:
    return path_with_this_python(os.environ)


def make_environment(folder: Path) -> dict[str, str]:
    """Create a venv, and return the variables that activate it. Put its `bin` first in PATH."""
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
    """List the scripts whose shebang would run them in the outer environment."""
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
