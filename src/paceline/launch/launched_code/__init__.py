"""Give a restart, or a search's later trial, the code that was launched.

A local run works in the user's folder, where they may have gone on editing. Each edited file is
taken out of the run's archive, and `sitecustomize.py` has Python read that copy in its place.
"""

import contextlib
import json
import os
import zlib
from pathlib import Path

from paceline.store.code_archive import code_archive, is_code
from paceline.store.runs import RunFolder
from paceline.words import listed, tell

HOOK = Path(__file__).with_name("sitecustomize.py")
_COPIES_VARIABLE = "PACELINE_LAUNCHED_CODE"


def edited_files(run: RunFolder, root: str | None, scratch: Path) -> dict[str, str]:
    """By the real path of each, a copy of it as it was launched."""
    code, copies = run.search_run().code, {}
    if root is None or (archive := code_archive(code)) is None:
        return {}
    with archive:
        for entry in archive.infolist():
            path = Path(root, entry.filename)
            with contextlib.suppress(OSError):  # an included file, or one that is gone
                if is_code(path.name) and zlib.crc32(path.read_bytes()) != entry.CRC:
                    copies[str(path.resolve())] = archive.extract(entry, scratch / "launched")
    if copies:
        names = listed([os.path.relpath(path, root) for path in copies])
        tell(f"{run.name} goes on with {names} as launched. Only `resume` takes edits.")
    return copies


def pass_on(copies: dict[str, str]) -> None:
    """To every Python that this process starts."""
    os.environ[_COPIES_VARIABLE] = json.dumps(copies)
    paths = filter(None, [str(HOOK.parent), os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
