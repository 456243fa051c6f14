"""The job-wide record of attempts. An attempt is one start of all the ranks.

The launchers agree through these files. Each is created once, exclusively, so whichever pod gets
there first decides, and losing any pod loses nothing.
"""

import enum
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from paceline.job.status import Cause, State
from paceline.store.folder import DamagedFile, Folder, Format, JsonFile
from paceline.store.usage import PodUsage

T = TypeVar("T")
Key = TypeVar("Key")

_PARALLEL_READS = 32

_FORMAT = Format("paceline.attempt")

_PRESENCE_FORMAT = Format("paceline.presence")


@dataclass(frozen=True)
class PodId:
    """A pod's identity in a launch."""

    index: int
    name: str
    incarnation: str
    """Tells a pod from its replacement, which has the same name."""
    node: str | None = None
    """The cluster's name for the machine."""


@dataclass(frozen=True)
class Start:
    number: int
    launch: int
    time: float
    members: list[PodId]
    nproc: int
    address: str
    port: int
    """Where the ranks meet."""
    link_port: int = 0
    """Where the launchers meet, if there are several."""

    @property
    def world_size(self) -> int:
        return len(self.members) * self.nproc

    def ranks_of(self, member: PodId) -> range:
        first = self.members.index(member) * self.nproc
        return range(first, first + self.nproc)


