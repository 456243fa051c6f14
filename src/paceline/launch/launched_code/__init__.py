"""Give a restart, or a search's later trial, the code that was launched.

A local run works in the user's folder, where they may have gone on editing. Each edited file is
taken out of the run's archive, and `sitecustomize.py` has Python read that copy in its place.
"""

import contextlib
import json
import os
import re
from pathlib import Path

from paceline.common.console import listed, tell
from paceline.job.plan import SHELL_SUFFIXES, Plan
from paceline.store.code_archive import code_archive, is_code
from paceline.store.runs import RunFolder

HOOK = Path(__file__).with_name("sitecustomize.py")
_SETTINGS = re.compile(r"(^|/)(conf|configs?)/|^(config|settings|h?params)\.\w+$")
_COPIES_VARIABLE = "PACELINE_LAUNCHED_CODE"


def edited_files(run: RunFolder, plan: Plan, root: str | None, scratch: Path) -> dict[str, str]:
    """Extract the launched copy of each edited file, and return their paths by real path."""
    if root is None or (archive := code_archive(run.search_run().code)) is None:
        return {}
    with archive:
        code = {name: archive.read(name) for name in archive.namelist() if is_code(Path(name).name)}
        edited = [name for name, data in code.items() if _differs(Path(root, name), data)]
        command = os.fsencode(" ".join([plan.program.target, *plan.program.args]))
        inputs = [name for name in edited if _is_input(name, command, code)]
        copies = {name: archive.extract(name, scratch / "launched") for name in inputs}
    if frozen := [name for name in inputs if not name.endswith(SHELL_SUFFIXES)]:
        tell(f"{run.name} goes on with {listed(frozen)} as launched. Only `resume` takes edits.")
    if others := [n for n in edited if n not in inputs and not n.endswith(SHELL_SUFFIXES)]:
        tell(f"{run.name} finds {listed(others)} changed. It may be its own output, so it stays.")
    return {os.path.realpath(Path(root, name)): copy for name, copy in copies.items()}


def _differs(path: Path, launched: bytes) -> bool:
    with contextlib.suppress(OSError):  # an included file, or one that is gone
        return path.read_bytes() != launched
    return False


def _is_input(name: str, command: bytes, code: dict[str, bytes]) -> bool:
    """Return True if the job only reads the file. It may keep its progress in a YAML file."""
    base = os.fsencode(Path(name).name)
    if name.endswith(SHELL_SUFFIXES):
        return any(base in text for other, text in [("", command), *code.items()] if other != name)
    return name.endswith(".py") or base in command or bool(_SETTINGS.search(name))


def use_copies(copies: dict[str, str], plan: Plan) -> None:
    """Make every Python that this process starts read the copies in place of the files."""
    argv = (plan.program.target, *plan.program.args)
    scripts = {os.path.realpath(Path(plan.workdir, w)) for w in argv if w.endswith(".py")}
    os.environ[_COPIES_VARIABLE] = json.dumps(
        {
            path: (copy, 0 if path in scripts else Path(path).stat().st_ctime_ns)
            for path, copy in copies.items()
        }
    )
    paths = filter(None, [str(HOOK.parent), os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
