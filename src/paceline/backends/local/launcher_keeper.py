"""The controller's dealings with pods that run our launcher."""

import contextlib
from collections.abc import Sequence

from paceline.backends.local.launcher_image import LauncherImage
from paceline.backends.local.pod import Exit, Image, LocalPod
from paceline.backends.status import Observed, RunStatus, derive
from paceline.job.job import Job
from paceline.job.job_status import JobStatus
from paceline.job.stages import Stage
from paceline.store.runs import RunFolder


class LauncherKeeper:
    def __init__(self, run: RunFolder, job: Job) -> None:
        self._run, self._launch = run, job.plan.launch
        self._image = LauncherImage(run, job.plan.workdir)
        self._pod_trouble: str | None = None

    def image(self, stage: Stage) -> Image:
        return self._image

    def note_exit(self, pod: LocalPod, exit: Exit, job_status: JobStatus) -> None:
        how = "was stopped by a signal" if pod.was_frozen else exit.container.ending
        ending = f"pod {pod.pod.name} {how}"
        if exit.container.exit_code:
            self._pod_trouble = f"{ending}. `paceline logs {self._run.name}` has its output"
        with contextlib.suppress(OSError):
            self._run.speak_for_pod(self._launch, pod.pod.index, ending)

    def status(
        self, before: RunStatus, job: Job, job_status: JobStatus, pods: Sequence[LocalPod]
    ) -> RunStatus:
        seen = Observed(
            job.plan,
            job_status.conditions,
            any(pod.is_live for pod in pods),
            self._run.attempts.history(),
            list(self._run.presences.read(self._launch).values()),
            self._run.checkpoints.saved_train_seconds(),
            self._pod_trouble,
        )
        return derive(before, seen)
