"""What a failed pod does to its job, and when it is replaced.

This is the only statement of that policy. The local controller and the operator apply it, and the
podFailurePolicy of an Indexed Job or a TrainJob is derived from it.
"""

import enum
from dataclasses import dataclass

from paceline.common.process import FIRST_SIGNAL_STATUS
from paceline.common.retry import delay_before_retry
from paceline.job.plan import EXIT_REPLACE_ME

NOT_RESUMABLE = "paceline cannot resume this script, so it restarts it only with --max-restarts"
_QUICK_FAILURE_SECONDS = 10.0


class ExitAction(str, enum.Enum):
    """The values are those of a Job's podFailurePolicy."""

    FAIL_JOB = "FailJob"
    COUNT = "Count"
    IGNORE = "Ignore"


@dataclass(frozen=True)
class ExitPolicy:
    by_exit_code: bool
    """As in Kubeflow's restartPolicy ExitCode: only an exit by a signal is worth another pod."""
    runs_launcher: bool
    """Then a pod exits with EXIT_REPLACE_ME only when it is preempted."""

    def action(self, exit_code: int | None, is_disrupted: bool = False) -> ExitAction:
        """A disrupted pod was ended by the cluster, so its exit code says nothing of the job."""
        if is_disrupted or (self.runs_launcher and exit_code == EXIT_REPLACE_ME):
            return ExitAction.IGNORE
        if self.by_exit_code and exit_code is not None and exit_code < FIRST_SIGNAL_STATUS:
            return ExitAction.FAIL_JOB
        return ExitAction.COUNT


LAUNCHER_POLICY = ExitPolicy(by_exit_code=True, runs_launcher=True)


def out_of_restarts(max_restarts: int) -> str:
    return f"it has used up --max-restarts {max_restarts}"


def back_off(action: ExitAction, age: float, quick_failures: int) -> tuple[int, float]:
    """Return a node's new count of quick failures in a row, and the delay before its next pod."""
    if action is ExitAction.IGNORE or age >= _QUICK_FAILURE_SECONDS:
        return 0, 0.0
    return quick_failures + 1, delay_before_retry(quick_failures)
