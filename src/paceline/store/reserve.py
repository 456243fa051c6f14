"""Room that a local run keeps on its disk, so that it can still say how it has ended."""

import contextlib
import os

from paceline.errors import DISK_ERRORS, disk_trouble
from paceline.store.folder import Folder

_NAMES = (".reserve-1", ".reserve-2")
_BYTES = 32 * 2**10
_PROBE = ".room"


class Reserve:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def fill(self) -> None:
        for name in _NAMES:
            self._folder.write(name, os.urandom(_BYTES), durable=False)  # zeros may be compressed

    def trouble(self) -> str | None:
        """Why the disk takes no writes just now, if it takes none."""
        try:
            if self._folder.is_local:
                self._folder.write(_PROBE, bytes(_BYTES), durable=False)
                self._folder.delete(_PROBE)
        except OSError as error:
            return disk_trouble(error, self._folder) if error.errno in DISK_ERRORS else None
        return None

    def spend_if_full(self, *, all_of_it: bool = False) -> None:
        """One part is for the launchers, and the other for the run's last status."""
        if self.trouble():
            with contextlib.suppress(OSError):
                for name in _NAMES[: 1 + all_of_it]:
                    self._folder.delete(name)
