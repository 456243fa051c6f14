"""Start runs and look at them from Python. The command line is a view of this."""

from paceline.client.lookup import get_run, list_runs
from paceline.client.run import Run
from paceline.client.submission import submit

__all__ = ["Run", "get_run", "list_runs", "submit"]
