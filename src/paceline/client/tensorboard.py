"""The real TensorBoard, on a folder that gathers the events of some runs and folders."""

import contextlib
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from paceline.artifacts.sources import is_inside
from paceline.client.run import Run
from paceline.common.console import tell
from paceline.common.process import signal_me_when_parent_dies
from paceline.errors import PacelineError, store_errors
from paceline.store.events import EventsFromMetrics
from paceline.store.folder import Folder
from paceline.store.runs import RunFolder

_REFRESH_SECONDS = 10.0


def serve(runs: Sequence[Run | Folder], port: int | None) -> int:
    """Run TensorBoard until it ends. Return its exit status, or 0 after Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="paceline-") as folder:
        logdir = _Logdir(Path(folder), runs)
        logdir.refresh()
        argv = ["--logdir", folder, "--host", "127.0.0.1", "--load_fast", "false"]
        argv += [] if port is None else ["--port", str(port)]
        server = subprocess.Popen(
            [sys.executable, "-m", "tensorboard.main", *argv],
            preexec_fn=lambda: signal_me_when_parent_dies(signal.SIGTERM),
        )
        try:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return server.wait(_REFRESH_SECONDS)
                try:
                    logdir.refresh()
                except PacelineError as error:
                    tell(str(error))
        except KeyboardInterrupt:
            return 0
        finally:
            server.terminate()
            server.wait()


class _Logdir:
    def __init__(self, root: Path, shown: Sequence[Run | Folder]) -> None:
        self._root, self._runs = root, [each for each in shown if isinstance(each, Run)]
        self._folders = [each for each in shown if isinstance(each, Folder)]
        self._made: dict[str, EventsFromMetrics] = {}

    def refresh(self) -> None:
        with store_errors():
            for run in self._runs:
                for files in (run.files, *run.files.trials()):
                    self._gather(files, self._root / files.name)
            for folder in self._folders:
                _follow(folder, self._root / folder.path.strip("/"))

    def _gather(self, files: RunFolder, place: Path) -> None:
        if files.folder.is_local and not files.plan().shipped:
            if not place.is_symlink():
                place.symlink_to(files.tensorboard.path)
            return
        self._made.setdefault(files.name, EventsFromMetrics(files.metrics, place)).catch_up()
        for name in (name for name in files.tensorboard.names() if name.startswith("rank-")):
            _follow(files.tensorboard / name, place / name)


def events_in(folder: Folder) -> dict[str, int]:
    """Return the sizes of the event files and profiler traces in a folder, by name."""
    sizes = folder.tree()
    return {n: sizes[n] for n in sizes if ("tfevents" in n or ".trace." in n) and is_inside(n)}


def _follow(folder: Folder, place: Path) -> None:
    """Copy the event files to `place`. They only grow, so only what is new is read."""
    for name, size in events_in(folder).items():
        (copy := place / name).parent.mkdir(parents=True, exist_ok=True)
        with copy.open("ab") as file:
            if size < file.tell():
                file.seek(file.truncate(0))
            if size > file.tell():
                file.write(folder.read(name, file.tell()) or b"")
