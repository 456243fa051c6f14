"""Make a stock image ready for the launcher: the code, extra packages and the environment."""

import importlib.metadata
import os
import re
import shlex
import sys
import zipfile
from pathlib import Path

from paceline.common.determined import path_with_this_python, python_path_with_alias
from paceline.errors import UsageError
from paceline.job import plan as names
from paceline.job.plan import CodeLayout
from paceline.launch.pod import packages
from paceline.store.runs import RunFolder

_OLDEST_TORCH = (2, 6)
_WORK, _PAYLOAD = Path(names.WORK_FOLDER), Path(names.PAYLOAD_FOLDER)
_PACKAGES = _WORK / "packages"


def adopt_rendered_job(run: RunFolder) -> None:
    """A job that was applied by hand brings its run's record along."""
    if (sent := _PAYLOAD / run.job.name).exists():
        run.folder.create(run.job.name, sent.read_bytes())
        own = run.job.format.parse(sent.read_bytes(), str(sent))
        if (run.read_job().get("cluster") or {}).get("id") != own["cluster"]["id"]:
            raise UsageError(f"{run.folder} holds another run. Render again with another --name.")
        if not (code := _PAYLOAD / "code.zip").exists():
            raise UsageError("the code was too large to be rendered. Use `paceline run --on k8s`.")
        run.code.create("000001.zip", code.read_bytes())


def unpack_code(run: RunFolder, shipped: CodeLayout) -> None:
    """A small snapshot comes with the pod, and a large one from the store."""
    snapshot, fetched = _PAYLOAD / "code.zip", _WORK / "code.zip"
    if not snapshot.exists():
        snapshot = fetched
        run.code.fs.get_file(f"{run.code.path}/{run.code.names()[-1]}", str(fetched))
    with zipfile.ZipFile(snapshot) as archive:
        for entry in archive.infolist():
            path = Path(archive.extract(entry, shipped.code))
            path.chmod(0o755 if entry.external_attr >> 16 & 0o100 else 0o644)
    fetched.unlink(missing_ok=True)
    Path(shipped.workdir).mkdir(parents=True, exist_ok=True)


def set_environment(run: RunFolder, shipped: CodeLayout, library: Path) -> None:
    """For the launcher, and in a script for `paceline shell`."""
    mirror = _WORK / "mirror"
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    paths = [str(library), *(str(Path(shipped.workdir, p)) for p in (*given, *shipped.python_path))]
    variables = {
        "PATH": path_with_this_python(os.environ),
        "USER": os.environ.get("USER", "paceline"),  # torch asks, and the user may have no name
        names.SCRATCH_VARIABLE: str(_WORK / "scratch"),
        names.MIRROR_VARIABLE: str(mirror),
        names.OUTPUT_VARIABLE: run.output.path if run.folder.is_local else str(mirror / "output"),
    }
    for name, default in (("HOME", "/"), ("TMPDIR", "/tmp")):
        if not os.access(os.environ.get(name, default), os.W_OK):
            variables[name] = str(_WORK / name.lower())
    for name in variables.keys() & {
        "HOME",
        "TMPDIR",
        names.SCRATCH_VARIABLE,
        names.OUTPUT_VARIABLE,
    }:
        Path(variables[name]).mkdir(parents=True, exist_ok=True)
    if shipped.pip:
        paths.insert(1, packages.modules_in(_PACKAGES))
        variables["PATH"] += f"{os.pathsep}{_PACKAGES / 'bin'}"
    variables["PYTHONPATH"] = python_path_with_alias({"PYTHONPATH": os.pathsep.join(paths)})
    exports = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    Path(names.ENTER_SCRIPT).write_text("\n".join([*exports, f"cd {shlex.quote(shipped.workdir)}"]))
    os.environ.update(variables)


def pip_command(shipped: CodeLayout) -> list[str]:
    return packages.pip_command(shipped.pip, _PACKAGES)


def check_packages() -> None:
    search = [*os.environ["PYTHONPATH"].split(os.pathsep), *sys.path]
    for name in ("numpy", "torch"):
        found = next(iter(importlib.metadata.distributions(name=name, path=search)), None)
        if found is None:
            raise UsageError(
                f"the image has no {name}. Choose another by --image, or --pip {name}."
            )
        release = tuple(map(int, re.findall(r"[0-9]+", found.version)[:2]))
        if name == "torch" and release < _OLDEST_TORCH:
            raise UsageError(
                f"the image has torch {found.version}. Choose one with 2.6 or later by --image."
            )
