"""A running script's variables: which of them it will read again, and how to set them."""

import bisect
import ctypes
import dis
import functools
import inspect
import sys
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

from paceline.common.python_code import count_as_the_scripts, is_the_scripts
from paceline.training.call_site import clock_variables

_READS = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF", "DELETE_FAST", "DELETE_NAME")
_WRITES = ("STORE_FAST", "STORE_NAME", "STORE_DEREF")
_ALWAYS_JUMP = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_ENDS = ("RETURN_", "RAISE_", "RERAISE")
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


class Variables:
    """The locals of one call, or the globals of one module."""

    def __init__(self, owner: types.FrameType | dict[str, Any]) -> None:
        self.owner = owner
        self.live: set[str] = set()
        """Names that may be read before they are next assigned. A batch, for one, is not."""
        self.clocks: set[str] = set()
        """Names whose values come from a clock, and mean nothing in another process."""
        self.rebound_cells: set[str] = set()
        """Names that the loop assigns and inner functions read."""
        if isinstance(owner, dict):
            self.live.update(*map(_outside_reads, _functions_in(owner)))

    def note_frame(self, frame: types.FrameType, *, enters: bool) -> None:
        """Add what a running frame goes on to do with these variables."""
        if self.owner is frame.f_globals and _is_call(frame):
            self.live |= _outside_reads(frame.f_code)
        elif self.owner is frame or self.owner is frame.f_globals:
            self.live |= live_names(frame.f_code, frame.f_lasti, enters=enters)
            self.clocks |= clock_variables(frame.f_code, frame.f_code.co_filename)
            self.rebound_cells |= _cells_assigned_after(frame.f_code, frame.f_lasti)

    def read(self) -> dict[str, Any]:
        if isinstance(self.owner, dict):
            return self.owner.copy()
        values = dict(held := self.owner.f_locals)
        if isinstance(held, dict):  # a copy, which would keep the last step's tensors alive
            held.clear()
        return values

    def write(self, name: str, value: object) -> None:
        if isinstance(self.owner, dict):
            self.owner[name] = value
            return
        held = self.owner.f_locals
        held[name] = value
        if isinstance(held, dict):  # before Python 3.13
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.owner), ctypes.c_int(0))
            held.clear()


class Scopes:
    """The scopes of the `for` loop that is now asking for its next item."""

    def __init__(self, outer: "Scopes | None" = None) -> None:
        """With `outer`, the loop is the one over batches, and `outer` is that over epochs."""
        self.named: dict[str, Variables] = dict(outer.named) if outer else {}
        self._before = [(scope, set(scope.live)) for scope in self.named.values()]
        count_as_the_scripts(_module_with_the_loop())
        stack = list(script_frames())
        # The callers' locals cannot change while the loop runs, unless they drive a generator.
        ends = outer.frames[-1:] if outer else [each for each in stack if not _yields(each)]
        count = next((index + 1 for index, each in enumerate(stack) if each in ends), None)
        self.frames: list[types.FrameType] = stack[:count]
        for frame in reversed(self.frames):
            owners = [each.owner for each in self.named.values()]
            if _is_call(frame) and not any(frame is each for each in owners):
                calls = sum(not isinstance(each, dict) for each in owners)
                self.named[f"<call {calls}>"] = Variables(frame)
            if (name := f"<{frame.f_globals['__name__']}>") not in self.named:
                self.named[name] = Variables(frame.f_globals)
        for scope in self.named.values():
            for frame in stack:
                scope.note_frame(frame, enters=outer is not None and frame is stack[0])
        if outer is None:
            values = (v for e in self.named.values() for k, v in e.read().items() if k in e.live)
            self.named = {**self.named, **_modules_behind(values, self.named)}

    def close(self) -> None:
        """Give the outer scopes their own live names again."""
        for scope, live in self._before:
            scope.live = live


def _modules_behind(values: Iterable[Any], known: Container[str]) -> dict[str, Variables]:
    """Return the globals of the script's modules that are among the values, or define them."""
    found: dict[str, Variables] = {}
    for value in list(values):
        kind = type(value)
        is_module = kind is types.ModuleType
        definition = value if kind is types.FunctionType or issubclass(kind, type) else kind
        module = value if is_module else sys.modules.get(str(definition.__module__))
        if module and is_the_scripts(module.__name__) and f"<{module.__name__}>" not in known:
            if (name := f"<{module.__name__}>") not in found:
                found[name] = Variables(vars(module))
            found[name].live.update(each for each in vars(module) if is_module and each[0] != "_")
    return dict(sorted(found.items()))