class Outcome(str, enum.Enum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    PREEMPTED = "preempted"
    RESIZED = "resized"
    STOPPED = "stopped"
    ABANDONED = "abandoned"
    """Every pod was killed, and a later launch found the attempt open."""


@dataclass(frozen=True)
class SaveRequest:
    """Asks every pod to let its ranks save and exit."""

    outcome: Outcome
    interrupted: bool = False
    """It came from Ctrl-C, so the ranks get SIGINT."""


@dataclass(frozen=True)
class KillRequest:
    """Asks every pod to end its ranks now."""

    hung_seconds: float | None = None


@dataclass(frozen=True)
class RankError:
    """An exception that ended a rank."""

    time: float
    summary: str
    traceback: str
    place: str
    """The exception's type and innermost line: what makes two exceptions the same."""
    is_mistake: bool = False
    """It is a UsageError, which a restart would not fix."""
    kind: str | None = None
    """The `Cause.kind`, for an error that ends a run in its own way."""
    is_consequence: bool = False
    """It only says that another rank has gone."""
    is_rejection: bool = False
    """The trial has turned down its hyperparameters, which ends a run without failing it."""


@dataclass(frozen=True)
class RankReport:
    rank: int
    pod: str
    step: int | None = None
    exit_code: int | None = None
    """Negative for a signal. None if the rank ran until its launcher ended it."""
    exited_at: float | None = None
    error: RankError | None = None
    preempted: bool = False
    out_of_memory: bool = False
    frozen: bool = False
    stack: str | None = None
    signalled: bool = False
    """Its launcher had passed on the request to save before it ended."""
    total_steps: int | None = None
    train_seconds: float = 0.0
    from_snapshot: bool = False
    gpu_assertion: str | None = None
    """The first device-side assert that it printed."""
    nccl_timeout: str | None = None
    """The collective in which NCCL gave up waiting."""
    gpu_is_busy: bool = False
    """At a hang, its GPU still had work to finish."""
    collectives: int = 0
    has_own_loop: bool = False
    """It has stepped an optimizer outside the Trainer and `Loop`."""
    has_read_hparams: bool = False
    was_alone: bool = False
    """It never joined a process group. That is not known of a command."""
    is_in_step: bool = False
    """It had begun the step after `step`."""


@dataclass(frozen=True)
class PodReport:
    ranks: list[RankReport]
    problem: str | None = None
    """What went wrong in the pod outside its ranks."""
    step: int | None = None
    """For a pod that has died: the last step that it published."""
    lost_pod: str | None = None
    """The pod's name, if it vanished and this stands in for its report."""
    usage: PodUsage | None = None


@dataclass(frozen=True)
class PodTrouble:
    """The latest problem that ended a pod outside any attempt."""

    launch: int
    message: str
    is_final: bool = False


@dataclass(frozen=True)
class End:
    time: float
    outcome: Outcome
    step: int | None = None
    cause: Cause | None = None
    gave_up: str | None = None
    """Why a failure is not followed by a restart."""
    delay: float = 0.0
    """Seconds to wait before the next attempt."""
    total_steps: int | None = None
    train_seconds: float = 0.0
    drops_snapshots: bool = False
    """The failure came back after a snapshot, which may hold its cause."""
    node: str | None = None
    """The machine of the first cause, if that may be the machine's fault."""
    leaves_node: bool = False
    """That machine was the cause before, so its pod asks to be replaced."""

    @property
    def is_final(self) -> bool:
        return self.outcome is Outcome.SUCCEEDED or self.gave_up is not None

    @property
    def state(self) -> State:
        """The state in which a final end leaves its run."""
        if self.cause and self.cause.kind == "change":
            return State.SUSPENDED
        return State.SUCCEEDED if self.outcome is Outcome.SUCCEEDED else State.FAILED


@dataclass(frozen=True)
class Attempt:
    start: Start
    end: End | None


class AttemptFiles:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.start = JsonFile(folder, "start.json", _FORMAT, Start)
        self.save_request = JsonFile(folder, "save.json", _FORMAT, SaveRequest)
        self.kill_request = JsonFile(folder, "kill.json", _FORMAT, KillRequest)
        self.end = JsonFile(folder, "end.json", _FORMAT, End)

    def report(self, member: PodId) -> JsonFile[PodReport]:
        return JsonFile(self._folder, f"pod-{member.index}.json", _FORMAT, PodReport)

    def reports(self, members: Sequence[PodId]) -> list[PodReport | None]:
        return _read_all(self._folder, lambda member: self.report(member).read(), members)

    def names(self) -> set[str]:
        """Return the names of the files that are there, in one request."""
        return set(self._folder.names())


class Attempts:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._ended: list[Attempt] = []

    def files(self, number: int) -> AttemptFiles:
        return AttemptFiles(self._folder / f"{number:06d}")

    def history(self) -> list[Attempt]:
        """Return every attempt, oldest first. Only the last can still be open."""
        while True:
            files = self.files(len(self._ended) + 1)
            unknown = Start(len(self._ended) + 1, 0, 0.0, [], 1, "", 0)
            start = _read_or(files.start, unknown)
            if start is None:
                return list(self._ended)
            end = _read_or(files.end, End(start.time, Outcome.ABANDONED))
            if end is None:
                return [*self._ended, Attempt(start, None)]
            self._ended.append(Attempt(start, end))


def _read_all(folder: Folder, read: Callable[[Key], T], keys: Sequence[Key]) -> list[T]:
    if folder.is_local or len(keys) < 4:
        return list(map(read, keys))
    with ThreadPoolExecutor(_PARALLEL_READS) as pool:
        return list(pool.map(read, keys))


def _read_or(document: JsonFile[T], if_damaged: T | None) -> T | None:
    try:
        return document.read()
    except DamagedFile:
        return if_damaged


class PodState(str, enum.Enum):
    WARMING = "warming"
    READY = "ready"
    RUNNING = "running"
    GONE = "gone"


class TimeoutKind(str, enum.Enum):
    """Which of the watchdog's timeouts applies to a pod's ranks."""

    STEP = "steps"
    LONG = "patient"
    """The ranks are in a phase that may rightly take long, such as loading or saving."""
    NONE = "done"
    """The ranks have all exited."""


@dataclass(frozen=True)
class RankActivity:
    rank: int
    quiet_for: float = 0.0
    """Seconds without a step, output or a new collective."""
    idle_for: float = 0.0
    """Seconds without any of those, and without use of the CPU."""
    blocked_for: float = 0.0
    """Seconds spent in one collective, or in one wait for its GPU."""
    frozen_for: float = 0.0
    collectives: int = 0


@dataclass(frozen=True)
class PodActivity:
    """What a pod's watchdog has measured."""

    pace: TimeoutKind = TimeoutKind.LONG
    ranks: list[RankActivity] = field(default_factory=list)
    """Only the ranks that are still running."""
    step_seconds: float = 0.0
    step: int | None = None
    total_steps: int | None = None
    train_seconds: float = 0.0
    has_read_hparams: bool = False
    usage: PodUsage | None = None


@dataclass(frozen=True)
class Presence:
    """A pod's lease, which it renews for as long as it lives."""

    member: PodId
    launch: int
    time: float
    state: PodState
    attempt: int = 0
    """The attempt that the pod runs, or is ready for."""
    vitals: PodActivity | None = None
    pid: int = 0
    rank_pids: dict[str, int] | None = None


class Presences:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def publish(self, presence: Presence) -> None:
        self._document(f"{presence.member.index}.json").write(presence, durable=False)

    def read(self, launch: int, indexes: Sequence[int] | None = None) -> dict[int, Presence]:
        """Return the pods of one launch by index: all, or those asked for."""
        names = self._folder.names() if indexes is None else [f"{i}.json" for i in indexes]
        if indexes and len(indexes) > _PARALLEL_READS:  # most may be yet to come
            names = sorted(set(names).intersection(self._folder.names()))
        # They are not synced, so a power cut may tear one.
        found = _read_all(self._folder, lambda name: _read_or(self._document(name), None), names)
        return {each.member.index: each for each in found if each and each.launch == launch}

    def _document(self, name: str) -> JsonFile[Presence]:
        return JsonFile(self._folder, name, _PRESENCE_FORMAT, Presence)
