"""Act when a script leaves a `for` loop over one of our generators, which Python only closes."""

import dis
import inspect
import sys
from collections.abc import Callable, Generator, Iterator
from types import FrameType
from typing import Any, Generic, NoReturn, TypeVar

T = TypeVar("T")

# What `break` and `return` drop an iterator with. None of these can raise.
_LEAVING = ("POP_TOP", "POP_ITER", "RETURN_VALUE", "RETURN_CONST")


class ForLoop(Generic[T]):
    """Only the `for` loop holds the generator, so `break` closes it even if tqdm holds this."""

    def __init__(
        self, generate: Callable[[], Generator[T, None, None]], length: int | None = None
    ) -> None:
        self._generate, self._length = generate, length
        self._held: Iterator[T] | None = None
        self._is_used = False

    def __iter__(self) -> Iterator[T]:
        is_used, self._is_used = self._is_used, True
        return self._held or (iter(()) if is_used else self._generate())

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the length of this loop is not known in advance")
        return self._length

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> T:
        self._held = iter(self)
        return next(self._held)


def frame_that_breaks() -> FrameType | None:
    """While a generator is being closed, return the frame that left it by `break` or `return`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR and not _is_leaving(frame):
        frame = frame.f_back  # past our own, and wrappers such as tqdm's
    return frame if frame and _is_leaving(frame) else None


def raise_in(frame: FrameType, error: BaseException) -> None:
    """Raise at the frame's next instruction. Python swallows what a closing generator raises."""

    def trace(*_: Any) -> NoReturn:
        raise error

    frame.f_trace, frame.f_trace_opcodes = trace, True
    sys.settrace(lambda *_: None)


def _is_leaving(frame: FrameType) -> bool:
    is_closing = frame.f_code.co_flags & inspect.CO_GENERATOR and _is_ours(frame)
    return not is_closing and dis.opname[frame.f_code.co_code[frame.f_lasti]] in _LEAVING


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("paceline.")
