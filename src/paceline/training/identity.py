"""Tell which of a run's trainings a call belongs to, from where the script stands."""

import ast
import contextlib
import functools
import hashlib
import linecache
import sys
from collections.abc import Iterator
from pathlib import Path, PurePath
from types import FrameType

import numpy as np

from paceline.store.trainings import Call, Training
from paceline.training.current_run import current_run

_NOT_THE_SCRIPTS = (str(Path(__file__).parents[1]), f"{sys.base_prefix}/lib", "<frozen")
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def claim_training(models: object = None) -> int:
    """On the chief: the number of the calling training. `models` tells stages apart."""
    if (run := current_run()) is None:
        return 0
    frames = list(_frames_of_the_script())
    lines = [linecache.getline(f.f_code.co_filename, f.f_lineno).strip() for f in frames]
    call = Call(
        Path(sys.argv[0]).name,
        loops=_digest([value for frame in frames for value in _loop_values(frame)]),
        stage=_digest([[frame.f_code.co_name for frame in frames], models]),
        words=_digest([sys.argv[1:], lines]),
    )
    attempt = len(run.files.attempts.history())
    return run.files.trainings.claim(Training(call, run.plan.launch, attempt))


def finish_training(number: int) -> None:
    if run := current_run():
        run.files.trainings.finish(number)


def _frames_of_the_script() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        name = frame.f_code.co_filename
        if not name.startswith(_NOT_THE_SCRIPTS) and "-packages" not in name:
            yield frame
        frame = frame.f_back


def _loop_values(frame: FrameType) -> Iterator[object]:
    variables = frame.f_locals
    for first, last, names in _loops_in(frame.f_code.co_filename):
        if first <= frame.f_lineno <= last:
            yield from (variables[name] for name in names if name in variables)


@functools.cache
def _loops_in(file: str) -> list[tuple[int, int, list[str]]]:
    """The lines of each loop's body, and its variables."""
    loops = []
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.For):
                first, targets = node.body[0].lineno, [node.target]
            elif isinstance(node, _COMPREHENSIONS):
                first, targets = node.lineno, [each.target for each in node.generators]
            else:
                continue
            parts = (part for target in targets for part in ast.walk(target))
            names = [part.id for part in parts if isinstance(part, ast.Name)]
            loops.append((first, node.end_lineno or first, names))
    return loops


def _digest(value: object) -> str:
    return hashlib.sha256(repr(_stable(value)).encode()).hexdigest()[:16]


def _stable(value: object, depth: int = 5) -> object:
    """What is the same in every process. Of other objects, that is only their type."""
    if isinstance(value, str | int | float | PurePath | np.generic):
        return str(value)
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return hashlib.sha256(value.tobytes()).hexdigest()
    if depth and isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else value
        return [_stable(item, depth - 1) for item in items]
    return getattr(value, "__name__", type(value).__name__)
