"""The trace of a run under `paceline verify`: checksums of what each rank had at each step."""

import enum
from dataclasses import dataclass, field

from paceline.common.records import from_json, to_json
from paceline.store.folder import Format
from paceline.store.runs import RunFolder
from paceline.store.segments import StreamReader, StreamWriter

_FORMAT, _FOLDER = Format("paceline.trace"), "trace"


class Kind(str, enum.Enum):
    """What is traced. The parts of training come first, each before those that it affects."""

    INITIAL_WEIGHT = "initial weight"
    BATCH = "batch"
    LEARNING_RATE = "learning rate"
    GRADIENT = "gradient"
    WEIGHT = "weight"
    OPTIMIZER = "optimizer state"
    METRIC = "metric"
    LENGTH = "length"
    GLOBAL_GENERATOR = "global generator"
    GENERATOR = "random generator"
    OBJECT = "object"
    TENSOR = "tensor"
    NUMBER = "number"
    CONTAINER = "container"
    DATA = "data attribute"
    """Inside a dataset, a sampler or a collate function, where it may be a mere cache."""
    ITERATOR = "iterator"


Values = dict[str, dict[str, str]]
"""By the value of a `Kind` and then by name: a number as it prints, or a checksum."""


@dataclass(frozen=True)
class TracedStep:
    """One step of one rank."""

    fit: int
    step: int
    repeat: int = 0
    """Counts the batches after which a framework's step has not advanced."""
    epoch: int = 0
    rank: int = 0
    ranks: int = 1
    attempt: int = 1
    api: str = "loop"
    """loop, trial or framework."""
    training: Values = field(default_factory=dict)
    before: Values = field(default_factory=dict)
    """The script's variables before the step."""
    after: Values = field(default_factory=dict)
    follows_save_point: bool = False
    is_killed: bool = False
    """A rank is killed right after it."""
    is_last: bool = False
    """The script is cut short here."""

    @property
    def key(self) -> tuple[int, int, int]:
        return self.fit, self.step, self.repeat


class TraceWriter:
    def __init__(self, run: RunFolder, attempt: int, rank: int) -> None:
        stream, header = f"{attempt:03d}-{rank:04d}", {"attempt": attempt, "rank": rank}
        self._writer = StreamWriter(run.folder / _FOLDER, stream, _FORMAT, header)
        self._writer.append([])

    def write(self, step: TracedStep) -> None:
        self._writer.append([to_json(step)])


class TraceReader:
    def __init__(self, run: RunFolder) -> None:
        self._folder = run.folder / _FOLDER
        self._reader = StreamReader(self._folder, _FORMAT)

    @property
    def has_begun(self) -> bool:
        """True once the script has reached `Loop` or a trainer, even before its first step."""
        return bool(self._folder.names())

    def read(self) -> list[TracedStep]:
        """Return what is new since the last call. Each rank's steps are in order."""
        return [from_json(TracedStep, line) for _, lines in self._reader.read() for line in lines]
