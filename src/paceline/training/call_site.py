"""Where a call stands in the script, and the settings that the script has chosen on its way there.

Values leave this module as digests, since they may be secrets.
"""

import argparse
import ast
import contextlib
import dataclasses
import functools
import hashlib
import linecache
import re
import sys
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from paceline.store.trainings import CONDITION, SEED, Call, Repeats, Setup

_PACELINE = str(Path(__file__).parents[1])
_NOT_THE_SCRIPTS = (_PACELINE, f"{sys.base_prefix}/lib", "<frozen")
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MOST_ITEMS = 200
# Times, drawn seeds, ids and temporary paths differ in each process, and are no settings.
_LARGEST_SETTING, _LARGEST_FRACTION = 10**6, 100
_UNSTEADY_TEXT = re.compile(r"\d\d[-:_.h]\d\d[-:_.m]\d\d|\d{6}|[0-9a-f]{8}|/tmp\w{8}")
_UNSTEADY_CODE = re.compile(r"\b(time|perf_counter|monotonic|now|uuid\d|getpid)(_ns)?\(")

_trained: "weakref.WeakSet[Any]" = weakref.WeakSet()


class _Loop(NamedTuple):
    first: int
    last: int
    names: list[str]
    """The variables of a `for`, or those in the condition of a `while`."""
    is_while: bool


class _Source(NamedTuple):
    loops: list[_Loop]
    assignments: list[tuple[int, str, bool]]
    """The line, the name, and whether the value comes from a clock."""


class CallSite:
    """The present call. Do not keep one, as it holds the script's frames."""

    def __init__(self) -> None:
        stack = list(_stack())[::-1]
        self._own = [frame for frame in stack if _is_the_scripts(frame)][::-1]
        # Libraries count where they call the script back, as a search calls its objective.
        between = (
            stack[stack.index(self._own[-1]) : stack.index(self._own[0]) + 1] if self._own else []
        )
        self._frames = [each for each in between if not _file(each).startswith(_PACELINE)]

    @property
    def script(self) -> str:
        return Path(sys.argv[0]).name

    def call(self, shapes: object = None) -> Call:
        lines = [linecache.getline(_file(each), each.f_lineno).strip() for each in self._own]
        return Call(
            self.script,
            loops=_digest(list(self._loop_variables(of_while=False))),
            stage=_digest([[frame.f_code.co_name for frame in self._own], shapes]),
            words=_digest([sys.argv[1:], lines]),
        )

    def counters(self) -> list[str]:
        """Return what tells the passes of a loop without `for` variables apart, if anything."""
        found = [_count(each) for each in self._loop_variables(of_while=True)] + [self._trial()]
        return [_digest(each) for each in found if each is not None]

    def setup(self, models: Iterable[Any], holders: Mapping[str, object], ranks: int) -> Setup:
        """`holders` have further settings, as optimizers and a trainer's arguments do."""
        repeats, settings = self._repeats(), _of_models(models)
        others = dict(_opened({**dict(self._variables()), **holders}))
        settings |= {name: value for name, value in others.items() if isinstance(value, float)}
        variables = {}
        if repeats is Repeats.UNCOUNTED:
            variables = {name: value for name, value in others.items() if name not in settings}
            variables[CONDITION] = self.counters()
            if (torch := sys.modules.get("torch")) and is_setting(torch.initial_seed()):
                variables[SEED] = torch.initial_seed()
        return Setup(repeats, self._trial(), ranks, _digests(settings), _digests(variables))

    def _repeats(self) -> Repeats:
        loops = [(frame, loop) for frame in self._frames for loop in _loops_around(frame)]
        if any(loop.is_while or frame not in self._own for frame, loop in loops):
            return Repeats.UNCOUNTED
        return Repeats.COUNTED if loops else Repeats.NEVER

    def _trial(self) -> int | None:
        """Return the id of a trial that the script holds, as one of Optuna's."""
        held = (getattr(value, "__dict__", {}).get("_trial_id") for _, value in self._variables())
        return next((each for each in held if isinstance(each, int)), None)

    def _loop_variables(self, *, of_while: bool) -> Iterator[object]:
        for frame in self._own:
            values = {**frame.f_globals, **frame.f_locals} if of_while else frame.f_locals
            for loop in _loops_around(frame):
                if loop.is_while == of_while:
                    yield from (values[name] for name in loop.names if name in values)

    def _variables(self) -> Iterator[tuple[str, object]]:
        """Yield what the script has assigned in this pass of the outermost loop."""
        is_inside = False
        for frame in self._frames:
            loops, values = _loops_around(frame), frame.f_locals
            if frame in self._own and (is_inside or loops):
                first = frame.f_code.co_firstlineno if is_inside else loops[0].first
                lines = range(first, frame.f_lineno)
                made = [each for each in _source(_file(frame)).assignments if each[0] in lines]
                count = frame.f_code.co_argcount + frame.f_code.co_kwonlyargcount
                names = {name for _, name, _ in made}.union(
                    frame.f_code.co_varnames[: count * is_inside]
                )
                names -= {name for _, name, is_clock in made if is_clock}
                yield from ((name, values[name]) for name in sorted(names & values.keys()))
            is_inside |= bool(loops)


