"""A launcher or a container as a process group, with its output going to the run's logs."""

import collections
import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from paceline.backends import strays
from paceline.common.hardware import oom_kills
from paceline.common.process import describe_exit, signal_me_when_parent_dies
from paceline.common.redaction import mask_all
from paceline.store.log_pump import LogPump
from paceline.store.logs import LogWriter

_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS, _FORGIVEN_AFTER_SECONDS = 10, 300, 600
_LAST_LINES_KEPT = 40


@dataclass(frozen=True)
class Command:
    argv: list[str]
    variables: Mapping[str, str]
    folder: Path
    inherited: Sequence[int] = ()
    """Descriptors to pass on."""
    is_wrapped: bool = False
    """The first word is bubblewrap, whose child is the command."""
    stdin: int = subprocess.DEVNULL


class ProcessGroup:
    def __init__(
        self, name: str, command: Command, log: LogWriter, pump: LogPump, mark: str
    ) -> None:
        self.name, self._command, self._log, self._pump = name, command, log, pump
        self._mark = f"{mark}.{name}."
        self._process: subprocess.Popen[bytes] | None = None
        self.exit_code: int | None = None
        """Of its latest run. Negative for a signal."""
        self.ending = ""
        self.last_lines: collections.deque[str] = collections.deque(maxlen=_LAST_LINES_KEPT)
        self.restarts = -1
        self._quick_exits = 0
        self._started_at = 0.0
        self.may_restart_at = 0.0
        self._oom_kills = 0
        self._start_error: OSError | ValueError | None = None

    @property
    def is_running(self) -> bool:
        return self.restarts >= 0 and self.exit_code is None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process and self.is_running else None

    def start(self) -> None:
        command = self._command
        self.restarts, self.exit_code, self._start_error = self.restarts + 1, None, None
        self._started_at, self._oom_kills = time.monotonic(), oom_kills()
        self.last_lines.clear()
        output = self._pump.open(self)
        try:
            self._process = subprocess.Popen(
                command.argv,
                env={**command.variables, strays.MARK_VARIABLE: self._mark},
                cwd=command.folder,
                stdin=command.stdin,
                stdout=output,
                stderr=output,
                pass_fds=command.inherited,
                start_new_session=True,
                preexec_fn=lambda: signal_me_when_parent_dies(signal.SIGTERM),
            )
        except (OSError, ValueError) as error:
            self._process, self._start_error = None, error
        finally:
            os.close(output)

    def write(self, texts: Sequence[str]) -> None:
        self.last_lines.extend(mask_all(texts[-_LAST_LINES_KEPT:]))
        self._log.write(texts)

    def show(self, texts: Sequence[str]) -> None:
        self._log.show(texts)

    def flush(self, *, at_once: bool) -> None:
        self._log.flush(at_once=at_once)

    def poll(self) -> bool:
        """Return True if the process has just ended."""
        if not self.is_running:
            return False
        if self._process is None:
            self.exit_code, self.ending = 127, f"could not start: {self._start_error}"
        elif (code := self._process.poll()) is not None:
            self.kill()
            strays.kill_marked(self._mark)
            self._pump.pump_what_is_there()
            is_oom = code in (-signal.SIGKILL, 137) and oom_kills() > self._oom_kills
            self.exit_code = code
            self.ending = describe_exit(-signal.SIGKILL if is_oom else code, is_oom)
        else:
            return False
        self._back_off()
        return True

    def terminate(self) -> None:
        """Send SIGTERM to the first process only, as a kubelet does."""
        if self._process is None or not self.is_running:
            return
        with contextlib.suppress(psutil.Error):
            first = psutil.Process(self._process.pid)
            if not self._command.is_wrapped:
                first.terminate()
            elif children := first.children():
                children[0].terminate()
            else:
                self.kill()  # the command has not started yet

    def kill(self) -> None:
        if self._process and self.is_running:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def is_frozen(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return bool(self.pid and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)
        return False

    def _back_off(self) -> None:
        """The first restart is immediate, then they are 10 s apart, doubling."""
        now = time.monotonic()
        if now - self._started_at > _FORGIVEN_AFTER_SECONDS:
            self._quick_exits = 0
        delay = (
            _FIRST_BACKOFF_SECONDS * 2 ** min(self._quick_exits - 1, 10) if self._quick_exits else 0
        )
        self.may_restart_at = now + min(delay, _LONGEST_BACKOFF_SECONDS)
        self._quick_exits += 1
