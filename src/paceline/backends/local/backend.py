"""Make, start and inspect runs whose pods are processes on this machine."""

import contextlib
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.backends.local import lock
from paceline.backends.status import RunStatus, as_lost
from paceline.errors import InvalidCall, InvalidValue, UsageError
from paceline.job.names import with_suffixes
from paceline.lifeline import LIFELINE_VARIABLE
from paceline.records import from_json, to_json
from paceline.states import State
from paceline.store.folder import DamagedFile
from paceline.store.runs import RunFolder, Store

if TYPE_CHECKING:
    from paceline.job.job import Composed, Job

KILL_REQUEST = ".kill"
_CONTROLLER_LOG = "controller.log"
_LOCK_PATIENCE = 2.0


class LocalBackend:
    def create(
        self, store: Store, composed: "Composed", *, exact_name: bool, detach: bool
    ) -> tuple[RunFolder, list[str]]:
        from paceline.store import snapshot

        notes, root = _notes(composed, store), composed.job.source.code
        code = snapshot.pack(Path(root), _code_files(composed.job, store)) if root else None
        try:
            with _claim(store, composed.job.name, exact_name) as (run, held):
                plan = dataclasses.replace(composed.job.plan, number=store.claim_run_number())
                if code is not None:
                    snapshot.save(run.code, plan.launch, code)
                Path(run.output.path).mkdir()
                job = dataclasses.replace(composed.job, name=run.name, plan=plan)
                _start(
                    run,
                    job,
                    RunStatus(run.name, time.time(), job.manifest is not None),
                    composed,
                    held,
                    detach,
                )
        except OSError as error:
            raise UsageError(
                f"the run cannot be made in {store.folder}: {error.strerror}. Make room there, or "
                "choose another folder with --store or PACELINE_HOME."
            ) from None
        return run, notes

    def relaunch(
        self, run: RunFolder, revise: "Callable[[Job], Composed]", *, detach: bool
    ) -> list[str]:
        from paceline.job.job import Job
        from paceline.store import snapshot

        status = self.status(run)
        with _at_rest(
            run, status, "`paceline logs -f` follows it, and `paceline stop` stops it"
        ) as held:
            composed = revise(Job.from_json(run.read_job()))
            job, notes = composed.job, _notes(composed, Store.holding(run))
            root = Path(job.source.code or "")
            try:
                files = _code_files(job, Store.holding(run))
                if changed := snapshot.changes_since_saved(run.code, root, files):
                    snapshot.save(run.code, job.plan.launch, snapshot.pack(root, files))
                    listed = ", ".join(changed[:5]) + (", ..." if len(changed) > 5 else "")
                    notes.append(f"the code has changed since the last launch: {listed}.")
            except (UsageError, OSError) as error:  # the snapshot is only the record
                notes.append(f"the code was not snapshotted again: {error}")
            status = dataclasses.replace(status, state=State.CREATED, gave_up=None, conditions=[])
            _start(run, job, status, composed, held, detach)
        return notes

    def update(self, run: RunFolder, change: "Callable[[Job], Job]") -> None:
        from paceline.job.job import Job

        with lock.editing_job(run):
            run.job.write(change(Job.from_json(run.read_job())).to_json())

    def kill(self, run: RunFolder) -> None:
        Path(run.folder.path, KILL_REQUEST).touch()

    def status(self, run: RunFolder) -> RunStatus:
        status = _stored_status(run)
        if status.state.is_active and not lock.is_held(run):
            status = _stored_status(run)  # it may have ended just now
            if status.state.is_active and not lock.is_held(run):
                return as_lost(status, run.plan().suspended)
        return status

    def remove(self, run: RunFolder) -> None:
        with _at_rest(run, self.status(run), "Stop it first, or pass --force"):
            run.folder.delete(run.job.name)  # first, so that a half-removed run is absent
            run.folder.remove()


