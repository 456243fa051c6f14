"""A local folder whose changes are sent to an object store, since scripts write to paths."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from paceline.store.copying import copy_folder
from paceline.store.folder import Folder
from paceline.store.runs import RunFolder

_SEND_SECONDS = 5.0
_PATIENCE_SECONDS = 600.0


class Mirror:
    def __init__(self, root: Path, run: RunFolder) -> None:
        self._root, self._home = root, run.folder
        copy_folder(run.output, Folder.at(root) / run.output.name)
        self._sent = self._scan()

    def send_changes(self) -> None:
        now = self._scan()
        for name, state in now.items():
            if self._sent.get(name) != state:
                with contextlib.suppress(FileNotFoundError):
                    self._home.fs.put_file(str(self._root / name), f"{self._home.path}/{name}")
                self._sent[name] = state
        for name in self._sent.keys() - now.keys():
            self._home.delete(name)
            del self._sent[name]

    def _scan(self) -> dict[str, tuple[int, int]]:
        states = {}
        for path in filter(Path.is_file, self._root.rglob("*")):
            with contextlib.suppress(FileNotFoundError):
                facts = path.stat()
                states[path.relative_to(self._root).as_posix()] = (facts.st_size, facts.st_mtime_ns)
        return states


@contextlib.contextmanager
def mirrored(root: Path, run: RunFolder) -> Iterator[None]:
    """The run's output is there inside the block, and whatever has changed is stored after it."""
    mirror, done = Mirror(root, run), threading.Event()

    def keep_sending() -> None:
        while not done.wait(_SEND_SECONDS):
            with contextlib.suppress(OSError):  # the next round tries again
                mirror.send_changes()

    sender = threading.Thread(target=keep_sending, name="mirror", daemon=True)
    sender.start()
    try:
        yield
    finally:
        done.set()
        sender.join()
        _send_the_last(mirror)


def _send_the_last(mirror: Mirror) -> None:
    """What is not sent now goes with the pod, so an outage is waited out."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(ConnectionError):  # after the client's own pauses
            return mirror.send_changes()
    return mirror.send_changes()
