"""The controller's dealings with the pods of a user's manifest."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from paceline.backends.local.pod import Exit, Image, LocalPod
from paceline.backends.local.standin.image import StandIn
from paceline.backends.status import RunStatus, derive_for_manifest
from paceline.job.job import Composed, Job
from paceline.job.reconcile import JobStatus
from paceline.job.stages import Stage
from paceline.store.attempts import Cause
from paceline.store.logs import LogWriter
from paceline.store.runs import RunFolder, Store

_MISSING_PATH = re.compile(
    r"No such file or directory: '(/[^']+)'|can't open file '(/[^']+)'|(/[^\s:']+)'?: No such file"
)


class ManifestKeeper:
    def __init__(self, run: RunFolder, composed: Composed) -> None:
        self._run, self._composed = run, composed
        self._log = LogWriter(run.logs, "")
        self._images: dict[str, StandIn] = {}
        self._cause: Cause | None = None
        self._restarts: dict[str, int] = {}
        self._first_uids: dict[str, str] = {}
        self._earlier_restarts: int | None = None

    def image(self, stage: Stage) -> Image:
        if stage.label not in self._images:
            store = Store.holding(self._run)
            self._images[stage.label] = StandIn(self._composed, stage, store, self._run.output.path)
        return self._images[stage.label]

    def note_exit(self, pod: LocalPod, exit: Exit, job_status: JobStatus) -> None:
        container, name = exit.container, pod.pod.name
        who = f"pod {name}" + (
            "" if container.name == pod.pod.spec.main.name else f" ({container.name})"
        )
        if (
            job_status.has_succeeded
            and container.exit_code
            and container.name == pod.pod.spec.main.name
        ):
            how = (
                "was still running, and has been stopped"
                if pod.was_terminated
                else container.ending
            )
            self._say(f"warning: the job has succeeded by Kubeflow's rule, but {who} {how}.")
        elif container.exit_code and not pod.was_terminated:
            message = f"{who} {container.ending}{_mount_hint(container.last_lines)}"
            if self._cause is None or (self._cause.pod == name and not job_status.is_finished):
                code, output = container.exit_code, "\n".join(container.last_lines)
                self._cause = Cause(
                    "exit",
                    message,
                    pod=name,
                    exit_code=128 - code if code < 0 else code,
                    traceback=output or None,
                )
            again = "" if exit.restart_in is None else f"; restarting it in {exit.restart_in:.0f} s"
            self._say(message + again)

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


def _mount_hint(lines: Sequence[str]) -> str:
    for line in reversed(lines):
        if found := _MISSING_PATH.search(line):
            path = Path(next(filter(None, found.groups())))
            folder = path.parent if path.suffix and len(path.parts) > 2 else path
            return f". It did not find {path}: --mount FOLDER:{folder} would supply that"
    return ""
