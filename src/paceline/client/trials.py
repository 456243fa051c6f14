"""The trials of a search as runs of their own: look at one, stop it, or take it out to resume."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any

from paceline.backends import lock
from paceline.backends.base import Backend, Handle
from paceline.backends.status import History, Observation, derive_status
from paceline.common.console import tell
from paceline.common.records import to_json
from paceline.errors import InvalidCall
from paceline.job.names import dns_safe
from paceline.job.plan import Experiment
from paceline.job.spec import Job
from paceline.job.status import RunStatus, State, with_state
from paceline.search.halving import Rungs
from paceline.store.attempts import KillRequest, Outcome, SaveRequest
from paceline.store.runs import RunFolder, copy_folder


class SearchTrials:
    """Does for each trial what a backend does for a run, through the backend of the search."""

    def __init__(self, backend: Backend[Any], search: Handle) -> None:
        self.backend, self.search, self.poll_interval = backend, search, backend.poll_interval

    def observe(self, handle: Handle) -> RunStatus:
        return trial_status(handle.files, self.backend.observe(self.search))

    def stop(self, handle: Handle, *, kill: bool, interrupt: bool = False) -> None:
        files = handle.files
        files.job.write(Job.from_json(files.read_job()).suspended(interrupted=interrupt).to_json())
        if history := files.attempts.history():
            attempt = files.attempts.files(len(history))
            attempt.save_request.create(SaveRequest(Outcome.STOPPED, interrupt))
            if kill:
                attempt.kill_request.create(KillRequest())

    def scale(self, handle: Handle, nodes: int) -> None:
        raise InvalidCall(f"{handle.files.name} is a trial, and has the size of its search.")

    def exec(self, handle: Handle, node: str | None, command: Sequence[str]) -> int:
        history = handle.files.attempts.history()
        if not node and history and not history[-1].end and self.observe(handle).state.is_active:
            node = history[-1].start.members[0].name
        return self.backend.exec(self.search, node, command)

    def delete(self, handle: Handle, *, force: bool) -> None:
        search = self.search.files.name
        raise InvalidCall(f"{handle.files.name} is a trial. Remove it with its search, {search}.")

    @contextlib.contextmanager
    def taken_out(self, handle: Handle) -> Iterator[RunFolder]:
        """Copy a trial to a new run on this machine, while its search keeps the original.

        The copy is removed again if the block fails before the copy has left this machine.
        """
        lock.check_at_rest(status := self.observe(handle), lock.TO_RESUME)
        job, search = Job.from_json(handle.files.read_job()), self.search.files
        local = self.backend.local
        with lock.new_run(local, dns_safe(job.name), None) as (run, _):
            copy_folder(handle.files.folder, run.folder, leave_alone=(".", run.job.name))
            for part in (search.code, search.warm_start, search.data.folder):
                copy_folder(part, run.folder / part.name)
            own = as_single(job).with_plan(number=local.claim_run_number(job.plan))
            status = dataclasses.replace(status, name=run.name, cluster=None, stopped_at_rung=None)
            run.status.write(to_json(status))
            run.job.write(dataclasses.replace(own, name=run.name).to_json())
        try:
            yield run
        except BaseException:
            if not run.pointer.read() and not lock.is_held(run):
                run.remove()
            raise
        tell(f"{handle.files.name} goes on as a run of its own, {run.name}.")


def trial_status(run: RunFolder, search: RunStatus) -> RunStatus:
    """Derive a trial's status. It is active while a node of its active search works on it."""
    plan, now = run.plan(), time.time()
    history = History.read(run, plan)
    attempts = history.attempts
    end = attempts[-1].end if attempts else None
    is_done = (end and end.is_final) or (plan.suspended and (end or not attempts))
    is_held = search.state.is_active and plan.launch == run.search_run().plan().launch
    resting = with_state([], State.SUSPENDED, f"{run.name} is suspended.", now)
    seen = Observation([], True) if is_held and not is_done else Observation(resting)
    before = RunStatus(run.name, attempts[0].start.time if attempts else search.created)
    status = derive_status(before, plan, seen, history)
    open_until = now if status.state.is_active else 0.0
    spans = (max((a.end.time if a.end else open_until) - a.start.time, 0) for a in attempts)
    return dataclasses.replace(
        status,
        wall_seconds=sum(spans),
        conditions=[],
        stopped_at_rung=Rungs(run, plan).stopped_early_at if plan.trial else None,
        cluster=search.cluster,
        pods=search.pods if status.state.is_active else [],
    )


def as_single(trial: Job) -> Job:
    """Return the job of a single experiment that has the trial's hyperparameters."""
    experiment = trial.plan.experiment
    assert experiment is not None
    config = {
        **experiment.config,
        "searcher": {**experiment.config["searcher"], "name": "single"},
        "hyperparameters": {
            name: {"type": "const", "val": value} if isinstance(value, dict) else value
            for name, value in experiment.hparams.items()
        },
    }
    job = trial.with_plan(
        experiment=Experiment(config, experiment.hparams), trial=None, shipped=None
    )
    source = dataclasses.replace(job.source, inherited=None)  # salted with the search's seed
    return dataclasses.replace(job, source=source, cluster=None, given_name=None)
