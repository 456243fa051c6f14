"""The Kubernetes backend."""

import contextlib
import dataclasses
import shlex
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from paceline.backends import lock
from paceline.backends.base import Backend, Choice, Handle, Request, run_here
from paceline.backends.kubernetes import jobs, pvc, sizing
from paceline.backends.kubernetes.bad_nodes import mark_bad_nodes
from paceline.backends.kubernetes.helper import StoreInUse, serves_one_node
from paceline.backends.kubernetes.jobs import JobView
from paceline.backends.kubernetes.launcher_job import launcher_objects
from paceline.backends.kubernetes.observation import status_on_cluster
from paceline.backends.kubernetes.payload import MAX_CONFIG_MAP_BYTES
from paceline.backends.kubernetes.pod_logs import PodLogs
from paceline.backends.kubernetes.pvc import Home
from paceline.backends.kubernetes.request import (
    Launch,
    labels_of,
    manifest_as_written,
    manifest_objects,
    placement_of,
)
from paceline.backends.kubernetes.settings import Settings
from paceline.backends.status import stored_status
from paceline.common.console import tell
from paceline.common.process import interruptible
from paceline.common.records import Json, to_json
from paceline.common.redaction import keep_secret
from paceline.errors import ClusterError, InvalidCall, InvalidValue, PacelineError, UsageError
from paceline.job.names import is_pod_meant
from paceline.job.options import Options
from paceline.job.plan import CLAIM_FOLDER, CLAIM_SCHEME, ENTER_SCRIPT
from paceline.job.spec import Job, Placement, Submission
from paceline.job.status import RunStatus, State, is_finished
from paceline.kube.api import Cluster, selector
from paceline.kube.streams import run_in_pod
from paceline.kubeflow import api_objects
from paceline.kubeflow.api_objects import name_of
from paceline.kubeflow.convert import Rendered, converted
from paceline.kubeflow.names import QUEUE_LABEL, main_container
from paceline.store.folder import Folder
from paceline.store.runs import Pointer, RunFolder, Store, copy_folder
from paceline.store.s3_config import configured_endpoint, configured_region

_UNPRIVILEGED_USER = 1000


@dataclasses.dataclass(frozen=True)
class ClusterRequest(Request):
    launch: Launch


