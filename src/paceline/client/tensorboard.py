"""The real TensorBoard, on a folder that gathers the events of some runs."""

import contextlib
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from paceline.client.run import Run
from paceline.errors import PacelineError, store_errors
from paceline.lifeline import signal_me_when_parent_dies
from paceline.store.copying import copy_folder
from paceline.store.events import EventsFromMetrics
from paceline.store.folder import Folder
from paceline.store.runs import RunFolder
from paceline.words import tell

_REFRESH_SECONDS = 10.0


def serve(runs: Sequence[Run], port: int | None) -> int:
    """TensorBoard's exit status, or 0 after Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="paceline-") as folder:
        gathered = _Gathered(Path(folder), runs)
        gathered.refresh()
        words = ["--logdir", folder, "--host", "127.0.0.1", "--load_fast", "false"]
        words += [] if port is None else ["--port", str(port)]
        server = subprocess.Popen(
            [sys.executable, "-m", "tensorboard.main", *words],
            preexec_fn=lambda: signal_me_when_parent_dies(signal.SIGTERM),
        )
        try:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return server.wait(_REFRESH_SECONDS)
                try:
                    gathered.refresh()
                except PacelineError as error:
                    tell(str(error))
        except KeyboardInterrupt:
            return 0
        finally:
            server.terminate()
            server.wait()


class _Gathered:
    def __init__(self, root: Path, runs: Sequence[Run]) -> None:
        self._root, self._runs = root, runs
        self._made: dict[str, EventsFromMetrics] = {}

    def refresh(self) -> None:
        with store_errors():
            for files in (
                each for run in self._runs for each in (run._files, *run._files.trials())
            ):
                self._gather(files, self._root / files.name)

    def _gather(self, files: RunFolder, place: Path) -> None:
        if files.folder.is_local and not files.plan().shipped:
            if not place.is_symlink():
                place.symlink_to(files.tensorboard.path)
            return
        self._made.setdefault(files.name, EventsFromMetrics(files.metrics, place)).catch_up()
        for name in (name for name in files.tensorboard.names() if name.startswith("rank-")):
            copy_folder(files.tensorboard / name, Folder.at(place / name))
