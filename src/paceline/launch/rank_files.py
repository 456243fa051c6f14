"""The files through which a rank tells its launcher how it fares."""

import contextlib
import signal
from dataclasses import dataclass
from pathlib import Path

from paceline.store.attempts import RankError
from paceline.store.folder import Folder, Format, JsonFile

_ERROR_FILE = "rank-error.json"
DUMP_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2
"""Makes a rank write the stacks of its threads to `RankFiles.stack`."""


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