def _module_with_the_loop() -> str:
    """Look past our own frames, and those of wrappers such as tqdm."""
    frame = sys._getframe()
    while frame.f_back and (
        str(frame.f_globals.get("__name__")).startswith("paceline.")
        or (_yields(frame) or frame.f_code.co_name == "__next__")
    ):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def script_frames() -> Iterator[types.FrameType]:
    """Yield the script's own frames on the stack, innermost first."""
    frame = sys._getframe().f_back
    while frame:
        # A forked rank still has the frames of the launcher's own `__main__`.
        is_launchers = str(frame.f_globals.get("__package__")).startswith("paceline")
        if is_the_scripts(frame.f_globals.get("__name__")) and not is_launchers:
            yield frame
        frame = frame.f_back


def _is_call(frame: types.FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def _yields(frame: types.FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


@functools.lru_cache(256)
def live_names(code: types.CodeType, offset: int, *, enters: bool) -> frozenset[str]:
    """Return the names that the code may read, from `offset` on, before it assigns them.

    A `for` loop is taken to run at least once. With `enters`, so is the one at `offset`.
    """
    steps = list(dis.get_instructions(code))
    offsets = [step.offset for step in steps]

    def loop_at(index: int) -> int | None:
        while steps[index].opname in ("GET_ITER", "EXTENDED_ARG"):
            index += 1
        return index if steps[index].opname == "FOR_ITER" else None

    def followers(index: int) -> list[int]:
        step = steps[index]
        if step.opname == "GET_ITER" and (loop := loop_at(index)) is not None:
            return [loop + 1]
        is_jump = step.opcode in (*dis.hasjrel, *dis.hasjabs)
        goes_on = not step.opname.startswith(_ALWAYS_JUMP + _ENDS) and index + 1 < len(steps)
        return [index + 1] * goes_on + (
            [bisect.bisect_left(offsets, step.argval)] if is_jump else []
        )

    graph = [(index, followers(index), *_uses(step)) for index, step in enumerate(steps)]
    live, has_grown = [frozenset[str]()] * len(steps), True
    while has_grown:
        has_grown = False
        for index, after, reads, writes in reversed(graph):
            now = reads | frozenset().union(*(live[each] for each in after)) - writes
            has_grown |= now != live[index]
            live[index] = now
    here = max(bisect.bisect_right(offsets, offset) - 1, 0)
    if (loop := loop_at(here)) is not None:
        here = loop + enters
    functions = (each for each in _inside(code) if each.co_name not in _COMPREHENSIONS)
    return live[here].union(*map(_outside_reads, functions))


def _uses(step: dis.Instruction) -> tuple[frozenset[str], frozenset[str]]:
    """Return the names that an instruction reads, and those that it writes."""
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    reads: Iterable[str] = ()
    writes: Iterable[str] = ()
    if isinstance(step.argval, types.CodeType):
        reads = _outside_reads(step.argval)
    elif step.opname == "STORE_FAST_LOAD_FAST":
        reads, writes = {names[1]} - {names[0]}, names[:1]
    elif step.opname.startswith(_READS) and step.opname != "LOAD_FAST_AND_CLEAR":
        reads = names
    elif step.opname.startswith(_WRITES):
        writes = names
    return frozenset(reads), frozenset(writes)


@functools.lru_cache(4096)
def _outside_reads(code: types.CodeType) -> frozenset[str]:
    """Return the globals, and the variables of enclosing functions, that the code may read."""
    steps = dis.get_instructions(code)
    own = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    inner = frozenset[str]().union(*map(_outside_reads, _inside(code))) - set(code.co_cellvars)
    return inner.union(own, code.co_freevars)


@functools.lru_cache(256)
def _cells_assigned_after(code: types.CodeType, offset: int) -> frozenset[str]:
    later = (each for each in dis.get_instructions(code) if each.offset > offset)
    return frozenset(each.argval for each in later if each.opname == "STORE_DEREF")


def _inside(code: types.CodeType) -> list[types.CodeType]:
    return [each for each in code.co_consts if isinstance(each, types.CodeType)]


def _functions_in(module: dict[str, Any]) -> Iterator[types.CodeType]:
    """Yield the code of a module's functions and methods, also from a notebook's earlier cells."""
    for value in list(module.values()):
        is_own_class = issubclass(type(value), type) and value.__module__ == module["__name__"]
        for member in vars(value).values() if is_own_class else (value,):
            function = inspect.unwrap(member) if type(member) is types.FunctionType else None
            if getattr(function, "__globals__", None) is module:
                yield function.__code__  # type: ignore[union-attr]
