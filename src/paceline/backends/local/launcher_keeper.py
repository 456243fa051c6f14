"""The controller's dealings with pods that run our launcher."""

import contextlib
from collections.abc import Sequence

from paceline.backends.emulator.pod import Exit, Image, LocalPod
from paceline.backends.local.launcher_image import LauncherImage
from paceline.backends.status import derive, observe
from paceline.job.spec import Job
from paceline.job.status import RunStatus
from paceline.kubeflow.pods import Stage
from paceline.kubeflow.reconcile import JobStatus
from paceline.store.runs import RunFolder


class LauncherKeeper:
    def __init__(self, run: RunFolder, job: Job) -> None:
        self._run, self._launch = run, job.plan.launch
        self._image = LauncherImage(run, job)
        self._pod_trouble: str | None = None

    def image(self, stage: Stage) -> Image:
        return self._image

    def note_exit(self, pod: LocalPod, exit: Exit, job_status: JobStatus) -> None:
        how = "was stopped by a signal" if pod.was_frozen else exit.container.ending
        ending = f"pod {pod.pod.name} {how}"
        if exit.container.exit_code:
            self._pod_trouble = f"{ending}. `paceline logs {self._run.name}` has its output"
            if recorded := self._run.trouble_in(self._launch):
                self._pod_trouble = recorded.message
            self._pod_trouble = self._run.reserve.trouble() or self._pod_trouble
        with contextlib.suppress(OSError):
            self._run.report_dead_pod(self._launch, pod.pod.index, ending)

    def status(
        self, before: RunStatus, job: Job, job_status: JobStatus, pods: Sequence[LocalPod]
    ) -> RunStatus:
        is_live = any(pod.is_live for pod in pods)
        return derive(
            before, observe(self._run, job.plan, job_status.conditions, is_live, self._pod_trouble)
        )
