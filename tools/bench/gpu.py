"""Measure paceline on one GPU, beside a bare loop under torchrun."""

import argparse
import functools
import itertools
import os
import statistics

from jobs import running
from measures import Figures, through_kills
from run import OURS, measure, table

from paceline.common import hardware

BASELINE = "torchrun"
DETERMINISTIC = f"{OURS} --deterministic"
_WARM_UP_SECONDS = 5
_STEPS_TO_SAVE_AT = (20, 170, 320)  # far enough apart for each write to end

on_gpu = functools.partial(
    running, ranks=1, CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0")
)


def gpt(contender: str) -> Figures:
    yield "GPT-2 124M, tokens/s", 16 * 1024 * _steps_a_second(contender, "gpt", 10)


def cnn(contender: str) -> Figures:
    yield "cnn, rows/s", 64 * _steps_a_second(contender, "cnn", 5)


def kills_often(contender: str) -> Figures:
    yield from _kills(contender, every=15, count=3)


def kills_seldom(contender: str) -> Figures:
    yield from _kills(contender, every=60, count=2)


def stall(contender: str) -> Figures:
    """What the two steps after a save take beyond the usual."""
    saves = ",".join(map(str, _STEPS_TO_SAVE_AT))
    with on_gpu(contender, "gpt-1b", BENCH_SAVE_AT=saves) as job:
        job.first(lambda step: step.number > _STEPS_TO_SAVE_AT[-1] + 2)
    seconds = [after.ended - before.ended for before, after in itertools.pairwise(job.steps)]
    usual = statistics.median(seconds)
    first, *later = (1000 * (sum(seconds[n - 1 : n + 1]) - 2 * usual) for n in _STEPS_TO_SAVE_AT)
    yield "Stall for the first checkpoint of 1.1B parameters, ms", first
    yield "Stall for a later one, ms", statistics.median(later)
    yield "A step of that model, ms", 1000 * usual


def _kills(contender: str, every: int, count: int) -> Figures:
    saves = {} if contender == OURS else {"BENCH_SAVE_EVERY": str(every / 3)}
    with on_gpu(contender, "gpt", **saves) as job:
        for name, value in through_kills(job, every, count):
            yield f"Kill every {every} s: {name}", value


def _steps_a_second(contender: str, workload: str, seconds: float) -> float:
    with on_gpu(contender, workload) as job:
        first = job.at(job.first(bool).ended + _WARM_UP_SECONDS)
        last = job.at(first.ended + seconds)
    return (last.number - first.number) / (last.ended - first.ended)


def main() -> None:
    plan = dict.fromkeys((gpt, cnn), (OURS, BASELINE, DETERMINISTIC))
    plan |= {kills_often: (OURS, BASELINE), kills_seldom: (OURS,), stall: (OURS, BASELINE)}
    parser = argparse.ArgumentParser(description=__doc__)
    names = [function.__name__ for function in plan]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not hardware.has_gpus_here():
        print("Skipped: this machine has no GPU.")
        return
    results = measure({f: c for f, c in plan.items() if f.__name__ in options.only}, options.rounds)
    print(f"\n{table(results, BASELINE)}")


if __name__ == "__main__":
    main()
