"""Inspect and change a run whose pods are on a cluster."""

import contextlib
import dataclasses
import functools
import shlex
import tempfile
from collections.abc import Sequence

from paceline.backends import lock
from paceline.backends.host.backend import stored_status
from paceline.backends.kubernetes import jobs, observation, pvc
from paceline.backends.kubernetes.helper import StoreInUse
from paceline.backends.kubernetes.jobs import JobView, look
from paceline.backends.kubernetes.pod_logs import PodLogs
from paceline.backends.kubernetes.pvc import Home
from paceline.backends.kubernetes.request import labels_of
from paceline.backends.shell import run_in
from paceline.common.console import tell
from paceline.common.records import to_json
from paceline.errors import InvalidCall, InvalidValue, UsageError
from paceline.job.names import is_pod_meant
from paceline.job.plan import CLAIM_FOLDER, ENTER_SCRIPT
from paceline.job.spec import Job
from paceline.job.status import RunStatus, State, is_finished
from paceline.kube.api import selector
from paceline.kube.streams import run_in_pod
from paceline.kubeflow import api_objects
from paceline.store.folder import Folder
from paceline.store.runs import RunFolder, copy_folder


class ClusterBackend:
    is_remote = True

    def __init__(self, name: str, home: Home, entry: RunFolder | None) -> None:
        """`entry` is its folder on this machine, with the last that was seen of it."""
        self.name, self.home, self.entry = name, home, entry
        self._last: tuple[Job, RunStatus] | None = None

    @functools.cached_property
    def files(self) -> RunFolder:
        is_kept_here = self.entry and not self.home.pointer.store
        return self.entry if self.entry and is_kept_here else self.home.store.run(self.name)

    def status(self) -> RunStatus:
        if self.entry and lock.is_held(self.entry):  # another command is still sending it
            return stored_status(self.entry)
        job, before = self._last or self._remembered()
        seen = self._look(job)
        if self._last and before.is_waiting_for_pods and _is_waiting(seen):
            status = observation.as_waiting(before, job, seen)  # a helper might be in the pods' way
        else:
            job, status = self._read(job, before, seen)
        status = dataclasses.replace(status, cluster=self.home.label)
        if self.entry and self.entry.pointer.read() and not lock.is_held(self.entry):
            with contextlib.suppress(OSError):
                if self.files is not self.entry:
                    self.entry.job.write(job.to_json(), durable=False)
                self.entry.status.write(to_json(status), durable=False)
        self._last = job, status
        return status

    def stop(self, *, kill: bool, interrupt: bool = False) -> None:
        """The job is deleted, not suspended, since a queue would start that again."""
        try:
            job = self._job()
        except StoreInUse:  # no pod runs, so there is nothing to save
            self._end_pods(self._remembered()[0])
            job = self._job()
        assert job.cluster is not None
        # First, since the launchers ask why they go.
        self.files.job.write(job.suspended(interrupted=interrupt).to_json())
        jobs.delete_objects(self.home.cluster, job.cluster.id, kill=kill)

    def scale(self, nodes: int) -> None:
        job = self._job()
        scaled, resource = job.scaled(nodes), self._look(job).job
        if resource is None or job.plan.suspended:
            raise InvalidCall(f"{self.name} is stopping. Resume it with --nodes {nodes}.")
        pvc.check_serves(self.home.cluster, self.home.settings, nodes)
        changes: dict[str, object] = {"parallelism": nodes, "completions": nodes}
        if resource["kind"] == "PyTorchJob":
            workers = nodes - ("Master" in resource["spec"]["pytorchReplicaSpecs"])
            changes = {"pytorchReplicaSpecs": {"Worker": {"replicas": workers}}}
        self.files.job.write(scaled.to_json())
        try:
            self.home.cluster.patch(
                resource["kind"], api_objects.name_of(resource), {"spec": changes}
            )
        except BaseException:
            self.files.job.write(job.to_json())
            raise

    def shell(self, pod: str | None, command: Sequence[str]) -> int:
        running = list(filter(api_objects.is_running, self._look(self._job()).pods))
        meant = [
            each for each in running if not pod or is_pod_meant(api_objects.name_of(each), pod)
        ]
        if meant:
            enter = f"[ ! -f {ENTER_SCRIPT} ] || . {ENTER_SCRIPT}"
            return run_in_pod(self.home.cluster, meant[0], enter, command)
        if pod:
            names = ", ".join(map(api_objects.name_of, running)) or "none"
            raise InvalidValue(f"{self.name} has no running pod '{pod}'. It has {names}.")
        if claim := self.home.settings.claim:
            tell(f"no pod of {self.name} runs, so this is its folder in the claim.")
            folder = shlex.quote(f"{CLAIM_FOLDER}/{claim[1]}/runs/{self.name}")
            return run_in_pod(self.home.cluster, self.home.helper.pod(), f"cd {folder}", command)
        tell(f"no pod of {self.name} runs, so this is a copy of its folder. Changes are lost.")
        with tempfile.TemporaryDirectory(prefix="paceline-") as copy:
            copy_folder(self.files.folder, Folder.at(copy))
            return run_in(copy, RunFolder(Folder.at(copy)), {}, command)

    def remove(self, *, force: bool) -> None:
        from paceline.client.moving import remove_former_homes

        if not force:
            lock.check_at_rest(status := self.status(), lock.TO_REMOVE)
            if self.entry is None and not self.home.settings.claim:
                self._check_is_not_elsewhere(status)
        job = self._remembered()[0]
        assert job.cluster is not None
        self._end_pods(job)
        if not pvc.delete_if_single(self.home, self.name):
            stored = self.files.job.read()
            if stored is None or (stored.get("cluster") or {}).get("id") == job.cluster.id:
                self.files.remove()
        if self.entry:
            remove_former_homes(self.entry)
            self.entry.remove()

    @functools.cached_property
    def _pod_logs(self) -> PodLogs:
        return PodLogs(self.home.cluster, self.files)

    def _read(self, job: Job, before: RunStatus, seen: JobView) -> tuple[Job, RunStatus]:
        """The store comes second: once the pods are seen gone, it holds all that they did."""
        try:
            stored = self._job()
        except StoreInUse:
            return job, observation.as_waiting(before, job, seen)
        if labels_of(stored) != labels_of(job):  # it has been resumed elsewhere
            before = dataclasses.replace(before, state=State.CREATED, conditions=[])
            return self._read(stored, before, self._look(stored))
        if stored.manifest:
            self._pod_logs.collect(seen.pods)
            return stored, observation.status_of_manifest(before, stored, seen)
        if seen.job is None and (moved := self.files.pointer.read()):
            raise UsageError(f"{self.name} has moved to {moved.store}. Look for it there.")
        return stored, observation.status_of_composed(before, stored, seen, self.files)

    def _check_is_not_elsewhere(self, status: RunStatus) -> None:
        """A bucket does not say which cluster its runs are on. On any other, one looks lost."""
        placement, ours = self._job().cluster, self.home.cluster.login.context
        is_lost = status.cause is not None and status.cause.kind == "pod" and not status.pods
        if is_lost and placement and (theirs := placement.settings.get("context")) != ours:
            raise InvalidCall(
                f"{self.name} was sent through the context {theirs}, and has no pods in {ours}. "
                "It may be running on another cluster. If it is not, add --force."
            )

    def _remembered(self) -> tuple[Job, RunStatus]:
        if self.entry:
            return Job.from_json(self.entry.read_job()), stored_status(self.entry)
        job = self._job()
        assert job.cluster is not None
        return job, RunStatus(self.name, job.cluster.created)

    def _job(self) -> Job:
        job = Job.from_json(self.files.read_job())
        if job.cluster is None:
            raise InvalidCall(f"{self.name} has moved off the cluster meanwhile. Look it up again.")
        return job

    def _look(self, job: Job) -> JobView:
        assert job.cluster is not None
        kinds = {job.cluster.kind, *(["Job"] if job.manifest else [])}
        return look(self.home.cluster, selector(labels_of(job)), tuple(kinds))

    def _end_pods(self, job: Job) -> None:
        assert job.cluster is not None
        jobs.delete_objects(self.home.cluster, job.cluster.id, kill=True)
        jobs.wait_for_pods_to_end(self.home.cluster, job.cluster.id)


def _is_waiting(seen: JobView) -> bool:
    is_open = seen.job is not None and not is_finished(seen.conditions)
    return is_open and all(api_objects.phase_of(pod) == "Pending" for pod in seen.pods)
