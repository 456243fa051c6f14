"""Everything that `describe` tells of a run."""

import shlex
from typing import Any

from paceline.backends.status import RunStatus
from paceline.backends.wording import describe_size, describe_step
from paceline.cli import searches, summary, text
from paceline.client import Run
from paceline.records import to_json
from paceline.states import State
from paceline.store.attempts import Attempt
from paceline.store.metrics import describe
from paceline.store.presence import PodState
from paceline.store.retention import best_first

_ATTEMPTS_SHOWN = 10


def as_json(run: Run, status: RunStatus) -> dict[str, Any]:
    files = run._files
    plan, checkpoints = files.plan(), checkpoints_json(run)
    presences = files.presences.read(plan.launch).values() if status.state.is_active else ()
    launchers = {
        each.member.name: {"pid": each.pid, "ranks": each.rank_pids or {}}
        for each in presences
        if each.state is not PodState.GONE
    }
    return {
        **summary.status_json(status),
        "path": run.path,
        "target": files.read_job()["source"]["target"],
        "workdir": plan.workdir,
        "seed": None if status.is_manifest else plan.seed,
        "hparams": plan.experiment.hparams if plan.experiment and not plan.search else None,
        "ranking": searches.trials_json(run, status) if plan.search else None,
        "data": [to_json(used) for used in files.search_run().data.of(plan)],
        "max_restarts": plan.max_restarts,
        "hang_timeout": plan.hang_timeout,
        "checkpoint": _chosen(checkpoints, "best" if plan.search else "latest"),
        "pods": [{**to_json(pod), **launchers.get(pod.name, {})} for pod in status.pods]
        or [{"name": name, **facts} for name, facts in launchers.items()],
        "attempts": [_attempt_json(attempt) for attempt in files.attempts.history()],
    }


def _chosen(checkpoints: list[dict[str, Any]], mark: str) -> dict[str, Any] | None:
    return next((each for each in checkpoints if each[mark]), None)


def checkpoints_json(run: Run) -> list[dict[str, Any]]:
    """Of a search, those of every trial, with only the best of all marked so."""
    if trials := run.trials():
        best = best_first([each for trial in trials for each in trial.checkpoints()])[:1]
        return [
            {**each, "trial": trial.name, "best": each["id"] in [one.id for one in best]}
            for trial in trials
            for each in checkpoints_json(trial)
        ]
    manifests = run.checkpoints()
    best = best_first(manifests)[:1]
    return [
        {
            **{key: getattr(manifest, key) for key in ("id", "step", "time", "size", "reason")},
            "path": f"{run.path}/checkpoints/{manifest.id}",
            "validation": manifest.validation,
            "machine": manifest.machine,
            "latest": manifest is manifests[-1],
            "best": manifest in best,
        }
        for manifest in manifests
    ]


def in_brief(status: RunStatus) -> str:
    """For a run whose store cannot be read just now."""
    rows = [("Name:", status.name), ("State:", status.state), ("Cluster:", status.cluster)]
    return "\n\n".join([text.table(rows), *(f"Held up: {each}" for each in status.problems)])


def as_text(run: Run, status: RunStatus) -> str:
    plan, facts = run._files.plan(), as_json(run, status)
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


def _attempt_json(attempt: Attempt) -> dict[str, Any]:
    end = to_json(attempt.end) if attempt.end else {}
    return {
        "number": attempt.start.number,
        "ranks": attempt.start.world_size,
        "started": attempt.start.time,
        "ended": end.get("time"),
        "outcome": end["outcome"].value if end else None,
        "step": end.get("step"),
        "cause": (end.get("cause") or {}).get("message"),
    }
