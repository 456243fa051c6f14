"""Find the first cause of a failure among the reports of all ranks and pods. No I/O."""

import dataclasses
import itertools
import math
import re
import signal
from collections import Counter
from collections.abc import Sequence

from paceline.common.process import FIRST_SIGNAL_STATUS, as_status, describe_exit, signal_name
from paceline.job.plan import EXIT_REPLACE_ME
from paceline.job.status import Cause
from paceline.store.attempts import PodReport, RankReport

# Where a rank stands when it waits for the others.
_WAITING = re.compile(
    r"torch/(distributed|autograd|nn/parallel)/|"
    r"paceline/(core|training/(cpu|distributed|parallel|process_group|vote))"
)
_AS_ASKED = (EXIT_REPLACE_ME, as_status(-signal.SIGINT))
_BLOCKING = "run with --env CUDA_LAUNCH_BLOCKING=1"
_ADVICE = {
    r"(CUDA|HIP)( error:)? out of memory|CUBLAS_STATUS_ALLOC_FAILED": (
        "The GPU's memory is full. Lower the batch size and accumulate gradients, train in "
        "bfloat16, or shard the model. `nvidia-smi` shows whether another process holds some."
    ),
    r"You set `devices=\d+` (and `num_nodes=\d+` )?in Lightning": (
        "Pass --nproc with that number, or let Lightning start its ranks: `paceline run -- python`."
    ),
    r"does not have a deterministic implementation": (
        "Replace that operation, or run without --deterministic."
    ),
    r"CUDA error: (an illegal|device-side assert|misaligned|unspecified launch)": (
        f"CUDA reports a kernel's error at some later call. To see the line, {_BLOCKING}."
    ),
}
_LAUNCHER_FRAME = re.compile(r'paceline/launch/|<frozen runpy>|/runpy\.py"')


def first_cause(pods: Sequence[PodReport], hung_seconds: float | None) -> Cause | None:
    ranks = [rank for pod in pods for rank in pod.ranks]
    if asserted := next((rank for rank in ranks if rank.gpu_assertion), None):
        return _of_assertion(asserted)
    culprits = sorted(filter(_failed_by_itself, ranks), key=_when)
    waiting = [rank for rank in ranks if rank.nccl_timeout]
    if waiting and not any(rank.error for rank in culprits if rank not in waiting):
        return _of_nccl_timeout(ranks, waiting)
    if hung_seconds is not None and not waiting and any(rank.exit_code is None for rank in ranks):
        return _hang(ranks, f"no progress for {hung_seconds:.0f} s")
    troubled = [pod for pod in pods if pod.problem]
    dead = [pod for pod in troubled if not pod.ranks]
    disconnected = sorted((r for r in ranks if r.error and r.error.is_consequence), key=_when)
    # A rank's own exception explains more than the loss of a pod, which a node's death also brings.
    if culprits and (culprits[0].error or not dead):
        cause = _of_rank(culprits[0])
    elif troubled:
        step, first = furthest_step(pods), (dead or troubled)[0]
        lost = [pod.lost_pod for pod in dead if pod.lost_pod] if first.lost_pod else []
        cause = Cause("pod", f"{first.problem}{_at(step)}", step=step, lost_pods=lost)
    elif disconnected:
        cause = _of_lost_contact(ranks, disconnected[0])
    else:
        return None
    others = [rank for rank in (*culprits, *disconnected) if rank.rank != cause.rank]
    return dataclasses.replace(cause, consequences=[_in_brief(rank) for rank in others])


def _failed_by_itself(rank: RankReport) -> bool:
    if rank.error:
        return not rank.error.is_consequence
    left_as_asked = rank.signalled and as_status(rank.exit_code or 0) in _AS_ASKED
    return rank.exit_code not in (None, 0) and not rank.preempted and not left_as_asked


def _when(rank: RankReport) -> tuple[bool, float, int]:
    # A death by SIGKILL is noticed late, yet is never the result of another rank's exception.
    moment = rank.error.time if rank.error else rank.exited_at or math.inf
    return rank.exit_code != -signal.SIGKILL or bool(rank.error), moment, rank.rank


def _who(rank: RankReport) -> str:
    return f"rank {rank.rank} (pod {rank.pod})"


def _at(step: int | None) -> str:
    return "" if step is None else f" at step {step}"


def _step_of(rank: RankReport) -> str:
    """Name the step under way, as `loop.step` and the metrics number it, or else the last one."""
    return f" in step {(rank.step or 0) + 1}" if rank.is_in_step else _at(rank.step)


def _of_rank(rank: RankReport) -> Cause:
    base = Cause("exit", "", rank.rank, rank.pod, rank.step, exit_code=rank.exit_code)
    if error := rank.error:
        if error.is_rejection:
            return dataclasses.replace(base, kind="rejection", message=error.summary)
        verb = "raised" if error.traceback else "failed"
        message = f"{_who(rank)} {verb}{_step_of(rank)}: {error.summary}"
        advice = (text for sign, text in _ADVICE.items() if re.search(sign, error.summary))
        message = "\n".join([message.rstrip(), *itertools.islice(advice, 1)])
        return dataclasses.replace(
            base,
            kind=error.kind or ("mistake" if error.is_mistake else "exception"),
            message=error.summary if error.is_mistake or error.kind else message,
            traceback=error.traceback or None,
            place=error.place,
        )
    code = rank.exit_code or 0
    message = f"{_who(rank)} {describe_exit(code, rank.out_of_memory)}{_step_of(rank)}"
    if code < 0:
        return dataclasses.replace(
            base, kind="signal", message=message, signal=signal_name(-code), exit_code=None
        )
    # A shell reports its child's death by a signal as 128 and up. That may be bad luck twice.
    place = f"exit {code}" if code < FIRST_SIGNAL_STATUS else None
    return dataclasses.replace(base, message=message, place=place)