@functools.lru_cache(256)
def clock_variables(code: types.CodeType, file: str) -> frozenset[str]:
    """Return the names that the code assigns a time to, or something as unsteady."""
    lines, assignments = {line for *_, line in code.co_lines()}, _source(file).assignments
    return frozenset(name for line, name, is_clock in assignments if is_clock and line in lines)


def _stack() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _file(frame: types.FrameType) -> str:
    return frame.f_code.co_filename


def _is_the_scripts(frame: types.FrameType) -> bool:
    return not _file(frame).startswith(_NOT_THE_SCRIPTS) and "-packages" not in _file(frame)


def _loops_around(frame: types.FrameType) -> list[_Loop]:
    """Return the loops around the frame's line, outermost first."""
    return [
        each for each in _source(_file(frame)).loops if each.first <= frame.f_lineno <= each.last
    ]


@functools.cache
def _source(file: str) -> _Source:
    found = _Source([], [])
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                pairs = (pair for each in targets for pair in _paired(each, node.value))
                for target, value in pairs:
                    names = _names_in([target], ast.Store)
                    is_clock = bool(names and _UNSTEADY_CODE.search(ast.unparse(value)))
                    found.assignments.extend((node.lineno, name, is_clock) for name in names)
                continue
            if isinstance(node, ast.For | ast.While):
                first = node.body[0].lineno
                targets = [node.target if isinstance(node, ast.For) else node.test]
            elif isinstance(node, _COMPREHENSIONS):
                first, targets = node.lineno, [each.target for each in node.generators]
            else:
                continue
            last, is_while = node.end_lineno or first, isinstance(node, ast.While)
            found.loops.append(_Loop(first, last, _names_in(targets), is_while))
    return found


def _paired(target: ast.expr, value: ast.expr) -> Iterable[tuple[ast.expr, ast.expr]]:
    """Take `a, b = 1, 2` apart."""
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        return zip(target.elts, value.elts, strict=False)
    return [(target, value)]


def _names_in(nodes: Iterable[ast.AST], use: type = ast.expr_context) -> list[str]:
    parts = (part for node in nodes for part in ast.walk(node))
    return [part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, use)]


def _count(value: object) -> object:
    if isinstance(value, list | tuple | set | dict):
        return len(value)
    return value if isinstance(value, int | str) and is_setting(value) else None


def _of_models(models: Iterable[Any]) -> dict[str, Any]:
    """Return the modules' attributes by class, such as each `Dropout.p`."""
    found: dict[str, Any] = {}
    for model in models:
        if model in _trained:  # its attributes are state by now
            continue
        _trained.add(model)
        for module in model.modules():
            # A wrapper depends on the world size.
            if type(module).__module__.startswith(("paceline.", "torch.nn.parallel")):
                continue
            kind = type(module).__name__
            found.setdefault("the kinds of layers", []).append(kind)
            own = {
                k.lstrip("_"): v for k, v in vars(module).items() if k[0] != "_" or k == "_hparams"
            }
            del own["training"]
            for name, value in _opened(own):
                found.setdefault(f"{kind}.{name}", []).append(value)
    return found


def _opened(values: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """Yield the values that are settings, and the settings in those that are configs."""
    for name, value in values.items():
        inner = getattr(value, "__dict__", {})
        if "param_groups" in inner:
            value = inner.get("defaults")
        elif isinstance(value, argparse.Namespace | types.SimpleNamespace) or (
            dataclasses.is_dataclass(type(value))
        ):
            value = inner
        if is_setting(value):
            yield name, value
        elif isinstance(value, dict) and len(value) <= _MOST_ITEMS:
            yield from ((f"{name}.{k}", v) for k, v in value.items() if is_setting(v))


def is_setting(value: object) -> bool:
    if isinstance(value, str | PurePath):
        return not _UNSTEADY_TEXT.search(str(value))
    if isinstance(value, int | float | np.integer | np.floating):
        size = abs(float(value))
        return size < (_LARGEST_SETTING if size.is_integer() else _LARGEST_FRACTION)
    return False


def _digests(values: Mapping[str, object]) -> dict[str, str]:
    return {name: _digest(value) for name, value in values.items()}


def _digest(value: object) -> str:
    return hashlib.sha256(repr(_stable(value)).encode()).hexdigest()[:16]


def _stable(value: object, depth: int = 5) -> object:
    """Reduce a value to what is the same in every process. For most objects, that is the type."""
    if isinstance(value, str | int | float | PurePath | np.generic):
        return str(value)
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return hashlib.sha256(value.tobytes()).hexdigest()
    if depth and isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else value
        return [_stable(item, depth - 1) for item in items]
    return getattr(value, "__name__", type(value).__name__)
