"""The trainings of a run: each `fit`, `Loop.epochs` or `core.init` that its scripts have reached.

A training's number ties it to its checkpoints and metrics. A restarted script may skip finished
stages, so a call is known by where it stands in the script, not by how many came before it.
In a loop, one place may start other trainings after a restart, and their settings tell them apart.
"""

import contextlib
import dataclasses
import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from paceline.store.folder import DamagedFile, Folder, Format, JsonFile

_FORMAT = Format("paceline.training")

CONDITION, SEED = "the loop's condition", "the seed"
"""The names of two of `Setup.variables`."""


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


class Repeats(str, enum.Enum):
    NEVER = "never"
    COUNTED = "counted"
    """Only the script's `for` loops are around the call."""
    UNCOUNTED = "uncounted"
    """A `while` loop or a library's loop is around it."""


@dataclass(frozen=True)
class Setup:
    """What a training was started with. The dicts hold a digest for each name."""

    repeats: Repeats
    trial: int | None = None
    """Its id in a search that the script runs itself."""
    ranks: int = 1
    settings: dict[str, str] = field(default_factory=dict)
    """The attributes of its models, and fractions such as a learning rate."""
    variables: dict[str, str] = field(default_factory=dict)
    """The other values in an uncounted loop. Some may only say that the script has restarted."""

    @property
    def values(self) -> dict[str, str]:
        return self.settings | self.variables


@dataclass(frozen=True)
class Training:
    call: Call
    launch: int
    attempt: int
    """The last attempt that reached the call."""
    is_finished: bool = False
    setup: Setup | None = None
    """Older records lack it."""


@dataclass(frozen=True)
class Claim:
    number: int
    is_new: bool
    differences: list[str]
    """Where it differs unasked from the training that it continues, or else from the nearest."""


def continued_by(new: Training, known: Mapping[int, Training]) -> int | None:
    """Return the number of the training that this call continues, if any. No I/O."""
    call = new.call
    free = {n: each for n, each in _free(new, known).items() if not _is_another(new, each, known)}
    same = [number for number, each in free.items() if each.call == call]
    same.sort(key=lambda number: bool(_differences(new, free[number])))
    # Only `resume` takes other arguments or code to a training that has ended.
    changed = (
        number
        for number, each in free.items()
        if not each.is_finished or (each.launch < new.launch and each.call.stage == call.stage)
    )
    return next(iter(same), next(changed, None))


def _free(new: Training, known: Mapping[int, Training]) -> dict[int, Training]:
    """Return the trainings at this pass of the `for` loops that this attempt has not reached."""
    return {
        number: each
        for number, each in sorted(known.items())
        if (each.launch, each.attempt) != (new.launch, new.attempt)
        and (each.call.script, each.call.loops) == (new.call.script, new.call.loops)
    }


def _is_another(new: Training, old: Training, known: Mapping[int, Training]) -> bool:
    """Return True if the setups show two trainings, rather than one that has been changed."""
    if not (new.setup and old.setup):
        return False
    if new.setup.trial != old.setup.trial:
        return True
    repeats, differences = old.setup.repeats, set(_differences(new, old))
    siblings = [each for each in known.values() if _place(each) == _place(old)]
    is_alone = len(siblings) == 1
    if new.setup.repeats is not repeats and (_is_restart(new, old) or not is_alone):
        return True
    if repeats is Repeats.NEVER and is_alone:
        return bool(differences) and old.is_finished and _is_restart(new, old)
    if _is_restart(new, old):
        may_be_the_only = is_alone and not old.is_finished
        return bool(differences & old.setup.settings.keys() if may_be_the_only else differences)
    # The user or the world size may have changed a setting, but then for all trainings alike.
    if repeats is Repeats.COUNTED and new.call != old.call:
        return False
    if repeats is Repeats.UNCOUNTED and is_alone and old.is_finished:
        return bool(differences & {CONDITION, SEED})
    return bool(differences & _varied([*siblings, new]))


def _place(training: Training) -> tuple[str, str]:
    return training.call.script, training.call.words


def _conditions(training: Training) -> tuple[int, int | None]:
    return training.launch, training.setup.ranks if training.setup else None


def _is_restart(new: Training, old: Training) -> bool:
    return _conditions(new) == _conditions(old)


def _differences(new: Training, old: Training) -> list[str]:
    if not (new.setup and old.setup):
        return []
    now, before = new.setup.values, old.setup.values
    names = [name for name in now if before.get(name, now[name]) != now[name]]
    return names + ["its trial"] * (new.setup.trial != old.setup.trial)


def _varied(trainings: list[Training]) -> set[str]:
    """Return the names in which trainings differ with no `resume` or resize between them."""
    firsts: dict[object, Training] = {}
    return {
        name
        for each in trainings
        for name in _differences(each, firsts.setdefault(_conditions(each), each))
    }


class Trainings:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def claim(self, new: Training) -> Claim:
        """Take the number of the training that `new` continues, or else a new number."""
        known = self._read()
        if (number := continued_by(new, known)) is not None:
            self._document(number).write(new)
            old = known[number]
            return Claim(number, False, _differences(new, old) if _is_restart(new, old) else [])
        number = 0
        while number in known or not self._create(number, new):
            number += 1
        passed = (each for each in _free(new, known).values() if _place(each) == _place(new))
        return Claim(number, True, min((_differences(new, e) for e in passed), key=len, default=[]))

    def finish(self, number: int) -> None:
        if training := self._document(number).read():
            self._document(number).write(dataclasses.replace(training, is_finished=True))

    def copy_up_to(self, last: int, target: "Trainings") -> None:
        """Copy the records as they were while the training `last` was under way."""
        for number, each in self._read().items():
            if number <= last:
                is_finished = each.is_finished and number < last
                target._document(number).write(dataclasses.replace(each, is_finished=is_finished))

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
