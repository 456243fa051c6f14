"""What the client needs from the backend of one run."""

from collections.abc import Sequence
from typing import Protocol

from paceline.job.status import RunStatus
from paceline.store.runs import RunFolder


class Backend(Protocol):
    @property
    def files(self) -> RunFolder:
        """The run's home."""

    @property
    def is_remote(self) -> bool: ...

    def status(self) -> RunStatus: ...

    def stop(self, *, kill: bool, interrupt: bool = False) -> None:
        """Ask an active run to save and suspend. With `kill`, it does not save."""

    def scale(self, nodes: int) -> None: ...

    def shell(self, pod: str | None, command: Sequence[str]) -> int:
        """The exit status of a command, or of a shell, where the run's ranks work."""

    def remove(self, *, force: bool) -> None: ...
