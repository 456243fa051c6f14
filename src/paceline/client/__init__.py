"""Start runs and look at them from Python. The command line is a view of this."""

from typing import TYPE_CHECKING, Any

from paceline.client.lookup import get_run, list_runs
from paceline.client.run import Run

if TYPE_CHECKING:
    from paceline.client.submission import render, submit
    from paceline.client.verification import verify

__all__ = ["Run", "get_run", "list_runs", "render", "submit", "verify"]


def __getattr__(name: str) -> Any:
    """Starting a job needs pydantic, which looking at runs should not wait for."""
    if name == "verify":
        from paceline.client import verification

        return verification.verify
    if name not in ("render", "submit"):
        raise AttributeError(f"module 'paceline.client' has no attribute {name!r}")
    from paceline.client import submission

    return getattr(submission, name)