def _of_assertion(rank: RankReport) -> Cause:
    """Blame a device-side assert. Whatever the rank raised afterwards only follows from it."""
    message = (
        f"{_who(rank)} hit a device-side assert{_step_of(rank)}: {rank.gpu_assertion}\n"
        "Most often an index is out of range, such as a label or a token id. CUDA reports it at "
        f"some later call. To see the line, {_BLOCKING}."
    )
    traceback = (rank.error and rank.error.traceback) or None
    where = (rank.rank, rank.pod, rank.step)
    return Cause("exception", message, *where, traceback=traceback, place=rank.gpu_assertion)


def _of_nccl_timeout(ranks: Sequence[RankReport], waiting: Sequence[RankReport]) -> Cause:
    """NCCL ends the ranks that wait, so the one to blame is among the others."""
    what = f"NCCL timed out in {waiting[0].nccl_timeout}"
    advice = (
        "Every rank must make the same collective calls in the same order. If a rank is only "
        "slow, give init_process_group a longer timeout."
    )
    if absent := [rank for rank in ranks if rank not in waiting and rank.exit_code is None]:
        cause = _hang(absent, what)
        return dataclasses.replace(cause, message=f"{cause.message}\n{advice}")
    if len(waiting) < len(ranks):
        gone = min((rank for rank in ranks if rank not in waiting), key=_when)
        cause = _of_rank(gone)
        return dataclasses.replace(cause, message=f"{cause.message}, and then {what}")
    step = furthest_step([PodReport(list(ranks))])
    advice += " --env NCCL_DEBUG=INFO shows trouble with the network."
    return Cause("hang", f"{what} on every rank{_at(step)}\n{advice}", step=step)


def _of_lost_contact(ranks: Sequence[RankReport], first: RankReport) -> Cause:
    gone = [rank for rank in ranks if rank.exit_code == 0 and not rank.signalled]
    if gone and not any(rank.signalled for rank in ranks):
        early = min(gone, key=_when)
        message = (
            f"{_who(early)} exited with status 0{_step_of(early)}, while others still needed it"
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


def _hang(ranks: Sequence[RankReport], what: str) -> Cause:
    stuck = [rank for rank in ranks if rank.exit_code is None]
    stacks = {rank.rank: main_stack(rank.stack) for rank in stuck if rank.stack}
    shown = {str(number): stack for number, stack in stacks.items()}
    odd = _odd_one_out(stuck, stacks)
    advice = ""
    if all(rank.gpu_is_busy for rank in stuck):
        others = ", or the ranks wait in different collectives" if len(stuck) > 1 else ""
        advice = (
            f"\nThe GPU has not finished its work: a kernel is stuck{others}. To see which, "
            f"{_BLOCKING}. If it moves between runs, look for Xid errors in `dmesg`."
        )
    if odd is None:
        step = furthest_step([PodReport(list(ranks))])
        message = f"{what}{_at(step)}, and no rank stands out{advice}"
        return Cause("hang", message, step=step, stacks=shown)
    how = "is stopped by a signal" if odd.frozen else "is the odd one out"
    message = f"{what}: {_who(odd)} {how}{_step_of(odd)}{advice}"
    return Cause(
        "hang", message, odd.rank, odd.pod, odd.step, traceback=stacks.get(odd.rank), stacks=shown
    )


def _odd_one_out(stuck: Sequence[RankReport], stacks: dict[int, str]) -> RankReport | None:
    sharing = Counter(stacks.values())

    def oddness(rank: RankReport) -> tuple[int, ...]:
        stack = stacks.get(rank.rank, "")
        innermost = "".join(stack.splitlines()[-2:])
        is_waiting = bool(_WAITING.search(innermost))
        # A rank that waits in NCCL has a busy GPU, wherever its Python stands.
        is_free = (not rank.gpu_is_busy, not is_waiting)
        return rank.frozen, -rank.collectives, *is_free, -sharing[stack], -(rank.step or 0)

    is_all_alike = len(stuck) > 1 and len(set(map(oddness, stuck))) == 1
    return None if is_all_alike else max(stuck, key=oddness)


def main_stack(dump: str) -> str:
    """Return the main thread's frames from faulthandler's dump, in the order of a traceback."""
    frames = [line for line in dump.strip().split("\n\n")[-1].splitlines() if line.startswith("  ")]
    return "\n".join(line for line in reversed(frames) if not _LAUNCHER_FRAME.search(line))


def furthest_step(pods: Sequence[PodReport]) -> int | None:
    steps = [*(pod.step for pod in pods), *(rank.step for pod in pods for rank in pod.ranks)]
    return max((step for step in steps if step is not None), default=None)