def _stored_status(run: RunFolder) -> RunStatus:
    with contextlib.suppress(DamagedFile):  # it is not synced while the run is active
        if stored := run.status.read():
            return from_json(RunStatus, stored)
    run.read_job()
    return RunStatus(run.name, Path(run.folder.path).stat().st_mtime)


def _code_files(job: "Job", store: Store) -> list[Path]:
    from paceline.store import snapshot

    leave_out = [Path(path).resolve() for path in (store.folder.path, *job.source.withheld)]
    return snapshot.select_files(Path(job.source.code), leave_out) if job.source.code else []


def _notes(composed: "Composed", store: Store) -> list[str]:
    if composed.job.manifest is None:
        return list(composed.notes)
    from paceline.backends.local.standin.review import review

    return [review(composed, store), *composed.notes]


@contextlib.contextmanager
def _claim(store: Store, name: str, exact_name: bool) -> Iterator[tuple[RunFolder, int]]:
    """A run's folder and its lock. If the block fails, nothing of the run is left."""
    for candidate in [name] if exact_name else with_suffixes(name):
        run = store.run(candidate)
        if run.exists():
            continue
        Path(run.folder.path).mkdir(parents=True, exist_ok=True)
        if (held := lock.acquire(run)) is None:
            continue
        with os.fdopen(held):
            if run.exists():
                continue
            try:
                for leftover in run.folder.names():  # of a run that was cut off half made
                    path = Path(run.folder.path, leftover)
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
                yield run, held
            except BaseException:
                run.folder.remove()
                raise
            return
    raise InvalidValue(
        f"a run named {name} exists. Choose another --name, go on with it by `paceline resume "
        f"{name}`, or remove it with `paceline rm {name}`."
    )


@contextlib.contextmanager
def _at_rest(run: RunFolder, status: RunStatus, remedy: str) -> Iterator[int]:
    from paceline.backends.local import strays

    held = None if status.state.is_active else lock.acquire(run, _LOCK_PATIENCE)
    if held is None:
        raise InvalidCall(f"{run.name} is still active. {remedy}.")
    with os.fdopen(held):
        # A controller that got SIGKILL could not clean up.
        strays.kill_marked(strays.run_mark(run))
        for scratch in Path(tempfile.gettempdir()).glob(f"{strays.scratch_prefix(run)}*"):
            shutil.rmtree(scratch, ignore_errors=True)
        yield held


def _start(
    run: RunFolder, job: "Job", status: RunStatus, composed: "Composed", held: int, detach: bool
) -> None:
    from paceline.backends.local import strays
    from paceline.masking import SECRETS_VARIABLE

    run.folder.delete(KILL_REQUEST)
    run.status.write(
        to_json(dataclasses.replace(status, nodes=job.plan.nodes, nproc=job.plan.nproc))
    )
    run.job.write(job.to_json())
    variables = {**os.environ, **composed.secret_variables}
    variables[SECRETS_VARIABLE] = ",".join(job.source.secrets)
    variables.pop(LIFELINE_VARIABLE, None)
    lifeline = () if detach else os.pipe()
    if lifeline:
        variables[LIFELINE_VARIABLE] = str(lifeline[0])
    if "PYTHONPATH" in variables:  # the controller works in another folder
        paths = filter(None, variables["PYTHONPATH"].split(os.pathsep))
        variables["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in paths)
    with Path(run.folder.path, _CONTROLLER_LOG).open("ab") as log:
        controller = subprocess.Popen(
            [sys.executable, "-m", "paceline.backends.local.controller", run.folder.path],
            env=variables,
            cwd=run.folder.path,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[held, *lifeline[:1]],
            start_new_session=True,
        )
    assert controller.stdin is not None
    with contextlib.suppress(BrokenPipeError), controller.stdin:
        controller.stdin.write(json.dumps(to_json(dataclasses.replace(composed, job=job))).encode())

    def reap() -> None:
        if controller.wait() != 0 and not lock.is_held(run):
            strays.kill_marked(strays.run_mark(run))
        for end in lifeline:
            os.close(end)

    threading.Thread(target=reap, name="controller-reaper", daemon=True).start()
