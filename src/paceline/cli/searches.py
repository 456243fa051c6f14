"""The trials of a search, as JSON and as a table."""

from typing import Any

from paceline.backends.status import RunStatus
from paceline.backends.trial import trial_status
from paceline.cli import text
from paceline.client import Run
from paceline.errors import InvalidCall
from paceline.store.metrics import describe, format_value
from paceline.store.ranking import Standing, ranking, standing_of
from paceline.store.rungs import Rungs


def standings(run: Run) -> list[Standing]:
    """Best first. A single experiment is its own one trial."""
    plan = run._files.plan()
    if plan.experiment is None:
        raise InvalidCall(f"{run.name} was not made from an experiment config, and has no trials.")
    return ranking(run._files) if plan.search else [standing_of(run._files)]


def trials_json(run: Run, status: RunStatus | None = None) -> list[dict[str, Any]]:
    status, experiment = status or run.status(), run._files.plan().experiment
    listed = []
    for each in standings(run):
        plan, saved = each.run.plan(), each.checkpoint
        own = trial_status(each.run, status) if plan.trial and status.trials else status
        listed.append(
            {
                "name": each.run.name,
                "number": each.number,
                "state": own.state,
                "step": each.steps,
                "hparams": each.hparams,
                "value": each.value,
                "metric": experiment and experiment.config["searcher"]["metric"],
                "stopped_at_rung": Rungs(each.run, plan).stopped_early_at if plan.trial else None,
                "cause": own.cause and own.cause.message,
                "is_rejected": bool(own.cause and own.cause.kind == "rejection"),
                "checkpoint": saved and str(each.run.checkpoints.folder / saved.id),
            }
        )
    return listed


def table_of(trials: list[dict[str, Any]]) -> str:
    if not trials:
        return "No trial has started yet."

    def state(trial: dict[str, Any]) -> str:
        early = trial["stopped_at_rung"] and f"Stopped at rung {trial['stopped_at_rung']}"
        return "Rejected" if trial["is_rejected"] else early or str(trial["state"])

    rows = [
        (
            t["name"],
            t["number"],
            state(t),
            t["step"],
            format_value(t["value"]) or None,
            describe(t["hparams"]),
        )
        for t in trials
    ]
    return text.table(
        [("TRIAL", "ID", "STATE", "STEP", trials[0]["metric"], "HYPERPARAMETERS"), *rows]
    )
