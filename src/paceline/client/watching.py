"""Follow a run until it comes to rest, through broken connections."""

import time
from collections.abc import Iterator

from paceline.backends.base import Backend
from paceline.common.console import tell
from paceline.errors import Unreachable, store_errors
from paceline.job.status import RunStatus
from paceline.store.logs import LogLine, LogReader

_LOCAL_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.1, 0.5


def watch(backend: Backend, reader: LogReader | None) -> Iterator[tuple[RunStatus, list[LogLine]]]:
    """The status and the new lines, again and again. It tells why the run is held up, if it is.

    Only the first look may fail: after it, the last status is repeated until the cluster answers.
    """
    status: RunStatus | None = None
    is_cut_off, told = False, set[tuple[str, str]]()
    while True:
        lines: list[LogLine] = []
        try:
            with store_errors():
                seen = backend.status()
                if reader and not seen.is_waiting_for_pods:
                    lines = list(reader.read())
            status, is_cut_off = seen, False
        except Unreachable as error:
            if status is None:
                raise
            if not is_cut_off:
                tell(f"{error} Trying again.")
            is_cut_off = True
        tell(*(str(each) for each in status.problems if (each.kind, each.remedy) not in told))
        told |= {(each.kind, each.remedy) for each in status.problems}
        yield status, lines
        if not status.state.is_active:
            return
        time.sleep(_REMOTE_POLL_SECONDS if backend.is_remote else _LOCAL_POLL_SECONDS)
