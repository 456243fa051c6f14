"""What the client needs from a backend."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from paceline.backends.status import RunStatus
from paceline.store.runs import RunFolder, Store

if TYPE_CHECKING:
    from paceline.job.job import Composed, Job


class Backend(Protocol):
    def create(
        self, store: Store, composed: "Composed", *, exact_name: bool, detach: bool
    ) -> tuple[RunFolder, list[str]]:
        """Make the run and start it, with notes for the user. Undetached, it dies with us."""

    def relaunch(
        self, run: RunFolder, revise: "Callable[[Job], Composed]", *, detach: bool
    ) -> list[str]:
        """Start a run that is at rest again. Returns notes for the user."""

    def update(self, run: RunFolder, change: "Callable[[Job], Job]") -> None:
        """Change the job of an active run."""

    def kill(self, run: RunFolder) -> None:
        """End the run's processes without a save."""

    def status(self, run: RunFolder) -> RunStatus: ...

    def remove(self, run: RunFolder) -> None: ...
