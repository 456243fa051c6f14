"""Decide from the pods' reports how an attempt ended, and whether another follows. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline.common.retry import delay_before_retry
from paceline.job.exits import NOT_RESUMABLE, out_of_restarts
from paceline.job.status import Cause
from paceline.launch.diagnosis import first_cause, furthest_step
from paceline.store.attempts import End, KillRequest, Outcome, PodReport, SaveRequest


@dataclass(frozen=True)
class Evidence:
    pods: Sequence[PodReport]
    save_request: SaveRequest | None = None
    kill_request: KillRequest | None = None
    may_restart: bool = True
    """paceline can resume the script, or the user has asked for restarts."""
    is_retry: bool = False
    """Each attempt starts from the top, as the user has asked, so a failure may well repeat."""
    unused_values: str | None = None
    """What to say if no rank has read the trial's hyperparameters."""


def decide(evidence: Evidence, earlier: Sequence[End], max_restarts: int, now: float) -> End:
    """Return the attempt's end. `earlier` has the ends of this launch's earlier attempts."""
    ranks = [rank for pod in evidence.pods for rank in pod.ranks]
    hung_seconds = evidence.kill_request.hung_seconds if evidence.kill_request else None
    cause = first_cause(evidence.pods, hung_seconds)
    step = furthest_step(evidence.pods)
    outcome = _outcome(evidence, cause)
    if outcome is Outcome.PREEMPTED and not evidence.may_restart:
        outcome, cause = Outcome.FAILED, Cause("signal", "it was preempted", signal="SIGTERM")
    has_read = any(rank.has_read_hparams for rank in ranks)
    if outcome is Outcome.SUCCEEDED and evidence.unused_values and not (cause or has_read):
        outcome, cause = Outcome.FAILED, Cause("unused", evidence.unused_values)
    gave_up, delay, drops_snapshots = None, 0.0, False
    if outcome is Outcome.FAILED:
        assert cause is not None
        failures = [end for end in earlier if end.outcome is Outcome.FAILED]
        is_repeat = not evidence.is_retry and _is_repeat(cause, failures)
        is_suspect = cause.kind != "divergence" and any(rank.from_snapshot for rank in ranks)
        drops_snapshots = is_repeat and is_suspect
        is_hopeless = is_repeat and not drops_snapshots
        if cause.kind == "divergence" and is_repeat:  # the first one saw where it began
            cause = next(e.cause for e in failures if e.cause and e.cause.kind == cause.kind)
        gave_up = _reason_to_give_up(cause, is_hopeless, len(failures), max_restarts)
        if not (gave_up or evidence.may_restart):
            gave_up = NOT_RESUMABLE
        delay = delay_before_retry(_fruitless_retries([*(end.step for end in failures), step]))
    elif cause and cause.kind == "lost":
        cause = None  # ranks that were not yet training just die of the request to save
    return End(
        now,
        outcome,
        step,
        cause,
        gave_up,
        delay,
        total_steps=max((rank.total_steps or 0 for rank in ranks), default=0) or None,
        train_seconds=ranks[0].train_seconds if ranks else 0.0,
        drops_snapshots=drops_snapshots,
    )


def announcement(end: End, earlier: Sequence[End], max_restarts: int) -> str | None:
    """Return the log line for an attempt that another one follows, or else None."""
    if end.is_final or end.outcome is Outcome.STOPPED:
        return None
    if end.outcome is Outcome.FAILED and end.cause:
        count = 1 + sum(other.outcome is Outcome.FAILED for other in earlier)
        wait = f" in {end.delay:g} s" if end.delay else ""
        why = ", without the snapshot that led to the same failure" if end.drops_snapshots else ""
        return f"{end.cause.message}\npaceline: restart {count} of {max_restarts}{wait}{why}"
    at_step = "" if end.step is None else f" at step {end.step}"
    trouble = f" ({end.cause.message})" if end.cause else ""
    what = "changing size" if end.outcome is Outcome.RESIZED else "preempted"
    return f"{what}{at_step}{trouble}"


def never_met(evidence: Evidence, end: End) -> str | None:
    """Return the log line for several ranks that have each trained a model of their own."""
    ranks = [rank for pod in evidence.pods for rank in pod.ranks]
    is_apart = len(ranks) > 1 and all(rank.was_alone for rank in ranks)
    if end.outcome is not Outcome.SUCCEEDED or not is_apart or not any(r.step for r in ranks):
        return None
    return (
        f"the {len(ranks)} ranks never joined a process group, so each has trained a model of its "
        f"own. Under Lightning, give the Trainer devices={len(evidence.pods[0].ranks)}"
        f"{f' and num_nodes={len(evidence.pods)}' if evidence.pods[1:] else ''}. On CPUs, "
        "Accelerate needs cpu=True, and Transformers use_cpu=True. In plain PyTorch, call "
        "init_process_group and use DDP."
    )


def _outcome(evidence: Evidence, cause: Cause | None) -> Outcome:
    ranks = [rank for pod in evidence.pods for rank in pod.ranks]
    was_interrupted = any(rank.signalled or rank.preempted for rank in ranks)
    if cause is None and not was_interrupted and all(rank.exit_code == 0 for rank in ranks):
        return Outcome.SUCCEEDED
    if cause and cause.kind == "rejection":
        return Outcome.SUCCEEDED
    requested = evidence.save_request.outcome if evidence.save_request else None
    if cause is None or requested is Outcome.STOPPED:
        return requested or Outcome.PREEMPTED
    # Whatever follows a request to save is put down to that request, and spends no budget.
    culprit = next((rank for rank in ranks if rank.rank == cause.rank), None)
    came_first = culprit and not culprit.signalled and cause.signal != "SIGTERM"
    is_excused = cause.kind == "lost" or (was_interrupted and not came_first)
    return requested if requested and is_excused else Outcome.FAILED


def _is_repeat(cause: Cause, failures: Sequence[End]) -> bool:
    if cause.kind == "divergence":  # the step at which it is noticed varies
        return any(end.cause and end.cause.kind == cause.kind for end in failures)
    earlier = [(end.cause.place, end.cause.step) for end in failures if end.cause]
    return cause.place is not None and (cause.place, cause.step) in earlier


def _reason_to_give_up(
    cause: Cause, is_hopeless: bool, failures: int, max_restarts: int
) -> str | None:
    if cause.kind == "change":
        return "only `resume` takes changes"
    if cause.kind == "divergence" and is_hopeless:
        return "it diverged again after a restart from finite weights"
    if cause.kind in ("mistake", "unused"):
        return "a restart would not fix this"
    if is_hopeless:
        return "it failed in the same way at the same step twice"
    if failures >= max_restarts:
        return out_of_restarts(max_restarts)
    return None


def _fruitless_retries(steps: list[int | None]) -> int:
    """Count the latest failures that got no further than the one before."""
    count = 0
    while count + 1 < len(steps) and (steps[-1 - count] or 0) <= (steps[-2 - count] or 0):
        count += 1
    return count
