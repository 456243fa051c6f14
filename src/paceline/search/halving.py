"""Asynchronous successive halving: at each rung, a trial goes on only if it is among the best."""

import math
from collections.abc import Sequence

from paceline.plan import Bracket


def rung_counts(
    max_time: int, max_trials: int, divisor: float, max_rungs: int, mode: str
) -> list[int]:
    """One for each bracket, largest first."""
    most = min(max_rungs, *(_whole_log(each, divisor) + 1 for each in (max_time, max_trials)))
    fewest = {"aggressive": most, "standard": (most - 1) // 2 + 1, "conservative": 1}[mode]
    return list(range(most, fewest - 1, -1))


def brackets(
    counts: Sequence[int], max_time: int, max_trials: int, divisor: float
) -> list[Bracket]:
    """They share the trials so that each spends about as many steps."""
    counts = sorted(counts, reverse=True)[:max_trials]
    weights = [divisor ** (count - 1) / count for count in counts]
    shares = [max(int(max_trials * weight / sum(weights)), 1) for weight in weights]
    shares[0] += max_trials - sum(shares)
    while shares[0] < 1:  # the others' minimum of one has overdrawn the first
        shares[shares.index(max(shares))] -= 1
        shares[0] += 1
    return [
        Bracket(share, [max(int(max_time / divisor ** (count - 1 - i)), 1) for i in range(count)])
        for count, share in zip(counts, shares, strict=True)
    ]


def bracket_order(shared: Sequence[Bracket]) -> list[int]:
    """The bracket of each trial in turn. They advance side by side."""
    turns = [(n / each.trials, i) for i, each in enumerate(shared) for n in range(each.trials)]
    return [index for _, index in sorted(turns)]


def goes_on(own: float | None, rung: Sequence[float | None], divisor: float) -> bool:
    """`rung` includes `own`. Lower is better, and None is last."""
    better = sum(other is not None and (own is None or other < own) for other in rung)
    return better < max(int(len(rung) / divisor), 1)


def _whole_log(value: int, base: float) -> int:
    return math.floor(math.log(value, base) + 1e-9)
