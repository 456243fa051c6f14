"""A run's pace, waits and resources, and what holds it back, from what its pods have measured."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from paceline.common.console import listed
from paceline.job.status import RunStatus, State
from paceline.store.attempts import Attempt, PodId, Presence
from paceline.store.folder import DamagedFile
from paceline.store.runs import RunFolder
from paceline.store.usage import PodUsage, RankTimes, Resources

_SLOW_LOADER_SHARE = 0.2
_SLOW_RANK_SHARE = 0.1
_FEWEST_STEPS, _FEWEST_SECONDS = 10, 2.0
"""Less than this is no evidence against a loader."""
_ATTEMPTS_SEARCHED = 3


@dataclass(frozen=True)
class Waits:
    """Shares of the time. None where one is not measured."""

    data: float | None
    ranks: float | None
    saves: float | None


@dataclass(frozen=True)
class RankWaits:
    rank: int
    pod: str
    waits: Waits


@dataclass(frozen=True)
class NodeResources:
    pod: str
    node: str | None
    resources: Resources


@dataclass(frozen=True)
class Bottleneck:
    kind: str
    """"rank" or "loader"."""
    ranks: list[int]
    message: str


@dataclass(frozen=True)
class Performance:
    attempt: int
    is_live: bool
    """The figures are the latest. Otherwise they are the attempt's means, and peak memory."""
    steps_per_second: float | None
    rows_per_second: float | None
    seconds_left: float | None
    waits: Waits
    """The mean of the ranks'."""
    bottlenecks: list[Bottleneck]
    ranks: list[RankWaits]
    nodes: list[NodeResources]


def read_performance(
    files: RunFolder, status: RunStatus, presences: Iterable[Presence] | None = None
) -> Performance | None:
    """Describe the running attempt, or else the last that has trained."""
    found = None
    for attempt in files.attempts.history()[: -_ATTEMPTS_SEARCHED - 1 : -1]:
        is_live = attempt.end is None and status.state.is_active
        if not (pods := _usage_in(files, attempt, presences)):
            continue
        total = status.total_steps if is_live and status.state is State.RUNNING else None
        steps_left = max(total - (status.step or 0), 0) if total else None
        own = summarize(attempt.start.number, pods, is_live=is_live, steps_left=steps_left)
        if is_live or own.steps_per_second:
            return own
        found = found or own
    return found


def _usage_in(
    files: RunFolder, attempt: Attempt, presences: Iterable[Presence] | None
) -> dict[PodId, PodUsage]:
    start = attempt.start
    if attempt.end:
        try:
            reports = files.attempts.files(start.number).reports(start.members)
        except DamagedFile:  # which must not hide the rest of a run's description
            return {}
        usages = [report.usage if report else None for report in reports]
    else:
        presences = files.presences.read(start.launch).values() if presences is None else presences
        vitals = {each.member: each.vitals for each in presences if each.attempt == start.number}
        usages = [own.usage if (own := vitals.get(member)) else None for member in start.members]
    if not any(usage and (usage.ranks or usage.resources) for usage in usages):
        return {}
    return {m: usage or PodUsage() for m, usage in zip(start.members, usages, strict=True)}


def summarize(
    attempt: int, pods: Mapping[PodId, PodUsage], *, is_live: bool, steps_left: int | None = None
) -> Performance:
    homes = {rank.rank: pod for pod, usage in pods.items() for rank in usage.ranks}
    ranks = [rank for usage in pods.values() for rank in usage.ranks]
    pace = statistics.median(rank.steps / rank.seconds for rank in ranks) if ranks else None
    rows = sum(rank.rows / rank.seconds for rank in ranks)
    if rows:  # a pod that was lost has done as much as the others
        rows *= len(pods) / len(set(homes.values()))
    return Performance(
        attempt,
        is_live,
        pace,
        rows or None,
        steps_left / pace if pace and steps_left is not None else None,
        _waits(ranks),
        [*filter(None, [_slow_ranks(ranks, homes), _slow_loader(ranks)])],
        [RankWaits(rank.rank, homes[rank.rank].name, _waits([rank])) for rank in ranks],
        [NodeResources(p.name, p.node, use.resources) for p, use in pods.items() if use.resources],
    )


def _waits(ranks: Sequence[RankTimes]) -> Waits:
    def share(name: str) -> float | None:
        known = [s / rank.seconds for rank in ranks if (s := getattr(rank, name)) is not None]
        return min(statistics.fmean(known), 1.0) if known else None

    return Waits(share("data_seconds"), share("ranks_seconds"), share("save_seconds"))


def _slow_ranks(ranks: Sequence[RankTimes], homes: Mapping[int, PodId]) -> Bottleneck | None:
    """A rank is always last if even its long waits are well below the others' short ones.

    A slow network makes all ranks wait, and noise makes them take turns, so neither names one.
    """
    slack = {rank.rank: rank.slack for rank in ranks if rank.slack}
    if len(slack) < 2:
        return None
    low, middle, _ = map(statistics.median_high, zip(*slack.values(), strict=True))
    slow = [rank for rank, (_, _, high) in slack.items() if low - high >= _SLOW_RANK_SHARE]
    if not slow:
        return None
    lost = min(middle - max(slack[rank][1] for rank in slow), 1.0)
    places = dict.fromkeys(
        f"{pod.name} on {pod.node}" if pod.node else pod.name
        for pod in map(homes.__getitem__, slow)
    )
    who = f"{_named(slow)} ({listed(list(places))}) {'are' if slow[1:] else 'is'}"
    return Bottleneck(
        "rank", slow, f"{who} always last, which costs the others {lost:.0%} of a step."
    )


def _slow_loader(ranks: Sequence[RankTimes]) -> Bottleneck | None:
    slow = [
        rank
        for rank in ranks
        if rank.steps >= _FEWEST_STEPS
        and rank.seconds >= _FEWEST_SECONDS
        and (rank.data_seconds or 0.0) >= _SLOW_LOADER_SHARE * rank.seconds
    ]
    if not slow:
        return None
    numbers = [rank.rank for rank in slow]
    where = "" if len(slow) == len(ranks) else f" on {_named(numbers)}"
    return Bottleneck(
        "loader",
        numbers,
        f"{_waits(slow).data:.0%} of a step{where} is spent waiting for data. Give the loader more "
        "workers, or less to do for each row.",
    )


def _named(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listed(list(map(str, ranks)))}"
