"""The trainings of a run: each `fit`, `Loop.epochs` or `core.init` that its scripts have reached.

A training's number ties it to its checkpoints and metrics. A restarted script may skip finished
stages, so a call is known by where it stands in the script, not by how many came before it.
"""

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from paceline.store.folder import DamagedFile, Folder, Format, JsonFile

_FORMAT = Format("paceline.training")


@dataclass(frozen=True)
class Call:
    """Identifies a call in a script. Fields but `script` are digests, as they may hold secrets."""

    script: str
    loops: str
    """The values of the script's `for` variables around the call, such as a fold."""
    stage: str
    """The functions that led to the call, and the shapes of its models."""
    words: str
    """The script's arguments, and the lines that led to the call."""


@dataclass(frozen=True)
class Training:
    call: Call
    launch: int
    attempt: int
    """The last attempt that reached the call."""
    is_finished: bool = False


def continued_by(new: Training, known: Mapping[int, Training]) -> int | None:
    """Return the number of the training that this call continues, if any. No I/O."""
    call = new.call
    free = {
        number: each
        for number, each in sorted(known.items())
        if (each.launch, each.attempt) != (new.launch, new.attempt)
        and (each.call.script, each.call.loops) == (call.script, call.loops)
    }
    same = (number for number, each in free.items() if each.call == call)
    # Only `resume` takes other arguments or code to a training that has ended.
    changed = (
        number
        for number, each in free.items()
        if not each.is_finished or (each.launch < new.launch and each.call.stage == call.stage)
    )
    return next(same, next(changed, None))


class Trainings:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def claim(self, new: Training) -> int:
        """Return the number of the training that `new` continues, or else take a new number."""
        known = self._read()
        if (number := continued_by(new, known)) is not None:
            self._document(number).write(new)
            return number
        number = 0
        while number in known or not self._create(number, new):
            number += 1
        return number

    def finish(self, number: int) -> None:
        if training := self._document(number).read():
            self._document(number).write(dataclasses.replace(training, is_finished=True))

    def _read(self) -> dict[int, Training]:
        known = {}
        for number in (int(name[:6]) for name in self._folder.names() if name[:6].isdigit()):
            with contextlib.suppress(DamagedFile):
                if training := self._document(number).read():
                    known[number] = training
        return known

    def _create(self, number: int, new: Training) -> bool:
        """Create the record, or replace a damaged one so that its checkpoints are not lost."""
        try:
            return self._document(number).read() is None and self._document(number).create(new)
        except DamagedFile:
            self._document(number).write(new)
            return True

    def _document(self, number: int) -> JsonFile[Training]:
        return JsonFile(self._folder, f"{number:06d}.json", _FORMAT, Training)
