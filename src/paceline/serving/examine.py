"""Find a model's signature by trying it: what it gives, and whether its rows can share a batch."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from paceline.capture.probes import answer_of, are_close, named_outputs
from paceline.serving.graph import common_shape
from paceline.serving.runner import NotServable, Runner, to_numpy
from paceline.serving.signature import DATATYPES, FREE, Arrays, Signature, TensorSpec
from paceline.store.graphs import Answer

_OTHER_KERNELS, _HALF_PRECISION = 1e-4, 3e-2
_OTHER_MACHINE = 2e-2  # a GPU convolves in TF32


def examine(runner: Runner) -> Signature:
    if not runner.examples:
        note = (
            "without an EXAMPLE in a handler, it is neither checked nor warmed up, and takes one "
            "request at a time."
        )
        return Signature(runner.platform, notes=[*runner.notes, note])
    example = runner.examples[0]
    first, again = runner.run(example), runner.run(example)
    if not first:
        raise NotServable("it gives no output. Return a tensor, an array, strings or a dict.")
    is_random = not _are_alike(first, again, _OTHER_KERNELS)
    results, notes = [first, *map(runner.run, runner.examples[1:])], list(runner.notes)
    batches = doubles = False
    reason = "a row's answer may depend on the others"
    if is_random:
        notes.append("it draws random numbers in eval mode, so its answers vary from call to call.")
    elif all(spec.shape[:1] == [FREE] for spec in runner.inputs):
        try:
            batches, doubles = _rows_are_independent(runner, results)
        except Exception:
            reason = f"it fails on the made-up rows that would show whether {reason}"
            with contextlib.suppress(Exception):  # to see which sizes follow the rows
                results.append(runner.run({k: np.concatenate([v, v]) for k, v in example.items()}))
    if not batches:
        notes.append(f"requests are not batched, since {reason}.")
    outputs = [
        TensorSpec(
            name,
            DATATYPES[array.dtype],
            common_shape([r[name].shape for r in results if name in r]),
        )
        for name, array in first.items()
    ]
    answers = [] if is_random else _answers(first)
    shapes = {name: list(array.shape) for name, array in example.items()}
    if batches:
        shapes = {name: [1, *shape[1:]] for name, shape in shapes.items()}
    inputs = [dataclasses.replace(spec, example=shapes.get(spec.name)) for spec in runner.inputs]
    return Signature(runner.platform, inputs, outputs, batches, doubles, notes, answers)


def check_answers(runner: Runner, signature: Signature) -> None:
    """Warm the model up, and compare its answers with those at its registration."""
    for example in runner.examples[:1]:
        found, expected = _answers(runner.run(example)), signature.answers
        tolerance = max(_OTHER_MACHINE, 3 * _tolerance(runner))
        is_same = len(found) == len(expected) and all(
            are_close(own.values, other.values, tolerance)
            for own, other in zip(expected, found, strict=True)
        )
        if expected and not is_same:
            raise NotServable(
                "it answers otherwise than when it was registered. Serve it with the libraries and "
                "the files that it had then."
            )


def _answers(outputs: Arrays) -> list[Answer]:
    return [answer_of(array) for array in outputs.values() if array.dtype.kind == "f"]


def _rows_are_independent(runner: Runner, results: list[Arrays]) -> tuple[bool, bool]:
    """Return that, and whether a single row must be doubled. Their outputs go into `results`."""
    batch = {name: _unlike_rows(array) for name, array in runner.examples[0].items()}
    (rows,) = {len(array) for array in batch.values()}

    @torch.inference_mode()
    def run(pick: Any) -> Arrays:
        """With the model's own outputs, since a label seldom shows a small change."""
        raw = runner.forward({name: array[pick] for name, array in batch.items()})
        own = {k: v for k, v in named_outputs(raw).items() if isinstance(v, torch.Tensor)}
        inner = {f"\0{name}": to_numpy(name, value) for name, value in own.items()}
        results.append(outputs := runner.finish(raw))
        return {**inner, **outputs}

    def holds(alone: Callable[[int], Arrays]) -> bool:
        with contextlib.suppress(Exception):
            return all(
                _are_alike(rows_of(together, row, row + 1), alone(row), _tolerance(runner))
                for row in range(rows)
            )
        return False

    together = run(slice(None))
    is_telling = any(
        array.dtype.kind == "f" and np.isfinite(array).any() for array in together.values()
    )
    if not is_telling or any(array.shape[:1] != (rows,) for array in together.values()):
        return False, False
    if holds(lambda row: run([row])):
        return True, False
    doubles = holds(lambda row: rows_of(run([row, row]), 0, 1))
    return doubles, doubles


def _unlike_rows(array: np.ndarray) -> np.ndarray:
    """Add rows of another scale or length, which show a maximum or a padding over the batch."""
    rows, last = array[:4], array[-1:]
    if array.dtype.kind == "f":
        return np.concatenate([rows, last / 8, last * 8])
    if array.dtype.kind == "O":
        longer = np.frompyfunc(lambda x: f"{x} {x} {x}" if isinstance(x, str) else x, 1, 1)(last)
        return np.concatenate([rows, last, longer])
    least = np.full_like(last, array.min())
    lower = last if array.dtype.kind == "b" else least + (last - least) // 2
    return np.concatenate([rows, lower, last])


def rows_of(outputs: Mapping[str, np.ndarray], start: int, end: int) -> Arrays:
    return {name: array[start:end] for name, array in outputs.items()}


def _are_alike(first: Arrays, second: Arrays, tolerance: float) -> bool:
    return first.keys() == second.keys() and all(
        are_close(array, second[name], tolerance)
        if array.dtype.kind == "f"
        else np.array_equal(array, second[name])
        for name, array in first.items()
    )


def _tolerance(runner: Runner) -> float:
    return _HALF_PRECISION if runner.is_half else _OTHER_KERNELS
