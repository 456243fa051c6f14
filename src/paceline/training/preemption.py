"""Turn SIGTERM and Ctrl-C into a flag, so that the loop can save before it leaves."""

import signal
import threading
from types import FrameType
from typing import Any, NoReturn

from paceline.common.heartbeat import own_heartbeat
from paceline.job.plan import EXIT_REPLACE_ME

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Preemption:
    def __init__(self) -> None:
        self.signal = 0
        self._is_leaving = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Preemption":
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._is_leaving:
            return  # a repeated SIGTERM must not cut the script's own clean-up short
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.signal and kind in (None, GeneratorExit):
            signal.raise_signal(self.signal)  # it came too late for the loop to act on

    def leave(self, agreed_signal: int) -> NoReturn:
        """After the save: end as the signal would have, but through Python's clean-up."""
        if agreed_signal == signal.SIGINT:
            self.signal = 0
            raise KeyboardInterrupt
        self._is_leaving = own_heartbeat().preempted = True
        raise SystemExit(EXIT_REPLACE_ME)

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
