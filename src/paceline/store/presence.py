"""What each pod's launcher last said of itself."""

import contextlib
import enum
from dataclasses import dataclass, field

from paceline.store.attempts import Member
from paceline.store.folder import DamagedFile, Document, Folder, Format

_FORMAT = Format("paceline.presence")


class PodState(str, enum.Enum):
    WARMING = "warming"
    READY = "ready"
    RUNNING = "running"
    GONE = "gone"


class Pace(str, enum.Enum):
    """How long a pod's ranks may stand still."""

    STEPS = "steps"
    PATIENT = "patient"
    """In a phase that may rightly take long."""
    DONE = "done"


@dataclass(frozen=True)
class RankVitals:
    rank: int
    quiet_for: float = 0.0
    """Seconds without a step, output or a new collective."""
    idle_for: float = 0.0
    """Without use of the CPU either."""
    blocked_for: float = 0.0
    """In one collective, or one wait for its GPU."""
    frozen_for: float = 0.0
    collectives: int = 0


@dataclass(frozen=True)
class Vitals:
    pace: Pace = Pace.PATIENT
    ranks: list[RankVitals] = field(default_factory=list)
    """Those that run."""
    step_seconds: float = 0.0
    step: int | None = None
    total_steps: int | None = None
    train_seconds: float = 0.0
    has_read_hparams: bool = False


@dataclass(frozen=True)
class Presence:
    member: Member
    launch: int
    time: float
    state: PodState
    attempt: int = 0
    """The attempt that the pod runs, or is ready for."""
    vitals: Vitals | None = None
    pid: int = 0
    rank_pids: dict[str, int] | None = None
    """By rank."""


class Presences:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def publish(self, presence: Presence) -> None:
        self._document(f"{presence.member.index}.json").write(presence, durable=False)

    def read(self, launch: int) -> dict[int, Presence]:
        """The pods of one launch, by index."""
        found = {}
        for name in self._folder.names():
            with contextlib.suppress(DamagedFile):  # not synced, so a power cut may tear one
                presence = self._document(name).read()
                if presence and presence.launch == launch:
                    found[presence.member.index] = presence
        return found

    def _document(self, name: str) -> Document[Presence]:
        return Document(self._folder, name, _FORMAT, Presence)
