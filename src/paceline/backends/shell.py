"""A shell on this machine, with what a run's ranks are given."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from paceline.common.determined import path_with_this_python, python_path_with_alias
from paceline.common.process import as_status
from paceline.errors import InvalidValue
from paceline.job.plan import OUTPUT_VARIABLE
from paceline.store.runs import RunFolder


def run_in(folder: str, run: RunFolder, given: Mapping[str, str], command: Sequence[str]) -> int:
    inherited = {**os.environ, **given}
    variables = {
        **inherited,
        "PATH": path_with_this_python(inherited),
        "PYTHONPATH": python_path_with_alias(inherited),
        OUTPUT_VARIABLE: run.output.path,
    }
    words = list(command) or [os.environ.get("SHELL") or "sh"]
    where = folder if Path(folder).is_dir() else run.folder.path
    before = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the command's
    try:
        return as_status(subprocess.call(words, cwd=where, env=variables))
    except OSError as error:
        raise InvalidValue(f"'{words[0]}' cannot be run: {error.strerror}.") from None
    finally:
        signal.signal(signal.SIGINT, before)
