"""Start a launch of a run, on any backend: the first one, or a resume that may move the run."""

import contextlib
import dataclasses
import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from paceline.artifacts.resolve import pin_datasets
from paceline.backends import lock
from paceline.backends.base import Backend, Handle
from paceline.backends.status import first_status
from paceline.client.code import (
    changed_variables,
    code_files,
    pack_code,
    save_code,
    save_code_if_changed,
    with_inherited,
)
from paceline.client.configure import configure_resume
from paceline.client.moving import former_homes, move_run
from paceline.common.console import tell
from paceline.errors import ClusterError, InvalidCall, InvalidValue, PacelineError, UsageError
from paceline.frontends.compose import revise
from paceline.job.options import Options
from paceline.job.spec import Job, Submission
from paceline.job.status import RunStatus
from paceline.store.runs import RunFolder


@dataclasses.dataclass(frozen=True)
class Inheritance:
    """What a fork has of its parent."""

    job: Job
    backend: Backend[Any]
    copy_to: Callable[[RunFolder], None]


def start(
    backend: Backend[Any],
    submission: Submission,
    options: Options,
    given_name: str | None,
    inherited: Inheritance | None = None,
) -> Handle:
    """Create a run and start it. If that fails, nothing of the run is left anywhere."""
    local, status = backend.local, RunStatus(submission.job.name, time.time())
    submission, files = _fitted(backend, submission, options)
    code = None if inherited else pack_code(submission.job, files)
    with backend.interruptible(), backend.admit(submission, status, None) as submission:
        store = backend.store
        submission = _with_datasets(submission, inherited.backend if inherited else None, backend)

        def is_free(name: str) -> bool:
            is_stored = store and store.run(name).exists()
            return backend.is_name_free(name, submission.job) and not is_stored

        try:
            with lock.new_run(local, submission.job.name, given_name, is_free) as (entry, held):
                number = local.claim_run_number(submission.job.plan)
                submission = submission.with_job(name=entry.name).with_plan(number=number)
                handle = backend.handle(entry)
                with _claimed(handle.files, submission.job) if store else contextlib.nullcontext():
                    if inherited:
                        inherited.copy_to(handle.files)
                        submission = _with_changes(handle.files, inherited.job, submission, files)
                    else:
                        save_code(handle.files, submission, code)
                    _launch(backend, handle, held, submission, status)
        except OSError as error:
            if store:
                raise
            raise UsageError(
                f"the run cannot be made in {local.folder}: {error.strerror}. Make room there, or "
                "choose another folder with --store or PACELINE_HOME."
            ) from None
    return handle


def resume(
    old: Backend[Any], handle: Handle, keywords: Mapping[str, Any], detach: bool
) -> tuple[Backend[Any], Handle]:
    """Start the next launch of a run at rest. If that fails, the run stays at rest."""
    record = handle.entry or handle.files
    kind = Job.from_json(record.read_job()).kind
    homes = [*(former_homes(handle.entry) if handle.entry else ()), old.pointer]
    options, backend = configure_resume(keywords, kind, old.local, homes)
    with backend.interruptible(), old.interruptible():
        entry, old = handle.entry or _new_entry(old, handle.files), backend.take_over(old)
        source, launch = old.handle(entry), entry.plan().launch
        status = old.observe(source)
        with lock.at_rest(entry, status, lock.TO_RESUME) as held:
            stored = Job.from_json(source.files.read_job())
            if entry.plan().launch != launch:
                raise InvalidCall(
                    f"another command has resumed {entry.name} meanwhile. Look at it first."
                )
            submission = dataclasses.replace(revise(stored, options), detach=detach)
            submission, files = _fitted(backend, submission, options)
            with backend.admit(submission, status, old.pointer) as submission:
                submission = _moved(old, backend, entry, stored, submission, status)
                handle = backend.handle(entry)
                submission = _with_changes(handle.files, stored, submission, files)
                _launch(backend, handle, held, submission, status)
    return backend, handle


def _fitted(
    backend: Backend[Any], submission: Submission, options: Options
) -> tuple[Submission, dict[str, Path]]:
    """Adapt the job to the backend, and select the files of its code."""
    submission = backend.fit(submission, options)
    files = code_files(submission.job, backend.local)
    if backend.inherits_environment:
        submission = submission.with_job(source=with_inherited(submission.job, files))
    return submission, files


def _with_datasets(
    submission: Submission, old: Backend[Any] | None, new: Backend[Any]
) -> Submission:
    """Pin them in the new backend's store, which gets them from the old one or from here."""
    before = old.store if old and old.store_id != new.store_id else None
    return pin_datasets(submission, new.store or new.local, before or (new.store and new.local))


def _with_changes(
    run: RunFolder, before: Job, submission: Submission, files: dict[str, Path]
) -> Submission:
    """Store the code if it has changed, and name what differs from the last launch."""
    notes = save_code_if_changed(run, submission.job, files)
    old, new = (shlex.join(job.plan.program.args) for job in (before, submission.job))
    if old and old != new:
        notes.append(f"the arguments `{new}` replace all of `{old}`.")
    return submission.with_notes(*notes, *changed_variables(before, submission.job))


def _launch(
    backend: Backend[Any], handle: Handle, held: int, submission: Submission, before: RunStatus
) -> None:
    request, job = backend.prepare(submission, handle.files), submission.job
    tell(*request.notes)
    if backend.pointer and handle.entry:
        handle.entry.pointer.write(backend.pointer)
    locked = dataclasses.replace(handle, lock=held)
    backend.submit(locked, request, first_status(before, job.name, job.plan))


@contextlib.contextmanager
def _claimed(run: RunFolder, job: Job) -> Iterator[None]:
    """Take a run's name in a store that others share, and give it back if the block fails."""
    if not run.job.create(job.to_json()):
        raise InvalidValue(f"another command has just made {run.folder}. Try again.")
    try:
        if run.folder.create(run.job.name, b"{}"):
            raise ClusterError(
                f"{run.folder} ignores conditional writes (If-None-Match), by which the pods "
                "agree. Upgrade that server, or use a claim as the store."
            )
        yield
    except BaseException:
        with contextlib.suppress(PacelineError, OSError):
            run.remove()
        raise


def _new_entry(backend: Backend[Any], files: RunFolder) -> RunFolder:
    """Give a run that was found by its store's URL a folder on this machine."""
    entry = backend.local.run(files.name)
    if entry.exists():
        raise InvalidValue(f"another run here is named {entry.name}. Use another PACELINE_HOME.")
    assert backend.pointer is not None
    backend.local.make_folder_of(entry)
    entry.pointer.write(backend.pointer)
    entry.job.write(files.read_job())
    return entry


def _moved(
    old: Backend[Any],
    new: Backend[Any],
    entry: RunFolder,
    stored: Job,
    submission: Submission,
    status: RunStatus,
) -> Submission:
    """Release the last launch, and bring the run's datasets and files to the new backend."""
    has_new_store = new.store_id != old.store_id
    submission = _with_datasets(submission, old, new)
    old.release(stored)
    if not new.is_name_free(entry.name, job := submission.job):
        raise InvalidValue(f"another job there is named {entry.name}. Delete it, or change -n.")
    if has_new_store or (old.pointer and not new.pointer):
        at_rest = dataclasses.replace(stored, cluster=job.cluster)
        move_run(entry, old, new, at_rest.with_plan(shipped=job.plan.shipped), status)
    return submission