class KubernetesBackend(Backend[ClusterRequest]):
    poll_interval = jobs.POLL_SECONDS
    inherits_environment = False

    def __init__(self, local: Store, pointer: Pointer, choice: Choice | None = None) -> None:
        super().__init__(local, pointer)
        self.home, self._choice = Home(pointer), choice or Choice(pointer.settings)
        self._last_seen: dict[str, tuple[Job, RunStatus]] = {}
        self._pod_logs: dict[str, PodLogs] = {}

    @classmethod
    def chosen(cls, local: Store, choice: Choice) -> "KubernetesBackend":
        settings = Settings.model_validate(choice.settings)
        if choice.earlier and settings.claim and "store" not in choice.explicit:
            before = Settings.model_validate(choice.earlier)
            has_moved = (settings.context, settings.namespace) != (before.context, before.namespace)
            if has_moved and settings.store == before.store:  # a PVC stays in its namespace
                settings = settings.updated(store=None)
        return cls(local, Pointer(settings.store, settings.given()), choice)

    @property
    def settings(self) -> Settings:
        return self.home.settings

    # Starting a job.

    @property
    def has_gpus(self) -> bool:
        return bool(self.settings.gpus)

    def ranks_per_node(self, kind: str) -> int:
        return sizing.ranks_per_pod(self.settings, kind)

    def fit(self, submission: Submission, options: Options) -> Submission:
        settings = self.settings
        if self._choice.earlier is None:
            submission, settings = sizing.fitted(submission, options, settings, self._choice)
            self._use(Home(Pointer(settings.store, settings.given())))
        return submission if submission.job.manifest else sizing.with_layout(submission, settings)

    @contextlib.contextmanager
    def admit(
        self, submission: Submission, status: RunStatus, previous: Pointer | None
    ) -> Iterator[Submission]:
        """Have the cluster try the pods in a dry run, before anything is made."""
        job, settings = submission.job, self.settings
        is_same = previous and previous.settings.get("context") == settings.context
        kubeconfig = previous.kubeconfig if previous and is_same else None
        cluster = Cluster(settings.context, settings.namespace, kubeconfig)
        run_id = job.cluster.id if job.cluster else uuid.uuid4().hex
        kind = jobs.choose_kind(cluster, settings, job)

        def placed(settings: Settings) -> Submission:
            self._use(Home.chosen(settings, cluster, previous))
            recorded = (self.settings.given(), kind, time.time(), status.wall_seconds)
            return submission.with_job(cluster=Placement(run_id, status.created, *recorded))

        def dry_run(settings: Settings) -> ClusterError | None:
            return jobs.refusal_of_pods(cluster, self.prepare(placed(settings), None).launch)

        settings = settings.updated(store=None) if job.manifest else settings
        refusal = dry_run(settings)
        if 'PodSecurity "restricted' in str(refusal) and settings.user is None:
            settings = settings.updated(user=_UNPRIVILEGED_USER)
            if (refusal := dry_run(settings)) is None:
                tell(f"the namespace forbids root, so the pods run as user {_UNPRIVILEGED_USER}.")
        if refusal:
            raise refusal
        try:
            admitted = placed(settings if job.manifest else pvc.with_store(cluster, settings, job))
            if self.settings.claim and not (previous and previous.store == self.settings.store):
                self.home.store.folder.check_create_once()
            yield admitted
        except BaseException:
            if job.cluster is None:  # so the claim, if it is of one run, is new
                with contextlib.suppress(PacelineError):
                    pvc.delete_if_single(self.home, None)
            raise

    def is_name_free(self, name: str, job: Job) -> bool:
        return jobs.is_name_free(self.home.cluster, name, placement_of(job).kind)

    def interruptible(self) -> contextlib.AbstractContextManager[None]:
        return interruptible()

    def prepare(self, submission: Submission, files: RunFolder | None) -> ClusterRequest:
        code = _code_that_fits(files) if files else None
        job, launch = submission.job, self._objects(submission, code, {}, files)
        if placement_of(job).kind != "PyTorchJob":
            launch = launch.without_operator()
        notes = [*submission.notes, *(launch.notes if job.manifest else ())]
        return ClusterRequest(submission, launch.objects, notes, launch)

    def submit(self, handle: Handle, request: ClusterRequest, status: RunStatus) -> None:
        job, home, entry = request.submission.job, self.home, handle.entry
        placement = placement_of(job)
        assert entry is not None
        entry.status.write(to_json(dataclasses.replace(status, cluster=home.label)))
        for folder in (handle.files, entry):
            folder.job.write(job.to_json())
        try:
            jobs.delete_expired(home.cluster)
            if self.settings.claim and serves_one_node(home.helper.claim()):
                home.helper.release()
            if job.plan.suspended or jobs.send(home.cluster, request.launch, self.settings):
                return
        except BaseException:
            with contextlib.suppress(PacelineError):
                jobs.delete_objects(home.cluster, placement.id)
            if job.plan.launch > 1:  # so that the run stays at rest
                with contextlib.suppress(PacelineError, OSError):
                    handle.files.job.write(job.suspended().to_json())
            raise
        tell("no operator takes up PyTorchJobs in this namespace, so it goes as an Indexed Job.")
        jobs.delete_objects(home.cluster, placement.id)
        plain = request.submission.with_job(cluster=dataclasses.replace(placement, kind="Job"))
        again = self.prepare(plain, handle.files)
        tell(*(note for note in again.notes if note not in request.notes))
        self.submit(handle, again, status)

    def render(self, submission: Submission, code: bytes | None, form: str) -> Request:
        """The objects carry the run's job.json, so that they also run when created by hand."""
        settings, claims, now = self.settings, [], time.time()
        if settings.store is None:
            settings = pvc.with_shared_store(settings)
            claims.append(pvc.claim_for(settings, pvc.SHARED))
        s3 = (None, None) if settings.claim else (configured_endpoint(), configured_region())
        self._use(Home(Pointer(settings.store, settings.given(), None, *s3)))
        kind = "PyTorchJob" if form == "pytorchjob" else "Job"
        placed = submission.with_job(
            cluster=Placement(uuid.uuid4().hex, now, settings.given(), kind, now)
        )
        record = self.local.run(placed.job.name).job
        extra = {record.name: record.encode(placed.job.to_json())}
        launch = self._objects(placed, code, extra, None)
        notes = list(submission.notes)
        if "code.zip" not in launch.owned[0]["binaryData"]:
            notes.append(
                "the code is too large for a ConfigMap, so only `paceline run` can send it."
            )
        namespace = {"namespace": settings.namespace} if settings.namespace else {}
        objects = [
            {**each, "metadata": {**each["metadata"], **namespace}}
            for each in (*claims, *launch.objects)
        ]
        result = converted(Rendered(objects, notes), form)
        return Request(placed, result.objects, result.notes)

    def render_manifest(
        self, path: Path, options: Options, name: str | None, form: str
    ) -> tuple[list[Json], list[str]]:
        settings = sizing.for_manifest(self.settings, self._choice)
        result = converted(Rendered(manifest_as_written(path, options, name, settings), []), form)
        return result.objects, result.notes

    def _objects(
        self,
        submission: Submission,
        code: bytes | None,
        extra: dict[str, bytes],
        run: RunFolder | None,
    ) -> Launch:
        keep_secret(submission.secret_texts())
        if submission.job.manifest:
            return manifest_objects(submission, self.settings)
        return launcher_objects(submission, self.home.pointer, code, extra, run)

    def _use(self, home: Home) -> None:
        self.home, self.pointer = home, home.pointer

    # A run that has started.

    def observe(self, handle: Handle) -> RunStatus:
        entry, last = handle.entry, self._last_seen.get(handle.files.name)
        if entry and lock.is_held(entry):  # another command is still sending it
            return stored_status(entry)
        job, before = last or self._remembered(handle)
        view = self._look(job)
        self.poll_interval = view.poll_seconds
        if last and before.is_waiting_for_pods and _is_waiting(view):
            status = status_on_cluster(before, job, view, None)  # a helper might be in their way
        else:
            job, status = self._read(handle.files, job, before, view)
        status = dataclasses.replace(status, cluster=self.home.label)
        if entry and entry.pointer.read() and not lock.is_held(entry):
            with contextlib.suppress(OSError):
                if handle.files is not entry:
                    entry.job.write(job.to_json(), durable=False)
                entry.status.write(to_json(status), durable=False)
        self._last_seen[handle.files.name] = job, status
        if view.job:
            jobs.delete_if_expired(self.home.cluster, view.job)
            mark_bad_nodes(self.home.cluster, view.job, status)
        return status

    def stop(self, handle: Handle, *, kill: bool, interrupt: bool = False) -> None:
        """The job is deleted, not suspended, since a queue would start a suspended one again."""
        try:
            job = _job_in(handle.files)
        except StoreInUse:  # no pod runs, so there is nothing to save
            self._end_pods(self._remembered(handle)[0])
            job = _job_in(handle.files)
        # Written first, since a launcher that gets SIGTERM reads it to learn why.
        handle.files.job.write(job.suspended(interrupted=interrupt).to_json())
        jobs.delete_objects(self.home.cluster, placement_of(job).id, kill=kill)

    def scale(self, handle: Handle, nodes: int) -> None:
        job = _job_in(handle.files)
        scaled, resource = job.scaled(nodes), self._look(job).job
        if resource is None or job.plan.suspended:
            raise InvalidCall(f"{job.name} is stopping. Resume it with --nodes {nodes}.")
        if QUEUE_LABEL in resource["metadata"].get("labels", {}):
            raise InvalidCall(
                f"Kueue does not resize {job.name}: it would stop every pod and queue it again. "
                f"If you want that, stop it and resume it with --nodes {nodes}."
            )
        pvc.check_serves(self.home.cluster, self.settings, nodes)
        changes: Json = {"parallelism": nodes, "completions": nodes}
        if resource["kind"] == "PyTorchJob":
            workers = nodes - ("Master" in resource["spec"]["pytorchReplicaSpecs"])
            changes = {"pytorchReplicaSpecs": {"Worker": {"replicas": workers}}}
        handle.files.job.write(scaled.to_json())
        try:
            self.home.cluster.patch(resource["kind"], name_of(resource), {"spec": changes})
        except BaseException:
            handle.files.job.write(job.to_json())
            raise

    def exec(self, handle: Handle, node: str | None, command: Sequence[str]) -> int:
        def run_in(pod: Json, preamble: str) -> int:
            cluster = self.home.cluster
            return run_in_pod(cluster, name_of(pod), main_container(pod), preamble, command)

        name = handle.files.name
        running = list(filter(api_objects.is_running, self._look(_job_in(handle.files)).pods))
        if meant := [pod for pod in running if not node or is_pod_meant(name_of(pod), node)]:
            return run_in(meant[0], f"[ ! -f {ENTER_SCRIPT} ] || . {ENTER_SCRIPT}")
        if node:
            names = ", ".join(map(name_of, running)) or "none"
            raise InvalidValue(f"{name} has no running pod '{node}'. It has {names}.")
        if claim := self.settings.claim:
            tell(f"no pod of {name} runs, so this is its folder in the claim.")
            folder = shlex.quote(f"{CLAIM_FOLDER}/{claim[1]}/runs/{name}")
            return run_in(self.home.helper.pod(), f"cd {folder}")
        tell(f"no pod of {name} runs, so this is a copy of its folder. Changes are lost.")
        with tempfile.TemporaryDirectory(prefix="paceline-") as copy:
            copy_folder(handle.files.folder, Folder.at(copy))
            return run_here(command, copy, RunFolder(Folder.at(copy)), {})

    def delete(self, handle: Handle, *, force: bool) -> None:
        if not force:
            lock.check_at_rest(status := self.observe(handle), lock.TO_REMOVE)
            if handle.entry is None and not self.settings.claim:
                self._check_is_not_elsewhere(_job_in(handle.files), status)
        job = self._remembered(handle)[0]
        self._end_pods(job)
        if not pvc.delete_if_single(self.home, handle.files.name):
            stored = handle.files.job.read()
            if stored is None or (stored.get("cluster") or {}).get("id") == placement_of(job).id:
                handle.files.remove()
        if handle.entry:
            handle.entry.remove()

    def release(self, job: Job) -> None:
        jobs.delete_objects(self.home.cluster, placement_of(job).id)

    def _read(
        self, files: RunFolder, job: Job, before: RunStatus, view: JobView
    ) -> tuple[Job, RunStatus]:
        """The store is read after the pods: once they are seen gone, it holds all that they did."""
        try:
            stored = _job_in(files)
        except StoreInUse:
            return job, status_on_cluster(before, job, view, None)
        if labels_of(stored) != labels_of(job):  # it has been resumed elsewhere
            before = dataclasses.replace(before, state=State.CREATED, conditions=[])
            return self._read(files, stored, before, self._look(stored))
        if stored.manifest:
            logs = self._pod_logs.setdefault(files.name, PodLogs(self.home.cluster, files))
            logs.collect(view.pods)
        elif view.job is None and (moved := files.pointer.read()):
            raise UsageError(f"{files.name} has moved to {moved.store}. Look for it there.")
        return stored, status_on_cluster(before, stored, view, files)

    def _check_is_not_elsewhere(self, job: Job, status: RunStatus) -> None:
        """A bucket does not say which cluster its runs are on. On any other, a run looks lost."""
        ours, theirs = self.home.cluster.login.context, placement_of(job).settings.get("context")
        if status.cause and status.cause.kind == "pod" and not status.pods and theirs != ours:
            raise InvalidCall(
                f"{job.name} was sent through the context {theirs}, and has no pods in {ours}. "
                "It may be running on another cluster. If it is not, add --force."
            )

    def _remembered(self, handle: Handle) -> tuple[Job, RunStatus]:
        """Return the job and its status as this machine last saw them."""
        if handle.entry:
            return Job.from_json(handle.entry.read_job()), stored_status(handle.entry)
        job = _job_in(handle.files)
        return job, RunStatus(job.name, placement_of(job).created)

    def _look(self, job: Job) -> JobView:
        kinds = {placement_of(job).kind, *(["Job"] if job.manifest else [])}
        return jobs.look(self.home.cluster, selector(labels_of(job)), tuple(kinds))

    def _end_pods(self, job: Job) -> None:
        jobs.delete_objects(self.home.cluster, placement_of(job).id, kill=True)
        jobs.wait_for_pods_to_end(self.home.cluster, placement_of(job).id)

    # The store.

    @property
    def store(self) -> Store | None:
        return self.home.store if self.home.pointer.store else None

    @property
    def store_id(self) -> object:
        return self.home.pointer.store and (self.home.pointer.store, self.store_label)

    @property
    def store_label(self) -> str:
        url = self.home.pointer.store or ""
        return f"{url} in {self.home.label}" if self.settings.claim else url

    def shared_store(self, *, to_write: bool) -> Store:
        if self.store:
            return self.store
        if to_write and (obstacle := pvc.obstacle_to_sharing(self.home.cluster, self.settings)):
            raise InvalidValue(
                f"no store can be made there: {obstacle}. Give --store claim://NAME or s3://BUCKET."
            )
        settings = pvc.with_shared_store(self.settings)
        return Home(Pointer(settings.store, settings.given())).store

    def mounting_store(self) -> tuple[Json, str]:
        claim = self.settings.claim
        if claim is None or not claim[1]:
            url = self.settings.store
            raise InvalidValue(f"{url} names no folder. Write {CLAIM_SCHEME}NAME/FOLDER.")
        return {"claims": [f"{claim[0]}:/claim"], "gpus": 0}, f"/claim/{claim[1]}"

    def for_stored_run(self, settings: Json) -> "KubernetesBackend":
        """Whoever sent the run may have another name for the context."""
        here = self.settings.given() if self.settings.claim else {"context": self.settings.context}
        pointer = Pointer(self.home.pointer.store, {**settings, "context": None, **here})
        return KubernetesBackend(self.local, pointer)

    def take_over(self, old: Backend[Any]) -> Backend[Any]:
        """Reach its PVC with the new helper image, since the run's own may be gone."""
        if isinstance(old, KubernetesBackend) and old.home.label == self.home.label:
            return KubernetesBackend(self.local, old.home.with_helper_of(self.settings))
        return old

    def delete_copy(self, name: str) -> None:
        if self.store and not pvc.delete_if_single(self.home, name):
            super().delete_copy(name)


def _code_that_fits(files: RunFolder) -> bytes | None:
    """Return the newest code archive, if it is small enough to travel in a ConfigMap."""
    newest = list(files.code.sizes().items())[-1:]
    return next(
        (files.code.read(name) for name, size in newest if size <= MAX_CONFIG_MAP_BYTES), None
    )


def _job_in(files: RunFolder) -> Job:
    job = Job.from_json(files.read_job())
    if job.cluster is None:
        raise InvalidCall(f"{files.name} has moved off the cluster meanwhile. Look it up again.")
    return job


def _is_waiting(view: JobView) -> bool:
    is_open = view.job is not None and not is_finished(view.conditions)
    return is_open and all(api_objects.phase_of(pod) == "Pending" for pod in view.pods)
