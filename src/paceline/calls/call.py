"""The files of a call in a run's folder: the function, and what it returned or raised."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from paceline.calls import pickling
from paceline.common.redaction import mask
from paceline.errors import RunFailed
from paceline.store.folder import Format
from paceline.store.runs import RunFolder

_CALL, _PATH = "call.pickle", "path.json"
_PATH_FORMAT = Format("paceline.call")


class RemoteTraceback(Exception):
    """Shows, above the exception that `result` raises, where the rank raised it."""


def pack(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, bytes]:
    """Return the files to put into the run's `call` folder."""
    name = getattr(function, "__qualname__", "the function")
    call = pickling.dumps({name: function, "args": list(args), "kwargs": dict(kwargs)})
    installed = (sys.prefix, sys.base_prefix)
    own = [os.path.relpath(p or ".") for p in sys.path if not p.startswith(installed)]
    return {_CALL: call, _PATH: json.dumps(_PATH_FORMAT.stamp({"path": own})).encode()}


def perform(run: RunFolder, launch: int, rank: int) -> None:
    """Call the stored function in this rank, and store what it returns or raises."""
    folders = _PATH_FORMAT.parse(run.call.read(_PATH) or b"", f"{run.call}/{_PATH}")["path"]
    sys.path += [str(Path(folder).absolute()) for folder in folders if Path(folder).is_dir()]
    function, args, kwargs = pickling.loads(run.call.read(_CALL) or b"", f"{run.call}/{_CALL}")
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        with contextlib.suppress(Exception):  # its text is reported all the same
            data = pickling.dumps({"the exception": error})
            if mask(text := data.decode(errors="replace")) == text:
                run.call.write(_error_file(launch, rank), data)
        raise
    if rank == 0:
        run.call.write(_result_file(launch), pickling.dumps({"the return value": result}))


def read_result(run: RunFolder, launch: int) -> Any:
    """Return the function's return value, or None if it left through `sys.exit`."""
    name = _result_file(launch)
    data = run.call.read(name)
    return pickling.loads(data, f"{run.call}/{name}")[0] if data else None


def read_error(run: RunFolder, launch: int, rank: int | None, message: str) -> BaseException:
    """Return the exception that the rank raised or, if it cannot be rebuilt here, a RunFailed."""
    with contextlib.suppress(Exception):
        name = _error_file(launch, rank)
        error: BaseException = pickling.loads(run.call.read(name) or b"", name)[0]
        if type(error).__name__ in message:  # not the one of an earlier attempt
            return error
    return RunFailed(message)


def _result_file(launch: int) -> str:
    return f"result.launch-{launch}.pickle"


def _error_file(launch: int, rank: int | None) -> str:
    return f"error.launch-{launch}.rank-{rank}.pickle"
