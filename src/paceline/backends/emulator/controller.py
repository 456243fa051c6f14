"""The controller's dealings with the pods of a user's manifest."""

import dataclasses
from collections.abc import Sequence

from paceline.backends.emulator.image import EmulatedImage
from paceline.backends.emulator.pod import Exit, Image, LocalPod
from paceline.backends.emulator.volumes import hint_from_output
from paceline.backends.host.process import LocalContainer
from paceline.backends.status import derive_for_manifest
from paceline.common.process import as_status
from paceline.job.spec import Job, Submission
from paceline.job.status import Cause, RunStatus
from paceline.kubeflow.pods import Stage
from paceline.kubeflow.reconcile import JobStatus
from paceline.store.logs import LogWriter
from paceline.store.runs import RunFolder, Store


class ManifestKeeper:
    def __init__(self, run: RunFolder, submission: Submission) -> None:
        self._run, self._composed = run, submission
        self._log = LogWriter(run.logs, "")
        self._image: EmulatedImage | None = None
        self._cause: Cause | None = None
        self._restarts: dict[str, int] = {}
        self._first_uids: dict[str, str] = {}
        self._earlier_restarts: int | None = None

    def image(self, stage: Stage) -> Image:
        if self._image is None or self._image.label != stage.label:
            store = Store.holding(self._run)
            self._image = EmulatedImage(self._composed, stage, store, self._run.output.path)
        return self._image

    def note_exit(self, pod: LocalPod, exit: Exit, job_status: JobStatus) -> None:
        container, name, code = exit.container, pod.pod.name, exit.container.exit_code
        is_main = container.name == pod.pod.spec.main.name
        who = f"pod {name}" if is_main else f"pod {name} ({container.name})"
        if code and is_main and job_status.has_succeeded:
            how = "had to be stopped" if pod.was_terminated else container.ending
            self._say(f"warning: the job has succeeded by Kubeflow's rule, but {who} {how}.")
        elif code and not pod.was_terminated:
            message = f"{who} {container.ending}{self._hint(pod, container)}"
            if self._cause is None or (self._cause.pod == name and not job_status.is_finished):
                output = "\n".join(container.last_lines) or None
                self._cause = Cause(
                    "exit", message, pod=name, exit_code=as_status(code), traceback=output
                )
            again = "" if exit.restart_in is None else f"; restarting it in {exit.restart_in:.0f} s"
            self._say(message + again)

    def _hint(self, pod: LocalPod, container: LocalContainer) -> str:
        assert self._image is not None
        specs = (*pod.pod.spec.init_containers, *pod.pod.spec.containers)
        spec = next(spec for spec in specs if spec.name == container.name)
        bindings = self._image.resolve(pod.pod, spec, "", pod.scratch).bindings
        return hint_from_output(container.last_lines, bindings, self._image.is_bound)

    def status(
        self, before: RunStatus, job: Job, job_status: JobStatus, pods: Sequence[LocalPod]
    ) -> RunStatus:
        if self._earlier_restarts is None:
            self._earlier_restarts = before.restarts
        for seen in (pod.seen() for pod in pods):  # a pod after the first of its name is a restart
            is_replacement = self._first_uids.setdefault(seen.name, seen.uid) != seen.uid
            self._restarts[seen.uid] = seen.restarts + is_replacement
        return derive_for_manifest(
            dataclasses.replace(
                before, restarts=self._earlier_restarts + sum(self._restarts.values())
            ),
            job.plan,
            job_status.conditions,
            [pod.status() for pod in pods],
            self._cause,
        )

    def _say(self, text: str) -> None:
        self._log.write([f"paceline: {text}"])
