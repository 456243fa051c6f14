"""What the pods of a search share. Each file is created once, so whoever is first decides."""

from dataclasses import dataclass

from paceline.store.folder import Folder, Format, JsonFile

_FORMAT = Format("paceline.search")


@dataclass(frozen=True)
class Claim:
    lane: int


@dataclass(frozen=True)
class Entry:
    """A trial's result at a rung."""

    score: float | None
    """Lower is better. None for a trial that has failed, or whose metric is no number."""


@dataclass(frozen=True)
class Verdict:
    goes_on: bool
    step: int


@dataclass(frozen=True)
class Result:
    """How the trial in one place has ended."""

    name: str
    has_failed: bool
    launch: int


class SearchFiles:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def claim(self, launch: int, place: int) -> JsonFile[Claim]:
        return JsonFile(self._folder / f"claims/{launch}", f"{place}.json", _FORMAT, Claim)

    def entry(self, bracket: int, rung: int, place: int) -> JsonFile[Entry]:
        return JsonFile(self._rung(bracket, rung), f"{place}.json", _FORMAT, Entry)

    def scores(self, bracket: int, rung: int) -> list[float | None]:
        entries = (self.entry(bracket, rung, p).read() for p in _places(self._rung(bracket, rung)))
        return [entry.score for entry in entries if entry]

    def verdict(self, trial: str, rung: int) -> JsonFile[Verdict]:
        return JsonFile(self._folder / "verdicts", f"{trial}.rung-{rung}.json", _FORMAT, Verdict)

    def result(self, place: int) -> JsonFile[Result]:
        return JsonFile(self._folder / "results", f"{place}.json", _FORMAT, Result)

    def finished_places(self) -> list[int]:
        return _places(self._folder / "results")

    def _rung(self, bracket: int, rung: int) -> Folder:
        return self._folder / f"rungs/{bracket}-{rung}"


def _places(folder: Folder) -> list[int]:
    return sorted(int(name.partition(".")[0]) for name in folder.names())
