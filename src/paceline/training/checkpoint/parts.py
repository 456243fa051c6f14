"""A checkpoint that several ranks write: each its own files, and then the chief the manifest."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from paceline.common.heartbeat import own_heartbeat
from paceline.store.checkpoints import Checkpoints, FileDigest


@dataclass(frozen=True)
class Part:
    files: list[FileDigest] = field(default_factory=list)
    failure: str | None = None


Gather = Callable[[Part], list[Part] | None]


def write_part(
    checkpoints: Checkpoints, checkpoint_id: str, rank: int, fill: Callable[[Path], None]
) -> Part:
    """It never raises, since the other ranks wait to hear of it."""
    try:
        with checkpoints.writing_part(checkpoint_id, rank) as (folder, files):
            fill(folder)
    except Exception as error:
        return Part(failure=f"on rank {rank}, {error}")
    return Part(files)


def files_of(parts: list[Part]) -> list[FileDigest]:
    files: dict[str, FileDigest] = {}
    for part in parts:
        if part.failure:
            raise OSError(part.failure)
        for file in part.files:
            if files.setdefault(file.path, file) != file:
                raise OSError(f"two ranks have written different files named {file.path}")
    return list(files.values())


class PartWriter:
    """Of a rank other than the chief: one part at a time, in the background."""

    def __init__(self, checkpoints: Checkpoints, rank: int, gather: Gather) -> None:
        self._checkpoints, self._rank, self._gather = checkpoints, rank, gather
        self._thread: threading.Thread | None = None

    def write_in_background(
        self,
        checkpoint_id: str,
        fill: Callable[[Path], None],
        goes_ahead: Callable[[], bool],
    ) -> None:
        """Both run in the thread. `goes_ahead` gives the same answer on every rank."""

        def write() -> None:
            try:
                if goes_ahead():
                    self._gather(write_part(self._checkpoints, checkpoint_id, self._rank, fill))
            except RuntimeError:  # a rank has gone, as the loop is about to learn
                pass
            finally:
                own_heartbeat().writing = False

        own_heartbeat().writing = True
        self._thread = threading.Thread(target=write, name="checkpoint-writer")
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
            self._thread = None
