"""Start a run on a cluster: a new one, or one at rest, which may have to move there first."""

import contextlib
import dataclasses
import time
import uuid
from collections.abc import Callable

from paceline.artifacts.resolve import pin_datasets
from paceline.backends import lock
from paceline.backends.base import Backend
from paceline.backends.kubernetes import jobs, pvc
from paceline.backends.kubernetes.backend import ClusterBackend
from paceline.backends.kubernetes.describing import launch_of, placed
from paceline.backends.kubernetes.helper import serves_one_node
from paceline.backends.kubernetes.payload import could_fit
from paceline.backends.kubernetes.pvc import Home
from paceline.backends.kubernetes.settings import Settings
from paceline.backends.status import as_launched
from paceline.client.code import code_files, first_snapshot, save_code, snapshot_if_changed
from paceline.client.moving import move_to_cluster
from paceline.common.console import tell
from paceline.common.records import to_json
from paceline.errors import ClusterError, InvalidCall, InvalidValue, PacelineError
from paceline.job.spec import Job, Placement, Submission
from paceline.job.status import RunStatus
from paceline.kube.api import Cluster
from paceline.store.runs import Pointer, RunFolder, Store

_UNPRIVILEGED_USER = 1000


def create(
    local: Store, submission: Submission, settings: Settings, given: str | None
) -> ClusterBackend:
    """If it fails, nothing of the run is left, here or there."""
    placement = Placement(uuid.uuid4().hex, created=time.time())
    code = first_snapshot(placed(submission, settings, placement).job, local)
    submission, home = _admit(submission, settings, placement, None)
    store = home.store if home.pointer.store else local
    assert submission.job.cluster is not None
    kind = submission.job.cluster.kind

    def is_free(name: str) -> bool:
        return jobs.is_name_free(home.cluster, name, kind) and not store.run(name).exists()

    try:
        submission = pin_datasets(submission, store, local)
        with lock.new_run(local, submission.job.name, given, is_free) as (entry, _):
            plan = dataclasses.replace(
                submission.job.plan, number=local.claim_run_number(submission.job.plan)
            )
            submission = submission.with_job(name=entry.name, plan=plan)
            _create_in(store.run(entry.name), entry, home, submission, code)
    except BaseException:
        with contextlib.suppress(PacelineError):
            pvc.delete_if_single(home, None)
        raise
    return ClusterBackend(entry.name, home, entry)


def relaunch(
    old: Backend, entry: RunFolder, revise: Callable[[Job], Submission], settings: Settings
) -> ClusterBackend:
    """If it fails, the run stays at rest."""
    was = old.home if isinstance(old, ClusterBackend) else None
    if was and was.label == Home(Pointer(None, settings.given())).label:
        old = ClusterBackend(entry.name, was.reached_as(settings), entry)
    launch, status = entry.plan().launch, old.status()
    with lock.at_rest(entry, status, lock.TO_RESUME):
        stored = Job.from_json(old.files.read_job())
        if entry.plan().launch != launch:
            raise InvalidCall(
                f"another command has resumed {entry.name} meanwhile. Look at it first."
            )
        run_id = stored.cluster.id if stored.cluster else uuid.uuid4().hex
        placement = Placement(run_id, status.created, earlier_seconds=status.wall_seconds)
        submission = revise(stored)
        files = code_files(placed(submission, settings, placement).job, Store.holding(entry))
        submission, home = _admit(submission, settings, placement, was.pointer if was else None)
        if home.pointer.store:
            before = was.store if was and not was.has_store_of(home) else Store.holding(entry)
            submission = pin_datasets(submission, home.store, before)
        if was:
            jobs.delete_objects(was.cluster, run_id)
        assert submission.job.cluster is not None
        if not jobs.is_name_free(home.cluster, entry.name, submission.job.cluster.kind):
            raise InvalidValue(
                f"another job in {home.label} is named {entry.name}. Delete it, or change -n."
            )
        if home.pointer.store and not (was and was.has_store_of(home)):
            move_to_cluster(entry, old.files, was, home)
        backend = ClusterBackend(entry.name, home, entry)
        run = backend.files
        tell(*snapshot_if_changed(run, submission.job, files))
        run.job.write(submission.job.to_json())
        try:
            _launch(entry, home, submission, _small_snapshot(run), status)
        except BaseException:
            with contextlib.suppress(PacelineError, OSError):
                run.job.write(submission.job.suspended().to_json())
            raise
    return backend


