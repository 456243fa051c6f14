"""See to it that the run has a graph of the model for its checkpoints, for `paceline serve`."""

import contextlib
import functools
import threading
import time

import torch

from paceline.capture import attributes
from paceline.capture.calls import CallWatcher, bare
from paceline.capture.fork import Capture
from paceline.common.heartbeat import Phase, own_heartbeat
from paceline.store.graphs import Graph, record_in
from paceline.training.current_run import CurrentRun
from paceline.training.replica import drop_autocast

_SECONDS_AT_THE_END, _SECONDS_AFTER_A_SIGNAL = 50.0, 5.0


class GraphKeeper:
    """The chief's. No failure in here reaches training: registration names what is missing."""

    def __init__(self, model: torch.nn.Module, run: CurrentRun) -> None:
        self._model, self._run = bare(model), run
        self.watcher = CallWatcher(self._model)
        self._saved: dict[str, str] = {}
        self._graph: Graph | None = None
        self._capture: Capture | None = None
        self._thread: threading.Thread | None = None

    def note_checkpoint(self) -> dict[str, str]:
        """Return the model's attributes, for the manifest, and capture it if they are new."""
        self.watcher.stop()
        self._saved = {}
        with contextlib.suppress(Exception):
            self._saved = attributes.digests(self._model)
        self._start_if_needed()
        return self._saved

    def finish(self, *, is_in_a_hurry: bool) -> None:
        """Wait for the graph of the last checkpoint."""
        seconds = _SECONDS_AFTER_A_SIGNAL if is_in_a_hurry else _SECONDS_AT_THE_END
        deadline = time.monotonic() + seconds
        for _ in range(2):  # the one under way may be for an earlier checkpoint
            self._start_if_needed()
            while self._thread and self._thread.is_alive() and time.monotonic() < deadline:
                own_heartbeat().beat(Phase.SAVING)
                self._thread.join(0.1)

    def close(self) -> None:
        self.watcher.stop()
        capture, self._capture = self._capture, None
        if capture:
            capture.kill()

    def _start_if_needed(self) -> None:
        launch, saved, model = self._run.plan.launch, self._saved, self._model
        is_busy = self._thread and self._thread.is_alive()
        if is_busy or not saved or (self._graph and self._graph.fits(launch, saved)):
            return
        with contextlib.suppress(Exception):
            prepare = functools.partial(drop_autocast, model)
            self._capture = capture = Capture(model, self.watcher.calls, launch, saved, prepare)
            self._thread = threading.Thread(target=self._store, args=(capture, saved), daemon=True)
            self._thread.start()

    def _store(self, capture: Capture, saved: dict[str, str]) -> None:
        graphs, launch = self._run.files.graphs, self._run.plan.launch
        with contextlib.suppress(Exception), contextlib.closing(capture):
            earlier = graphs.find(launch, saved)  # of an attempt before this one
            if earlier and (graph := record_in(earlier).read()) and not graph.failure:
                capture.kill()
                capture.wait()
                self._graph = graph
                return
            graph = capture.wait()
            if self._capture is capture:
                graphs.add(capture.folder, launch)
                self._graph = graph
