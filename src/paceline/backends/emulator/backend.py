"""The backend of `--on local` for a Kubernetes manifest."""

import dataclasses

from paceline.backends.emulator.review import review
from paceline.backends.host.backend import HostBackend
from paceline.job.options import Options
from paceline.job.spec import Submission


class EmulatorBackend(HostBackend):
    controller_module = "paceline.backends.emulator.controller"

    def fit(self, submission: Submission, options: Options) -> Submission:
        adapted = review(submission, self.local)
        return dataclasses.replace(submission, notes=[adapted, *submission.notes])
