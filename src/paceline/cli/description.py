"""Everything that `describe` tells of a run."""

import shlex

from paceline.backends.status import RunStatus
from paceline.backends.wording import describe_size, describe_step
from paceline.cli import searches, summary, text
from paceline.client import Run
from paceline.client.facts import run_json
from paceline.states import State
from paceline.store.metrics import describe

_ATTEMPTS_SHOWN = 10


def in_brief(status: RunStatus) -> str:
    """For a run whose store cannot be read just now."""
    rows = [("Name:", status.name), ("State:", status.state), ("Cluster:", status.cluster)]
    return "\n\n".join([text.table(rows), *(f"Held up: {each}" for each in status.problems)])


def as_text(run: Run, status: RunStatus) -> str:
    plan, facts = run._files.plan(), run_json(run, status)
    checkpoint, goodput = facts["checkpoint"], status.goodput
    validations = [report for report in run.metrics() if report.group == "validation"]
    arguments = [] if plan.experiment else plan.program.args
    rows = {
        "Name": run.name,
        "ID": status.number,
        "State": f"{status.state} ({status.gave_up})" if status.gave_up else status.state,
        "Step": describe_step(status),
        "Size": describe_size(status),
        "Restarts": str(status.restarts),
        "Preemptions": status.preemptions,
        "Goodput": goodput and f"{goodput:.0%} of {text.duration(status.wall_seconds)}",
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
        parts.append(searches.table_of(facts["ranking"]))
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
                (a["cause"] or "-").splitlines()[0][:100],
            )
            for a in facts["attempts"][-_ATTEMPTS_SHOWN:]
        ]
        parts.append(text.table([("ATTEMPT", "RANKS", "OUTCOME", "STEP", "CAUSE"), *attempts]))
    parts += (f"Held up: {problem}" for problem in status.problems)
    if status.cause:
        is_final = status.state is State.FAILED or status.cause.kind == "rejection"
        label = "Cause" if is_final else "Latest failure"
        parts.append(f"{label}: " + "\n".join(summary.cause_lines(status.cause, all_stacks=True)))
    return "\n\n".join(parts)
