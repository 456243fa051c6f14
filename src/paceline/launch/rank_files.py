"""The files through which a rank reports to its launcher: its heartbeat, stack and error."""

import contextlib
import re
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from paceline.common.heartbeat import PEER_HAS_GONE
from paceline.common.redaction import mask
from paceline.errors import Changed, Diverged, InvalidHP, PacelineError, UnusedValues, UsageError
from paceline.store.attempts import RankError
from paceline.store.folder import Folder, Format, JsonFile

_ERROR_FILE = "rank-error.json"
DUMP_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2
"""Makes a rank write the stacks of its threads to `RankFiles.stack`."""
_PACKAGE = str(Path(__file__).parents[1])
_LONGEST_TEXT = 20_000
_KINDS: dict[type, str] = {Changed: "change", Diverged: "divergence", UnusedValues: "unused"}
# How gloo, NCCL and the store say that another process has gone.
_PEER_IS_GONE = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Connection refused|Broken pipe|Socket closed"
    r"|remote process exited|Connection was likely closed|[Ff]ailed to recv|connectFullMesh failed"
    r"|NCCL communicator was aborted|Socket unexpectedly closed"
)
_FROM_TORCH = re.compile(r"gloo|Gloo|NCCL|c10d|TCPStore")


@dataclass(frozen=True)
class RankFiles:
    folder: Path

    @property
    def heartbeat(self) -> Path:
        return self.folder / "heartbeat"

    @property
    def stack(self) -> Path:
        return self.folder / "stack.txt"

    def write_error(self, error: RankError) -> None:
        with contextlib.suppress(OSError):  # the exit status still tells of it
            self._error.write(error, durable=False)

    def read_error(self) -> RankError | None:
        return self._error.read() if (self.folder / _ERROR_FILE).exists() else None

    def read_stack(self) -> str | None:
        return (self.stack.read_text(errors="replace") or None) if self.stack.exists() else None

    @property
    def _error(self) -> JsonFile[RankError]:
        return JsonFile(Folder.at(self.folder), _ERROR_FILE, Format("paceline.error"), RankError)


def report_exception(error: BaseException, files: RankFiles) -> None:
    """Record the exception that ends this rank, and print it."""
    described = traceback.TracebackException.from_exception(error)
    frames = described.stack
    while len(frames) > 1 and _is_ours(frames[0].filename):
        del frames[0]
    summary = f"{type(error).__name__}: {error}".removesuffix(": ")
    if "in DataLoader worker process" in summary:  # its own message comes after a second traceback
        summary = f"{summary.strip().splitlines()[-1]} (in a loader worker)"
    if isinstance(error, PacelineError):  # its message stands alone
        users = [f for f in frames if not _is_ours(f.filename) and "-packages" not in f.filename]
        users = [
            frame for frame in users if not frame.filename.startswith(sys.base_prefix + "/lib")
        ]
        is_placed = isinstance(error, UsageError) and type(error) not in _KINDS and users
        summary = f"{users[-1].filename}:{users[-1].lineno}: {error}" if is_placed else str(error)
    record = RankError(
        time=time.time(),
        summary=mask(summary)[:_LONGEST_TEXT],
        traceback=""
        if isinstance(error, PacelineError)
        else _cut(mask("".join(described.format()))),
        place=f"{type(error).__name__} at {frames[-1].filename}:{frames[-1].lineno}",
        is_mistake=isinstance(error, UsageError),
        kind=_KINDS.get(type(error)),
        is_consequence=_is_consequence(error),
    )
    with contextlib.suppress(Exception):  # the script may have closed or replaced it
        sys.stdout.flush()  # an unfinished line comes before the traceback
    files.write_error(record)
    if record.is_consequence:
        print("paceline: lost contact with another rank", file=sys.stderr)
    elif sys.excepthook is not sys.__excepthook__ and "torch" not in sys.excepthook.__module__:
        sys.excepthook(type(error), error, error.__traceback__)
    else:
        print(record.traceback, end="", file=sys.stderr)


def report_exit(request: SystemExit, files: RankFiles) -> int:
    """Record the reason that `sys.exit` was given, if any, and return the exit status."""
    if isinstance(request.__cause__, InvalidHP):
        summary = mask(f"the trial rejected its hyperparameters: {request.__cause__}")
        files.write_error(RankError(time.time(), summary, "", "InvalidHP", is_rejection=True))
    if request.code is None or isinstance(request.code, int):
        return (request.code or 0) & 0xFF
    summary = mask(str(request.code))[:_LONGEST_TEXT]
    files.write_error(RankError(time.time(), summary, "", "sys.exit"))
    print(request.code, file=sys.stderr)
    return 1


def _is_ours(filename: str) -> bool:
    return filename.startswith((_PACKAGE, "<frozen")) or filename.endswith("/runpy.py")


def _is_consequence(error: BaseException) -> bool:
    """Return True if the error only says that another rank has gone.

    The first exception of the chain decides, since clean-up code often fails after it.
    """
    seen = {id(error)}
    while (earlier := error.__context__) and id(earlier) not in seen:
        seen.add(id(earlier))
        error = earlier
    if PEER_HAS_GONE in str(error):
        return True
    is_distributed = type(error).__name__.startswith("Dist") or _FROM_TORCH.search(str(error))
    return bool(
        isinstance(error, RuntimeError) and is_distributed and _PEER_IS_GONE.search(str(error))
    )


def _cut(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}"
