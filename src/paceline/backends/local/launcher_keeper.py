"""The controller's dealings with pods that run our launcher."""

import contextlib
import dataclasses
from collections.abc import Sequence

from paceline.backends.local.launcher_image import LauncherImage
from paceline.backends.local.pod import Exit, Image, LocalPod
from paceline.backends.status import Observed, RunStatus, derive
from paceline.job.job import Job
from paceline.job.reconcile import JobStatus
from paceline.job.stages import Stage
from paceline.store.attempts import PodReport
from paceline.store.presence import PodState
from paceline.store.runs import RunFolder


class LauncherKeeper:
    def __init__(self, run: RunFolder, job: Job) -> None:
        self._run, self._launch = run, job.plan.launch
        self._image = LauncherImage(run, job.plan.workdir)
        self._pod_trouble: str | None = None
        self._saved: tuple[list[str], float] = ([], 0.0)

    def image(self, stage: Stage) -> Image:
        return self._image

    def note_exit(self, pod: LocalPod, exit: Exit, job_status: JobStatus) -> None:
        how = "was stopped by a signal" if pod.was_frozen else exit.container.ending
        ending = f"pod {pod.pod.name} {how}"
        if exit.container.exit_code:
            self._pod_trouble = f"{ending}. `paceline logs {self._run.name}` has its output"
        with contextlib.suppress(OSError):
            self._speak_for(pod, ending)

    def status(
        self, before: RunStatus, job: Job, job_status: JobStatus, pods: Sequence[LocalPod]
    ) -> RunStatus:
        seen = Observed(
            job.plan,
            job_status.conditions,
            any(pod.is_live for pod in pods),
            self._run.attempts.history(),
            list(self._run.presences.read(self._launch).values()),
            self._saved_train_seconds(),
            self._pod_trouble,
        )
        return derive(before, seen)

    def _speak_for(self, pod: LocalPod, ending: str) -> None:
        """Tell the other launchers at once, and why. Or they would wait for its lease to end."""
        presence = self._run.presences.read(self._launch).get(pod.pod.index)
        if presence is None or presence.state is PodState.GONE:
            return
        for attempt in self._run.attempts.history()[-1:]:
            if attempt.end is None and presence.member in attempt.start.members:
                report = self._run.attempts.files(attempt.start.number).report(presence.member)
                report.create(
                    PodReport([], ending, presence.vitals.step if presence.vitals else None)
                )
        self._run.presences.publish(dataclasses.replace(presence, state=PodState.GONE))

    def _saved_train_seconds(self) -> float:
        checkpoints = self._run.checkpoints
        names = checkpoints.folder.names()
        if names != self._saved[0]:
            published = checkpoints.published()
            seconds = published[-1].train_seconds if published else 0.0
            self._saved = (names if len(published) == len(names) else [], seconds)
        return self._saved[1]
