"""The text of `describe`, and of the lines that end `run` and `wait`."""

import shlex
import textwrap
from typing import Any

from paceline.cli import performance, text
from paceline.cli.text import duration
from paceline.client import Run
from paceline.client.performance import Performance
from paceline.client.views import run_json
from paceline.common.console import counted, in_full
from paceline.common.records import from_json
from paceline.job.status import (
    Cause,
    RunStatus,
    State,
    describe_size,
    describe_state,
    describe_step,
)
from paceline.store.metrics import describe, format_value

_ATTEMPTS_SHOWN = 10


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
    """Say how a run came to rest, and what to do next."""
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
        if status.stopped_at_rung:
            return [f"{name} was stopped by its search at rung {status.stopped_at_rung},{at}."]
        said = [status.conditions[-1].message] if status.is_manifest else []
        return [" ".join([*said, f"{name} Succeeded{at}{after}, in {took}."])]
    is_mistake = not status.trials and status.cause and status.cause.kind == "mistake"
    again = f"`paceline resume {name}` tries again" if status.can_resume else again
    why = f": {status.gave_up}" if status.gave_up and not is_mistake else ""
    if status.cause and status.cause.kind == "divergence" and not status.trials:
        again += f", and `paceline fork {name} --step N` goes further back"
    first, *details = cause_lines(status.cause) if status.cause else ["unknown"]
    return [
        f"{name} Failed{after}{why}.",
        f"cause: {first}",
        *details,
        f"When the cause is fixed, {again}.",
    ]


def table_of(trials: list[dict[str, Any]]) -> str:
    if not trials:
        return "No trial has started yet."

    rows = [
        (
            t["name"],
            t["number"],
            t["state_text"],
            t["step"],
            format_value(t["value"]) or None,
            in_full(t["hparams"]),
        )
        for t in trials
    ]
    return text.table(
        [("TRIAL", "ID", "STATE", "STEP", trials[0]["metric"], "HYPERPARAMETERS"), *rows]
    )


def in_brief(status: RunStatus) -> str:
    """Describe a run whose store cannot be read just now."""
    rows = [("Name:", status.name), ("State:", status.state), ("Cluster:", status.cluster)]
    return "\n\n".join([text.table(rows), *(f"Held up: {each}" for each in status.problems)])


def _bad_node(node: str, status: RunStatus) -> str:
    if any(pod.node == node and pod.phase == "Running" for pod in status.pods):
        now = f"A pod is still there. `kubectl cordon {node}` keeps the next one away."
    else:
        now = "Its pod has left it."
    return f"Bad node: {node} was the first cause of a failure twice. {now}"


def as_text(run: Run, status: RunStatus) -> str:
    plan, facts = run.files.plan(), run_json(run, status)
    checkpoint, goodput = facts["checkpoint"], status.goodput
    validations = [report for report in run.metrics() if report.group == "validation"]
    arguments = [] if plan.experiment else plan.program.args
    measured = from_json(Performance, facts["performance"])
    rows = {
        "Name": run.name,
        "ID": status.number,
        "State": f"{status.state} ({status.gave_up})" if status.gave_up else describe_state(status),
        "Step": describe_step(status),
        "Forked from": status.parent and f"{status.parent.run} at step {status.parent.step}",
        "Size": describe_size(status),
        "Restarts": str(status.restarts),
        "Preemptions": status.preemptions,
        "Goodput": goodput and f"{goodput:.0%} of {text.duration(status.wall_seconds)}",
        **performance.summary(measured),
        "Validation": validations
        and f"step {validations[-1].step}: {describe(validations[-1].metrics)}",
        "Checkpoint": checkpoint
        and not plan.search
        and f"step {checkpoint['step']}: {checkpoint['id']}",
        "Best checkpoint": plan.search
        and checkpoint
        and f"{checkpoint['trial']}, step {checkpoint['step']}: {checkpoint['path']}",
        "Target": shlex.join([facts["target"], *arguments]),
        "Hyperparameters": ", ".join(f"{k}={v}" for k, v in (facts["hparams"] or {}).items()),
        "Data": "; ".join(
            f"{d['source']} ({d['digest'][:12]}) at {d['path']}" for d in facts["data"]
        ),
        "Seed": None if status.is_manifest else str(plan.seed),
        "Created": text.moment(status.created),
        "Cluster": status.cluster,
        "Folder": run.path,
    }
    parts = [text.table([(f"{label}:", value) for label, value in rows.items() if value])]
    if plan.search:
        parts.append(table_of(facts["ranking"]))
    if status.is_manifest:
        conditions = [(c.type, c.status, c.reason, c.message) for c in status.conditions]
        parts.append(text.table([("CONDITION", "STATUS", "REASON", "MESSAGE"), *conditions]))
    if status.cluster and status.pods:
        placed = [(p.name, p.phase, p.restarts, p.exit_code, p.node) for p in status.pods]
        parts.append(text.table([("POD", "PHASE", "RESTARTS", "EXIT", "NODE"), *placed]))
    elif status.pods:
        listed = [(p.name, p.phase, p.restarts, p.exit_code, p.pid) for p in status.pods]
        parts.append(text.table([("POD", "PHASE", "RESTARTS", "EXIT", "PID"), *listed]))
    elif facts["pods"]:
        pods = [
            (pod["name"], pod["pid"], ", ".join(f"{r} (pid {p})" for r, p in pod["ranks"].items()))
            for pod in facts["pods"]
        ]
        parts.append(text.table([("POD", "PID", "RANKS"), *pods]))
    if len(facts["attempts"]) > 1 and not plan.search:
        attempts = [
            (
                a["number"],
                a["ranks"],
                a["outcome"],
                a["step"],
                (a["cause"] or "-").splitlines()[0],
            )
            for a in facts["attempts"][-_ATTEMPTS_SHOWN:]
        ]
        parts.append(text.table([("ATTEMPT", "RANKS", "OUTCOME", "STEP", "CAUSE"), *attempts]))
    parts += performance.details(measured)
    parts += (f"Held up: {problem}" for problem in status.problems)
    parts += (_bad_node(node, status) for node in status.bad_nodes)
    if status.cause:
        is_final = status.state is State.FAILED or status.cause.kind == "rejection"
        label = "Cause" if is_final else "Latest failure"
        parts.append(f"{label}: " + "\n".join(cause_lines(status.cause, all_stacks=True)))
    return "\n\n".join(parts)
