"""Prepare a version's files for serving: add a handler, and check them in a fresh process."""

import modulefinder
import os
import shutil
import subprocess
import sys
from pathlib import Path

from paceline.common.process import describe_exit
from paceline.common.python_code import parse_source
from paceline.errors import InvalidValue

HANDLER_FOLDER, HANDLER_FILE = "handler", "_paceline_handler.py"

_CHECK_SECONDS = 900


def handler_files(handler: str | os.PathLike[str] | None) -> dict[str, bytes]:
    """Return the handler, and the modules that it imports from its folder, by their paths."""
    if handler is None:
        return {}
    path = Path(handler).expanduser().absolute()
    parse_source(path)
    finder = modulefinder.ModuleFinder([str(path.parent)])
    try:
        finder.run_script(str(path))
    except (SyntaxError, ImportError, AttributeError) as error:
        raise InvalidValue(f"{handler} imports a module that cannot be read: {error}.") from None
    found = (getattr(module, "__file__", None) for module in finder.modules.values())
    others = {Path(file) for file in found if file} - {path}
    files = {each.relative_to(path.parent).as_posix(): each.read_bytes() for each in sorted(others)}
    return {HANDLER_FILE: path.read_bytes(), **files}


def put_handler(files: dict[str, bytes], folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def check_in_fresh_process(folder: Path) -> str | None:
    """Write the folder's signature, or return what prevents that.

    A model may work only beside the script's classes and patches, which a server will not have.
    """
    command = [sys.executable, "-B", "-m", "paceline.serving.model", str(folder)]
    try:
        done = subprocess.run(
            command,
            cwd="/",
            env={**os.environ, "OMP_NUM_THREADS": "1"},  # for the same answers on each machine
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_CHECK_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"its check takes over {_CHECK_SECONDS} seconds."
    said = done.stdout.decode(errors="replace").strip()
    return (said or f"its check {describe_exit(done.returncode)}.") if done.returncode else None
