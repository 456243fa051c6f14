"""Hit three-rank runs with faults at random moments, and compare each with an undisturbed run.

The seed fixes which faults come, in which order and after which waits. Where in a step each one
falls still depends on the machine's timing.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from faults import FAULTS
from victim import PATIENCE_SECONDS, SUBJECTS, RunEnded, Victim

MOST_FAULTS_IN_A_RUN = 12

Fault = Callable[[Victim, random.Random], None]


def shuffled_forever(dice: random.Random) -> Iterator[Fault]:
    while True:
        yield from dice.sample(FAULTS, len(FAULTS))


def torment(victim: Victim, queue: collections.deque[Fault], dice: random.Random) -> list[str]:
    """The names of the faults that struck. One that came too late stays in the queue."""
    struck = []
    with contextlib.suppress(RunEnded):
        while queue and len(struck) < MOST_FAULTS_IN_A_RUN:
            victim.wait_for(victim.training_pods)
            attempt = len(victim.files.attempts.history())
            try:
                queue[0](victim, dice)
            except (ProcessLookupError, psutil.NoSuchProcess):
                continue
            victim.wait_for(lambda n=attempt: len(victim.files.attempts.history()) > n)
            struck.append(queue.popleft().__name__)
    return struck


def finish(victim: Victim) -> tuple[dict, list[str]]:
    """The run's outcome, and what is wrong apart from that."""
    status = victim.command.wait(PATIENCE_SECONDS)
    problems = [f"it ended as {victim.run.status().state}"] if status else []
    deadline = time.monotonic() + 20  # the controller exits just after it has said so
    while (left_over := victim.processes()) and time.monotonic() < deadline:
        time.sleep(0.02)
    if left_over:
        problems.append(f"processes are left over: {left_over}")
    return victim.outcome(), problems


@contextlib.contextmanager
def started(home: Path, name: str, nodes: int, subject: str) -> Iterator[Victim]:
    victim = Victim(home, name, nodes, subject)
    try:
        yield victim
    finally:
        for pid in victim.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def withstands(
    home: Path, subject: str, faults: int, dice: random.Random, sizes: Iterator[int]
) -> collections.Counter[str] | None:
    """The faults that struck, unless a run has gone wrong."""
    queue = collections.deque(itertools.islice(shuffled_forever(dice), faults))
    with started(home, f"{subject}-undisturbed", 1, subject) as victim:
        expected, problems = finish(victim)
    if problems or len(expected["bits"]) != 3 or not expected["events"]:
        print(f"the undisturbed run went wrong: {problems}. See {victim.log}.")
        return None

    tally: collections.Counter[str] = collections.Counter()
    for number in itertools.takewhile(lambda _: queue, itertools.count(1)):
        with started(home, f"{subject}-{number}", nodes := next(sizes), subject) as victim:
            struck = torment(victim, queue, dice)
            outcome, problems = finish(victim)
        tally.update(struck)
        problems += [f"its {part} differ" for part in expected if outcome[part] != expected[part]]
        verdict = "; ".join(problems) or "identical"
        size = f"{nodes} x {3 // nodes} ranks"
        print(f"{subject} {number}: {size}, {len(struck)} faults: {verdict}", flush=True)
        if problems:
            print(f"faults: {', '.join(struck)}\nSee {victim.log}.")
            return None
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=120, help="over all subjects")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--subjects", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--gpu", action="store_true", help="train on the GPUs that are visible")
    options = parser.parse_args()
    if not options.gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    dice, sizes, began = random.Random(options.seed), itertools.cycle((1, 3)), time.monotonic()
    home = Path(tempfile.mkdtemp(prefix="paceline-chaos-"))

    tally: collections.Counter[str] = collections.Counter()
    for subject in options.subjects:
        share = -(-options.faults // len(options.subjects))
        if (struck := withstands(home, subject, share, dice, sizes)) is None:
            return 1
        tally += struck
    for name, count in sorted(tally.items()):
        print(f"{count:4}  {name.replace('_', ' ')}")
    print(
        f"{tally.total()} faults, seed {options.seed}, {time.monotonic() - began:.0f} s: every run "
        "has the bits, metrics and TensorBoard events of the undisturbed one, and no process is "
        "left over."
    )
    shutil.rmtree(home)
    return 0


if __name__ == "__main__":
    sys.exit(main())