def _admit(
    submission: Submission, settings: Settings, placement: Placement, before: Pointer | None
) -> tuple[Submission, Home]:
    """Settle what depends on the cluster, and have it try the pods before anything is made."""
    is_same = before and before.settings.get("context") == settings.context
    kubeconfig = before.kubeconfig if before and is_same else None
    cluster = Cluster(settings.context, settings.namespace, kubeconfig)
    kind = jobs.choose_kind(cluster, settings)
    if submission.job.manifest:
        settings = settings.updated(store=None)

    def as_sent(settings: Settings) -> tuple[Submission, Home]:
        home = Home.chosen(settings, cluster, before)
        now = dataclasses.replace(placement, kind=kind, launched=time.time())
        return placed(submission, home.settings, now), home

    def try_out(settings: Settings) -> ClusterError | None:
        trial, home = as_sent(settings)
        return jobs.refusal_of_pods(cluster, launch_of(trial, home.pointer, None))

    refusal = try_out(settings)
    if 'PodSecurity "restricted' in str(refusal) and settings.user is None:
        settings = settings.updated(user=_UNPRIVILEGED_USER)
        if (refusal := try_out(settings)) is None:
            tell(f"the namespace forbids root, so the pods run as user {_UNPRIVILEGED_USER}.")
    if refusal:
        raise refusal
    if submission.job.manifest is None:
        settings = pvc.with_store(cluster, settings, as_sent(settings)[0].job)
    return as_sent(settings)


def _create_in(
    run: RunFolder, entry: RunFolder, home: Home, submission: Submission, code: bytes | None
) -> None:
    job = submission.job
    assert job.cluster is not None
    if not run.job.create(job.to_json()):
        raise InvalidValue(f"another command has just made {run.folder}. Try again.")
    try:
        if run.folder.create(run.job.name, b"{}"):
            raise ClusterError(
                f"{run.folder} ignores conditional writes (If-None-Match), by which the pods "
                "agree. Upgrade that server, or use a claim as the store."
            )
        save_code(run, submission, code)
        _launch(entry, home, submission, code, RunStatus(job.name, job.cluster.created))
    except BaseException:
        with contextlib.suppress(PacelineError, OSError):
            run.remove()
        raise


def _launch(
    entry: RunFolder, home: Home, submission: Submission, code: bytes | None, before: RunStatus
) -> None:
    job = submission.job
    assert job.cluster is not None
    launch = launch_of(submission, home.pointer, code)
    status = dataclasses.replace(as_launched(before, job.plan), cluster=home.label)
    entry.pointer.write(home.pointer)
    entry.status.write(to_json(status))
    entry.job.write(job.to_json())
    tell(*submission.notes, *launch.notes)
    if home.settings.claim and serves_one_node(home.helper.claim()):
        home.helper.release()
    try:
        is_taken_up = job.plan.suspended or jobs.send(home.cluster, launch, home.settings)
    except BaseException:
        with contextlib.suppress(PacelineError):
            jobs.delete_objects(home.cluster, job.cluster.id)
        raise
    if not is_taken_up:
        tell("no operator takes up PyTorchJobs in this namespace, so it goes as an Indexed Job.")
        jobs.delete_objects(home.cluster, job.cluster.id)
        submission = submission.with_job(cluster=dataclasses.replace(job.cluster, kind="Job"))
        ClusterBackend(entry.name, home, entry).files.job.write(submission.job.to_json())
        _launch(entry, home, dataclasses.replace(submission, notes=[]), code, before)


def _small_snapshot(run: RunFolder) -> bytes | None:
    newest = list(run.code.sizes().items())[-1:]
    return next((run.code.read(name) for name, size in newest if could_fit(size)), None)
