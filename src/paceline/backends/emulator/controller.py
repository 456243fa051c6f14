"""The controller of a manifest on this machine. It plays Kubeflow's operator, by `reconcile`."""

import time

from paceline.backends.emulator.image import EmulatedImage, stages_of
from paceline.backends.emulator.pod import Exit, LocalPod
from paceline.backends.emulator.volumes import hint_from_output
from paceline.backends.host.controller import HostController
from paceline.backends.host.process import ProcessGroup
from paceline.backends.status import Observation
from paceline.common.process import as_status
from paceline.job.spec import Submission
from paceline.job.status import Cause
from paceline.kubeflow.reconcile import CreatePod, DeletePod, JobStatus, StopPod, reconcile
from paceline.store.logs import LogWriter
from paceline.store.runs import RunFolder, Store


class ManifestController(HostController):
    def __init__(self, run: RunFolder, submission: Submission) -> None:
        super().__init__(run, submission)
        self._stages, self._staged_job, self._stage_index = stages_of(self.job), self.job, 0
        self._job_status = JobStatus()
        self._pods: dict[str, LocalPod] = {}
        self._log = LogWriter(run.logs, "")
        self._image: EmulatedImage | None = None
        self._cause: Cause | None = None
        self._earlier_restarts = self.status.restarts
        self._restarts: dict[str, int] = {}
        self._first_uids: dict[str, str] = {}

    def poll(self) -> bool:
        exits = [(pod, each) for pod in self._pods.values() for each in pod.poll()]
        for pod, each in exits:
            self._note_exit(pod, each)
        return bool(exits)

    def reconcile(self) -> None:
        if self.job is not self._staged_job:
            self._stages, self._staged_job = stages_of(self.job), self.job
        self._reconcile_stage()
        is_idle = not any(pod.is_live for pod in self._pods.values())
        if self._job_status.has_succeeded and is_idle and self._stage_index + 1 < len(self._stages):
            self._stage_index, self._job_status, self._pods = self._stage_index + 1, JobStatus(), {}
            self._reconcile_stage()

    def kill(self) -> None:
        for pod in self._pods.values():
            pod.kill()

    def observe(self) -> Observation:
        pods = self._pods.values()
        for seen in (pod.seen() for pod in pods):  # a pod after the first of its name is a restart
            is_replacement = self._first_uids.setdefault(seen.name, seen.uid) != seen.uid
            self._restarts[seen.uid] = seen.restarts + is_replacement
        return Observation(
            self._job_status.conditions,
            any(pod.is_live for pod in pods),
            [pod.status() for pod in pods],
            failure=self._cause,
            restarts=self._earlier_restarts + sum(self._restarts.values()),
        )

    def _reconcile_stage(self) -> None:
        stage = self._stages[self._stage_index]
        if not self._job_status.is_finished:  # the pods of a finished job stay on record
            self._pods = {n: p for n, p in self._pods.items() if p.is_live or not p.is_stopping}
        seen = [pod.seen() for pod in self._pods.values()]
        decision = reconcile(stage.resource, self._job_status, seen, time.time(), stage.pods)
        self._job_status = decision.status
        for action in decision.actions:  # but never DeleteJob: a run stays until `rm`
            if isinstance(action, CreatePod):
                if self._image is None or self._image.label != stage.label:
                    store, output = Store.holding(self.run), self.run.output.path
                    self._image = EmulatedImage(self.submission, stage, store, output)
                self._pods[action.pod.name] = LocalPod(action.pod, self.run, self._image, self.logs)
            elif isinstance(action, StopPod):
                self._pods[action.name].stop(action.after)
            elif isinstance(action, DeletePod):
                self._pods[action.name].stop()

    def _note_exit(self, pod: LocalPod, exit: Exit) -> None:
        container, name, code = exit.container, pod.pod.name, exit.container.exit_code
        is_main = container.name == pod.pod.spec.main.name
        who = f"pod {name}" if is_main else f"pod {name} ({container.name})"
        if code and is_main and self._job_status.has_succeeded:
            how = "had to be stopped" if pod.was_terminated else container.ending
            self._say(f"warning: the job has succeeded by Kubeflow's rule, but {who} {how}.")
        elif code and not pod.was_terminated:
            message = f"{who} {container.ending}{self._hint(pod, container)}"
            if self._cause is None or (
                self._cause.pod == name and not self._job_status.is_finished
            ):
                output = "\n".join(container.last_lines) or None
                self._cause = Cause(
                    "exit", message, pod=name, exit_code=as_status(code), traceback=output
                )
            again = "" if exit.restart_in is None else f"; restarting it in {exit.restart_in:.0f} s"
            self._say(message + again)

    def _hint(self, pod: LocalPod, container: ProcessGroup) -> str:
        assert self._image is not None
        specs = (*pod.pod.spec.init_containers, *pod.pod.spec.containers)
        spec = next(spec for spec in specs if spec.name == container.name)
        bindings = self._image.resolve(pod.pod, spec, "", pod.scratch).bindings
        return hint_from_output(container.last_lines, bindings, self._image.is_bound)

    def _say(self, text: str) -> None:
        self._log.write([f"paceline: {text}"])


if __name__ == "__main__":
    ManifestController.main()
