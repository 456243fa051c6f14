"""Find the first cause of a failure among the reports of all ranks and pods. No I/O."""

import dataclasses
import math
import re
import signal
from collections import Counter
from collections.abc import Sequence

from paceline.plan import EXIT_REPLACE_ME
from paceline.signals import describe_exit, signal_name
from paceline.store.attempts import Cause, PodReport, RankReport

# Where a rank stands when it waits for the others.
_WAITING = re.compile(
    r"torch/(distributed|autograd|nn/parallel)/|paceline/(core|pytorch/(parallel|averaging))"
)
_LAUNCHER_FRAME = re.compile(r'paceline/launch/|<frozen runpy>|/runpy\.py"')


def first_cause(pods: Sequence[PodReport], hung_seconds: float | None) -> Cause | None:
    ranks = [rank for pod in pods for rank in pod.ranks]
    if hung_seconds is not None and any(rank.exit_code is None for rank in ranks):
        return _hang(ranks, hung_seconds)
    culprits = sorted(filter(_failed_by_itself, ranks), key=_when)
    lost = [pod.problem for pod in pods if pod.problem and not pod.ranks]
    problems = [pod.problem for pod in pods if pod.problem]
    bereft = sorted((r for r in ranks if r.error and r.error.is_consequence), key=_when)
    # A rank's own exception explains more than the loss of a pod, which a node's death also brings.
    if culprits and (culprits[0].error or not lost):
        cause = _of_rank(culprits[0])
    elif problems:
        step = furthest_step(pods)
        cause = Cause("pod", f"{(lost or problems)[0]}{_at(step)}", step=step)
    elif bereft:
        cause = _of_lost_contact(ranks, bereft[0])
    else:
        return None
    others = [rank for rank in (*culprits, *bereft) if rank.rank != cause.rank]
    return dataclasses.replace(cause, consequences=[_in_brief(rank) for rank in others])


def _failed_by_itself(rank: RankReport) -> bool:
    if rank.error:
        return not rank.error.is_consequence
    left_as_asked = rank.signalled and rank.exit_code in (-signal.SIGTERM, EXIT_REPLACE_ME)
    return rank.exit_code not in (None, 0) and not rank.preempted and not left_as_asked


def _when(rank: RankReport) -> tuple[bool, float, int]:
    # A death by SIGKILL is noticed late, yet is never the result of another rank's exception.
    moment = rank.error.time if rank.error else rank.exited_at or math.inf
    return rank.exit_code != -signal.SIGKILL or bool(rank.error), moment, rank.rank


def _who(rank: RankReport) -> str:
    return f"rank {rank.rank} (pod {rank.pod})"


def _at(step: int | None) -> str:
    return "" if step is None else f" at step {step}"


def _of_rank(rank: RankReport) -> Cause:
    base = Cause("exit", "", rank.rank, rank.pod, rank.step, exit_code=rank.exit_code)
    if error := rank.error:
        if error.is_rejection:
            return dataclasses.replace(base, kind="rejection", message=error.summary)
        verb = "raised" if error.traceback else "failed"
        message = f"{_who(rank)} {verb}{_at(rank.step)}: {error.summary}"
        return dataclasses.replace(
            base,
            kind="mistake" if error.is_mistake else "exception",
            message=error.summary if error.is_mistake else message,
            traceback=error.traceback or None,
            place=error.place,
        )
    code = rank.exit_code or 0
    message = f"{_who(rank)} {describe_exit(code, rank.out_of_memory)}{_at(rank.step)}"
    if code < 0:
        return dataclasses.replace(
            base, kind="signal", message=message, signal=signal_name(-code), exit_code=None
        )
    # A shell reports its child's death by a signal as 128 and up. That may be bad luck twice.
    return dataclasses.replace(base, message=message, place=f"exit {code}" if code < 128 else None)


def _of_lost_contact(ranks: Sequence[RankReport], first: RankReport) -> Cause:
    gone = [rank for rank in ranks if rank.exit_code == 0 and not rank.signalled]
    if gone and not any(rank.signalled for rank in ranks):
        early = min(gone, key=_when)
        message = (
            f"{_who(early)} exited with status 0{_at(early.step)}, while others still needed it"
        )
        return Cause(
            "exit", message, early.rank, early.pod, early.step, exit_code=0, place="exit 0"
        )
    return dataclasses.replace(_of_rank(first), kind="lost", place=None)


def _in_brief(rank: RankReport) -> str:
    if rank.error and rank.error.is_consequence:
        return f"rank {rank.rank} lost contact with another rank"
    if rank.error:
        return f"rank {rank.rank} then failed too: {rank.error.summary.splitlines()[0][:200]}"
    return f"rank {rank.rank} then {describe_exit(rank.exit_code or 0, rank.out_of_memory)}"


def _hang(ranks: Sequence[RankReport], seconds: float) -> Cause:
    stuck = [rank for rank in ranks if rank.exit_code is None]
    stacks = {rank.rank: _main_stack(rank.stack) for rank in stuck if rank.stack}
    shown = {str(number): stack for number, stack in stacks.items()}
    message = f"no progress for {seconds:.0f} s"
    odd = _odd_one_out(stuck, stacks)
    if odd is None:
        step = furthest_step([PodReport(list(ranks))])
        return Cause(
            "hang", f"{message}{_at(step)}, and no rank stands out", step=step, stacks=shown
        )
    how = "is stopped by a signal" if odd.frozen else "is the odd one out"
    message = f"{message}: {_who(odd)} {how}{_at(odd.step)}"
    return Cause(
        "hang", message, odd.rank, odd.pod, odd.step, traceback=stacks.get(odd.rank), stacks=shown
    )


def _odd_one_out(stuck: Sequence[RankReport], stacks: dict[int, str]) -> RankReport | None:
    sharing = Counter(stacks.values())

    def oddness(rank: RankReport) -> tuple[bool, bool, int, int]:
        stack = stacks.get(rank.rank, "")
        innermost = "".join(stack.splitlines()[-2:])
        return rank.frozen, not _WAITING.search(innermost), -sharing[stack], -(rank.step or 0)

    is_all_alike = len(stuck) > 1 and len(set(map(oddness, stuck))) == 1
    return None if is_all_alike else max(stuck, key=oddness)


def _main_stack(dump: str) -> str:
    """Of faulthandler's dump, the main thread, in the order of a traceback."""
    frames = [line for line in dump.strip().split("\n\n")[-1].splitlines() if line.startswith("  ")]
    return "\n".join(line for line in reversed(frames) if not _LAUNCHER_FRAME.search(line))


def furthest_step(pods: Sequence[PodReport]) -> int | None:
    steps = [*(pod.step for pod in pods), *(rank.step for pod in pods for rank in pod.ranks)]
    return max((step for step in steps if step is not None), default=None)
