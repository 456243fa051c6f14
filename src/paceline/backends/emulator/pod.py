"""One pod: its containers started, restarted and stopped as a kubelet would."""

import shutil
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from paceline.backends import strays
from paceline.backends.emulator.image import EmulatedImage
from paceline.backends.host.process import ProcessGroup
from paceline.common.process import as_status
from paceline.job.status import PodStatus
from paceline.kubeflow.model import Container
from paceline.kubeflow.pods import Pod
from paceline.kubeflow.reconcile import PodPhase, SeenPod
from paceline.store.log_pump import LogPump
from paceline.store.logs import LogWriter
from paceline.store.runs import RunFolder


@dataclass(frozen=True)
class Exit:
    container: ProcessGroup
    restart_in: float | None


class LocalPod:
    def __init__(self, pod: Pod, run: RunFolder, image: EmulatedImage, pump: LogPump) -> None:
        self.pod, self.phase = pod, PodPhase.PENDING
        self._uid, self._created_at = str(uuid.uuid4()), time.time()
        self.scratch = Path(tempfile.mkdtemp(prefix=strays.scratch_prefix(run)))
        self._terminate_at: float | None = None
        self._kill_at: float | None = None
        self._terminated: set[str] = set()

        def containers(specs: list[Container]) -> list[ProcessGroup]:
            commands = ((s.name, image.command(pod, s, self._uid, self.scratch)) for s in specs)
            mark = f"{strays.run_mark(run)}.{self._uid}"
            return [
                ProcessGroup(
                    name,
                    command,
                    LogWriter(run.logs, pod.name, container=name),
                    pump,
                    mark,
                )
                for name, command in commands
                if command
            ]

        try:
            self._init = containers(pod.spec.init_containers)
            self._regular = containers(pod.spec.containers)
        except BaseException:
            shutil.rmtree(self.scratch, ignore_errors=True)
            raise
        always = {c.name for c in pod.spec.init_containers if c.restart_policy == "Always"}
        self._sidecars = [container for container in self._init if container.name in always]
        self._main = next((c for c in self._regular if c.name == pod.spec.main.name), None)

    @property
    def is_live(self) -> bool:
        return self.phase in (PodPhase.PENDING, PodPhase.RUNNING)

    @property
    def is_stopping(self) -> bool:
        return self._terminate_at is not None

    def seen(self) -> SeenPod:
        code = self._main.exit_code if self._main and not self.is_live else None
        return SeenPod(
            self.pod.name,
            self._uid,
            self.phase,
            self._created_at,
            exit_code=code and as_status(code),
            restarts=sum(max(container.restarts, 0) for container in self._all),
            stopping=self.is_stopping,
        )

    def status(self) -> PodStatus:
        seen, pid = self.seen(), self._main.pid if self._main else None
        return PodStatus(seen.name, seen.phase.value, seen.restarts, seen.exit_code, pid)

    def poll(self) -> list[Exit]:
        """Start and restart containers as is due. Return those that have just ended."""
        if not self.is_live:
            return []
        now = time.monotonic()
        exits = [
            Exit(c, max(c.may_restart_at - time.monotonic(), 0) if self._restarts(c) else None)
            for c in self._all
            if c.poll()
        ]
        if self.is_stopping or self._is_over:
            self._wind_down(now)
        elif not exits:  # whoever hears of an exit must find the container as it ended
            self._start_what_is_due()
        return exits

    def stop(self, after: float = 0.0) -> None:
        """Send SIGTERM, and SIGKILL when the grace period is over. Nothing restarts from now on."""
        if self._terminate_at is None:
            self._terminate_at = time.monotonic() + after

    def kill(self) -> None:
        self._terminate_at = self._kill_at = 0.0

    @property
    def was_terminated(self) -> bool:
        return self._kill_at is not None

    @property
    def _all(self) -> list[ProcessGroup]:
        return [*self._init, *self._regular]

    @property
    def _is_over(self) -> bool:
        def is_done(container: ProcessGroup) -> bool:
            return container.exit_code is not None and not self._restarts(container)

        has_failed_init = any(
            is_done(c) and c.exit_code for c in self._init if c not in self._sidecars
        )
        return has_failed_init or all(map(is_done, self._regular))

    def _restarts(self, container: ProcessGroup) -> bool:
        policy = self.pod.spec.restart_policy
        if self.is_stopping or self.was_terminated:
            return False
        if container in self._sidecars or (policy == "Always" and container in self._regular):
            return True
        return policy != "Never" and container.exit_code != 0

    def _start_what_is_due(self) -> None:
        for container in self._all:
            is_due = container.exit_code is not None and self._restarts(container)
            if container.restarts < 0 or (is_due and time.monotonic() >= container.may_restart_at):
                container.start()
            if container in self._regular:
                self.phase = PodPhase.RUNNING
            elif container not in self._sidecars and container.exit_code != 0:
                return

    def _wind_down(self, now: float) -> None:
        """Sidecars are stopped last."""
        running = [container for container in self._all if container.is_running]
        if not running:
            succeeded = all(container.exit_code == 0 for container in self._regular)
            self.phase = PodPhase.SUCCEEDED if succeeded else PodPhase.FAILED
            shutil.rmtree(self.scratch, ignore_errors=True)
        elif self._is_over or now >= (self._terminate_at or 0.0):
            if self._kill_at is None:
                self._kill_at = now + self.pod.spec.termination_grace_period_seconds
            for container in [c for c in running if c not in self._sidecars] or running:
                if container.name not in self._terminated and self._kill_at:
                    self._terminated.add(container.name)
                    container.terminate()
            for container in running if now >= self._kill_at else ():
                container.kill()
