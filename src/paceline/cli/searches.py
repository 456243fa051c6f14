"""The trials of a search, as a table."""

from typing import Any

from paceline.cli import text
from paceline.store.metrics import describe, format_value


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
