"""Statuses and causes, as text."""

import textwrap

from paceline.backends.status import RunStatus
from paceline.backends.wording import describe_step
from paceline.cli.text import duration
from paceline.states import State
from paceline.store.attempts import Cause
from paceline.words import counted


def cause_lines(cause: Cause, *, all_stacks: bool = False) -> list[str]:
    lines = [cause.message]
    if cause.traceback:
        lines.append(textwrap.indent(cause.traceback.rstrip(), "    "))
    ranks_by_stack: dict[str, list[str]] = {}
    for rank, stack in cause.stacks.items():
        if rank != str(cause.rank) and (all_stacks or cause.rank is None):
            ranks_by_stack.setdefault(stack, []).append(rank)
    for stack, ranks in ranks_by_stack.items():
        lines += [f"stack of rank {', '.join(ranks)}:", textwrap.indent(stack, "    ")]
    if cause.kind not in ("mistake", "rejection"):
        lines += [f"consequence: {consequence}" for consequence in cause.consequences[:8]]
    return lines


def closing_lines(status: RunStatus) -> list[str]:
    """How a run came to rest, and what to do next."""
    name, at = status.name, "" if status.step is None else f" at step {status.step}"
    if status.trials:
        at = f" with {describe_step(status)} ended"
    if status.state is State.SUSPENDED and status.gave_up and status.cause:
        return [f"{name} is Suspended{at}: {status.cause.message}"]
    again = f"`paceline resume {name}` starts the script again from its top"
    if status.state is State.SUSPENDED and not status.can_resume:
        return [f"{name} is Suspended{at}. paceline keeps no state of it, so {again}."]
    if status.state is State.SUSPENDED:
        return [f"{name} is Suspended{at}. Continue it with `paceline resume {name}`."]
    after = f" after {counted(status.restarts, 'restart')}" if status.restarts else ""
    took = duration(status.wall_seconds)
    if status.state is State.SUCCEEDED:
        if status.cause and status.cause.kind == "rejection":
            return [f"{name} Succeeded without finishing{at}: {status.cause.message}"]
        said = [status.conditions[-1].message] if status.is_manifest else []
        return [" ".join([*said, f"{name} Succeeded{at}{after}, in {took}."])]
    is_mistake = not status.trials and status.cause and status.cause.kind == "mistake"
    again = f"`paceline resume {name}` tries again" if status.can_resume else again
    why = f": {status.gave_up}" if status.gave_up and not is_mistake else ""
    first, *details = cause_lines(status.cause) if status.cause else ["unknown"]
    return [
        f"{name} Failed{after}{why}.",
        f"cause: {first}",
        *details,
        f"When the cause is fixed, {again}.",
    ]
