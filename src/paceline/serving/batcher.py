"""The one thread that runs models. It takes whatever is waiting as a batch, without a timer."""

import asyncio
import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from paceline.serving.examine import rows_of
from paceline.serving.model import Model
from paceline.serving.signature import GRAPH, Arrays

_QUICK_SECONDS = 0.003


@dataclass
class _Waiting:
    model: Model
    inputs: Arrays
    future: "asyncio.Future[Arrays]"
    rows: int
    kind: object
    """Requests of one kind may share a batch. None for one that may not."""


class Batcher:
    def __init__(self, note_batch: Callable[[int], object]) -> None:
        self._note_batch = note_batch
        self._arrived: list[_Waiting] = []
        self._queue: list[_Waiting] = []
        self._change = threading.Condition()
        self._is_closed = self._is_busy = False
        self._quick: object = None
        """The rows and the kind of the last request that came alone, if it took next to no time."""
        threading.Thread(target=self._work, name="model", daemon=True).start()

    def submit(self, model: Model, inputs: Arrays) -> "asyncio.Future[Arrays]":
        loop, first, kind = asyncio.get_running_loop(), next(iter(inputs.values())), None
        rows = len(first) if first.ndim else 1
        if model.signature.batches:
            kind = model.version.number, {name: array.shape[1:] for name, array in inputs.items()}
        if not self._arrived:  # the requests that the loop has at hand go over together
            loop.call_soon(self._hand_over)
        self._arrived.append(waiting := _Waiting(model, inputs, loop.create_future(), rows, kind))
        return waiting.future

    def close(self) -> None:
        with self._change:
            self._is_closed = True
            self._change.notify()

    def _hand_over(self) -> None:
        (first, *others), self._arrived = self._arrived, []
        with self._change:
            is_alone = not (others or self._queue or self._is_busy)
            if not is_alone or self._quick != (first.rows, first.kind):
                self._queue += [first, *others]
                self._change.notify()
                return
        _deliver([first], self._timed_results([first]))  # waking the thread would take as long

    def _work(self) -> None:
        while self._answer_next():  # in a call, so that no variable keeps an old model in memory
            pass

    def _answer_next(self) -> bool:
        with self._change:
            self._is_busy = False
            self._change.wait_for(lambda: self._queue or self._is_closed)
            if self._is_closed:
                return False
            batch, self._is_busy = self._take(), True
        results = self._timed_results(batch)
        batch[0].future.get_loop().call_soon_threadsafe(_deliver, batch, results)
        return True

    def _take(self) -> list[_Waiting]:
        """Take the oldest request, and the later ones of its kind that fit beside it."""
        first, *others = self._queue
        batch, room, self._queue = [first], first.model.max_batch - first.rows, []
        for each in others:
            if first.kind is not None and each.rows <= room and each.kind == first.kind:
                batch.append(each)
                room -= each.rows
            else:
                self._queue.append(each)
        return batch

    def _timed_results(self, batch: list[_Waiting]) -> list[Arrays | BaseException]:
        began, first = time.perf_counter(), batch[0]
        results = self._results(batch)
        # A graph's time follows from its shapes, whereas a handler may wait for anything.
        is_steady = first.kind and first.model.signature.platform == GRAPH
        is_quick = is_steady and len(batch) == 1 and time.perf_counter() - began < _QUICK_SECONDS
        self._quick = (first.rows, first.kind) if is_quick else None
        return results

    def _results(self, batch: list[_Waiting]) -> list[Arrays | BaseException]:
        model, ends = batch[0].model, [*itertools.accumulate(each.rows for each in batch)]
        self._note_batch(ends[-1])
        try:
            if len(batch) == 1:
                return [model.predict(batch[0].inputs)]
            joined = {
                k: np.concatenate([each.inputs[k] for each in batch]) for k in batch[0].inputs
            }
            outputs = model.predict(joined)
            if all(array.shape[:1] == (ends[-1],) for array in outputs.values()):
                return [rows_of(outputs, *span) for span in zip([0, *ends], ends, strict=False)]
        except BaseException as error:  # a handler may even call sys.exit
            if len(batch) == 1:
                return [error]
        half = len(batch) // 2  # until the request that is at fault fails alone
        return self._results(batch[:half]) + self._results(batch[half:])


class ModelFailed(Exception):
    """Its cause is what the model has raised."""


def _deliver(batch: list[_Waiting], results: list[Arrays | BaseException]) -> None:
    for waiting, result in zip(batch, results, strict=True):
        if waiting.future.done():
            continue
        if isinstance(result, BaseException):
            failure = ModelFailed()
            failure.__cause__ = result
            waiting.future.set_exception(failure)
        else:
            waiting.future.set_result(result)
