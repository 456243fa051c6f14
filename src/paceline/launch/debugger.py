"""`breakpoint()` in a rank: pdb, on the terminal that `paceline run` was started from."""

import fcntl
import os
import pdb
import sys
import time
from typing import Any, TextIO

from paceline.common.heartbeat import own_heartbeat
from paceline.job.plan import TERMINAL_VARIABLE

_SECONDS_FOR_OUTPUT_TO_ARRIVE = 0.4  # it goes through the store, and would land on the prompt


def set_trace(*_: Any, header: str | None = None, **__: Any) -> None:
    frame = sys._getframe(1)
    try:
        terminal = os.open(os.environ[TERMINAL_VARIABLE], os.O_RDWR | os.O_NOCTTY)
    except (KeyError, OSError):
        place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        print(f"paceline: the run has no terminal, so it passes the breakpoint at {place}")
        return
    if header:
        print(header)
    _Debugger(os.fdopen(terminal), os.fdopen(os.dup(terminal), "w", 1)).set_trace(frame)


class _Debugger(pdb.Pdb):
    def __init__(self, keyboard: TextIO, screen: TextIO) -> None:
        super().__init__(stdin=keyboard, stdout=screen, nosigint=True)
        self._keyboard = keyboard
        if int(os.environ.get("WORLD_SIZE") or 1) > 1:
            self.prompt = f"(Pdb, rank {os.environ.get('RANK')}) "

    def interaction(self, *args: Any, **kwargs: Any) -> None:
        """Lock the terminal, to keep other ranks and the command's progress bar off it."""
        own_heartbeat().is_in_debugger = True
        fcntl.flock(self._keyboard, fcntl.LOCK_EX)
        try:
            time.sleep(_SECONDS_FOR_OUTPUT_TO_ARRIVE)
            super().interaction(*args, **kwargs)
        finally:
            fcntl.flock(self._keyboard, fcntl.LOCK_UN)
            own_heartbeat().is_in_debugger = False

    def _cmdloop(self) -> None:
        self.cmdloop()  # pdb would swallow the KeyboardInterrupt that stops the run
