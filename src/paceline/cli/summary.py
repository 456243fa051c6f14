"""Statuses, causes and log lines, as text."""

import textwrap
from typing import Any

from paceline.backends.status import RunStatus
from paceline.cli.text import counted, duration
from paceline.job.kubeflow import MAIN_CONTAINER
from paceline.records import to_json
from paceline.states import State
from paceline.store.attempts import Cause
from paceline.store.logs import LogLine


def status_json(status: RunStatus) -> dict[str, Any]:
    return {**to_json(status), "goodput": status.goodput}


def log_text(line: LogLine, has_several_ranks: bool) -> str:
    if line.container is not None:
        source = line.pod if line.container == MAIN_CONTAINER else f"{line.pod}/{line.container}"
        return f"[{source}] {line.text}"
    return (
        f"[rank {line.rank}] {line.text}"
        if has_several_ranks and line.rank is not None
        else line.text
    )


def describe_size(status: RunStatus) -> str:
    if status.is_manifest:
        return counted(status.nodes, "pod")
    ranks = counted(status.nodes * status.nproc, "rank")
    return ranks if status.nodes == 1 else f"{ranks} ({status.nodes} nodes)"


def describe_step(status: RunStatus) -> str | None:
    if status.step is None:
        return None
    return f"{status.step}/{status.total_steps}" if status.total_steps else str(status.step)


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
    if status.state is State.SUSPENDED:
        return [f"{name} is Suspended{at}. Continue it with `paceline resume {name}`."]
    after = f" after {counted(status.restarts, 'restart')}" if status.restarts else ""
    took = duration(status.wall_seconds)
    if status.state is State.SUCCEEDED:
        if status.cause and status.cause.kind == "rejection":
            return [f"{name} Succeeded without finishing{at}: {status.cause.message}"]
        said = [status.conditions[-1].message] if status.is_manifest else []
        return [" ".join([*said, f"{name} Succeeded{at}{after}, in {took}."])]
    is_mistake = status.cause and status.cause.kind == "mistake"
    why = f": {status.gave_up}" if status.gave_up and not is_mistake else ""
    first, *details = cause_lines(status.cause) if status.cause else ["unknown"]
    return [
        f"{name} Failed{after}{why}.",
        f"cause: {first}",
        *details,
        f"When that is mended, `paceline resume {name}` tries again.",
    ]
