"""What the pods of a search share. Each file is created once, so whoever is first decides."""

from dataclasses import dataclass

from paceline.store.folder import Folder, Format, JsonFile

_FORMAT = Format("paceline.search")


@dataclass(frozen=True)
class Assignment:
    """The worker that has taken a trial."""

    lane: int
    """The worker's number."""


@dataclass(frozen=True)
class RungScore:
    """A trial's result at a rung."""

    score: float | None
    """Lower is better. None for a trial that has failed, or whose metric is no number."""


@dataclass(frozen=True)
class RungDecision:
    """Whether a trial continues past a rung."""

    goes_on: bool
    step: int


@dataclass(frozen=True)
class TrialResult:
    """How the trial in one place has ended."""

    name: str
    has_failed: bool
    launch: int


class SearchFiles:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def assignment(self, launch: int, place: int) -> JsonFile[Assignment]:
        return JsonFile(self._folder / f"claims/{launch}", f"{place}.json", _FORMAT, Assignment)

    def score(self, bracket: int, rung: int, place: int) -> JsonFile[RungScore]:
        return JsonFile(self._rung(bracket, rung), f"{place}.json", _FORMAT, RungScore)

    def scores(self, bracket: int, rung: int) -> list[float | None]:
        entries = (self.score(bracket, rung, p).read() for p in _places(self._rung(bracket, rung)))
        return [entry.score for entry in entries if entry]

    def decision(self, trial: str, rung: int) -> JsonFile[RungDecision]:
        return JsonFile(
            self._folder / "verdicts", f"{trial}.rung-{rung}.json", _FORMAT, RungDecision
        )

    def result(self, place: int) -> JsonFile[TrialResult]:
        return JsonFile(self._folder / "results", f"{place}.json", _FORMAT, TrialResult)

    def finished_places(self) -> list[int]:
        return _places(self._folder / "results")

    def _rung(self, bracket: int, rung: int) -> Folder:
        return self._folder / f"rungs/{bracket}-{rung}"


def _places(folder: Folder) -> list[int]:
    return sorted(int(name.partition(".")[0]) for name in folder.names())
