"""The batch script's program: a controller that requeues its job, rather than end with it."""

import dataclasses
import os
import sys
import time
from typing import Any

from paceline.backends import lock
from paceline.backends.host.backend import HostBackend
from paceline.backends.slurm import commands
from paceline.backends.slurm.commands import SlurmJob, record_of
from paceline.backends.slurm.controller import (
    CANCELLED,
    CLUSTER,
    PREEMPTION,
    REFUSAL,
    TIME_LIMIT,
    AllocationController,
)
from paceline.backends.slurm.settings import Settings, batch_script
from paceline.backends.status import first_status, stored_status
from paceline.common.records import load_json, to_json
from paceline.common.redaction import SECRETS_VARIABLE
from paceline.errors import PacelineError
from paceline.job.exits import NOT_RESUMABLE, out_of_restarts
from paceline.job.spec import Job, Submission
from paceline.job.status import Cause, RunStatus, State
from paceline.store.attempts import Attempt, End, Outcome, SaveRequest
from paceline.store.folder import Folder
from paceline.store.logs import LogWriter
from paceline.store.runs import Pointer, RunFolder, Store

_SIGNAL, _RESIZE = "been signalled", "changed its size"
_REQUEUE, _CANCELLATION = "been taken off its nodes", "been cancelled"
_MOST_IDLE_STARTS = 2


class BatchController(AllocationController):
    def __init__(self, run: RunFolder, record: SlurmJob) -> None:
        pointer = run.pointer.read()
        self._settings = Settings.model_validate(pointer.settings if pointer else {})
        super().__init__(
            run, Submission(Job.from_json(run.read_job())), self._settings.save_seconds
        )
        self._log, self._first_step = LogWriter(run.logs, CLUSTER), self.status.step
        self._restarts = self.facts.get("Restarts")
        self._settle_last_attempt(record)
        self._record = record
        self._note(hosts=self.hosts, is_running=True, lost=self.hosts[0])

    def on_signal(self) -> None:
        """Slurm sends it for a cancellation, a requeue and the time limit alike."""
        self.leaving = self.leaving or _SIGNAL

    def reconcile(self) -> None:
        if not self.leaving and self.job.plan.nodes != self._record.nodes:
            self.leaving = _RESIZE
            if count := len(self.run.attempts.history()):
                self.run.attempts.files(count).save_request.create(SaveRequest(Outcome.RESIZED))
        if self.leaving and self._record.lost != self.lost_node:
            self._note(lost=self.lost_node)  # now, since Slurm may not wait for the save
        super().reconcile()

    def _note(self, **changes: Any) -> None:
        self._record = dataclasses.replace(self._record, **changes)
        record_of(self.run).write(self._record)

    def leave(self) -> None:
        if self.job.plan.suspended:
            return
        record = dataclasses.replace(self._record, is_running=False, lost=self.lost_node)
        if self.leaving == _SIGNAL:
            self.leaving = self._why_signalled()
        end = next((each.end for each in self._attempts()[-1:]), None)
        if end and end.cause and end.cause.signal == "SIGTERM":  # all that a launcher can tell
            cause = dataclasses.replace(end.cause, message=f"its job has {self.leaving}")
            self._rewrite(end := dataclasses.replace(end, cause=cause))
        if self.leaving == _CANCELLATION and not (end and end.outcome is Outcome.SUCCEEDED):
            if not self.job.plan.search:
                self._rewrite(
                    End(time.time(), Outcome.STOPPED, end.step if end else self.status.step)
                )
            self.suspend(CANCELLED)
            return
        self.publish()
        if not self.status.state.is_active:
            return
        is_refused = self.leaving == REFUSAL
        may_recur = is_refused or (self.leaving == TIME_LIMIT and not self.job.plan.search)
        is_idle = may_recur and self.status.step == self._first_step
        idle_starts = record.idle_starts + 1 if is_idle else 0
        if idle_starts >= _MOST_IDLE_STARTS:
            self.suspend(
                f"srun cannot start it on its nodes. `paceline logs {self.run.name}` says why"
                if is_refused
                else "it has twice reached its time limit without a step. Give a longer --time"
            )
            return
        record = dataclasses.replace(record, idle_starts=idle_starts)
        try:
            if self.leaving == _RESIZE:
                script = batch_script(self.job, self._settings, self.run, is_rendered=False)
                with lock.editing_job(self.run):
                    sent = commands.submit(script, os.environ)
                    record = dataclasses.replace(record, id=sent, nodes=self.job.plan.nodes)
                    self._write_handover(record, f"it goes on as job {sent}, at its new size")
            else:
                self._write_handover(record, f"the job has {self.leaving}, and is requeued")
                if self.leaving != _REQUEUE:
                    commands.call("scontrol", "requeue", self.job_id)
        except PacelineError as error:
            self.suspend(
                f"it has {self.leaving}, and cannot be queued again: {str(error).rstrip('.')}"
            )
            return
        os._exit(0)  # past the end of `serve`, which would record the run as lost

    def _why_signalled(self) -> str:
        self.ask_slurm()
        limit, used = self.limit_and_use
        if self.facts.get("Restarts") != self._restarts:
            return _REQUEUE
        if self.was_preempted:
            return PREEMPTION
        return TIME_LIMIT if limit and used >= limit else _CANCELLATION

    def _attempts(self) -> list[Attempt]:
        history = self.run.attempts.history()
        return [each for each in history if each.start.launch == self.job.plan.launch]

    def _rewrite(self, end: End) -> None:
        """Replace the last attempt's end. No launcher runs just now."""
        for last in self._attempts()[-1:]:
            self.run.attempts.files(last.start.number).end.write(end)
        self.run = RunFolder(self.run.folder)  # the old one remembers the ends that it has read

    def _write_handover(self, record: SlurmJob, why: str) -> None:
        self.logs.drain()
        self._log.write([f"paceline: {why}."])
        self.run.status.write(
            to_json(dataclasses.replace(self.status, state=State.RESTARTING, pods=[]))
        )
        record_of(self.run).write(record)

    def _settle_last_attempt(self, record: SlurmJob) -> None:
        """Say why Slurm has requeued the job, which the launchers could not know."""
        plan, own = self.job.plan, self._attempts()
        if plan.search or not own or not record.hosts or (own[-1].end and own[-1].end.is_final):
            return
        end = own[-1].end or End(time.time(), Outcome.PREEMPTED, self.status.step)
        if record.lost:
            at = "" if end.step is None else f" at step {end.step}"
            cause = Cause("pod", f"node {record.lost} was lost{at}", step=end.step)
            end = dataclasses.replace(end, outcome=Outcome.FAILED, cause=cause)
            self._log.write([f"paceline: {cause.message}"])
        failures = sum(bool(each.end and each.end.outcome is Outcome.FAILED) for each in own[:-1])
        if not self.may_restart:
            cause = end.cause or Cause("signal", "Slurm has requeued its job")
            end = dataclasses.replace(
                end, outcome=Outcome.FAILED, cause=cause, gave_up=NOT_RESUMABLE
            )
        elif record.lost and failures >= plan.max_restarts:
            end = dataclasses.replace(end, gave_up=out_of_restarts(plan.max_restarts))
        self._rewrite(end)


def _adopt(run: RunFolder, carried: bytes, job_id: str) -> None:
    """Make the run of a rendered script, unless an earlier start of this job has."""
    if (record := record_of(run).read()) and record.id == job_id:
        return
    told, store = load_json(carried), Store.holding(run)
    job = Job.from_json(told["job"])
    with lock.new_run(store, run.name, run.name):
        job = job.with_plan(number=store.claim_run_number(job.plan))
        status = first_status(RunStatus(run.name, time.time(), cluster=CLUSTER), run.name, job.plan)
        run.pointer.write(Pointer(None, told["settings"], backend=CLUSTER))
        HostBackend.write_launch(run, job, status)
        record_of(run).write(SlurmJob(job_id, job.plan.nodes))
    os.environ[SECRETS_VARIABLE] = ",".join(job.source.secrets)


def main() -> None:
    run, job_id = RunFolder(Folder.at(sys.argv[1])), os.environ["SLURM_JOB_ID"]
    try:
        if carried := sys.stdin.buffer.read().strip():
            _adopt(run, carried, job_id)
        with lock.editing_job(run):
            record = record_of(run).read()
        if record is None or record.id != job_id or not stored_status(run).state.is_active:
            sys.exit(f"{run.name} has been stopped, or goes on in another job.")
        BatchController(run, record).serve()
    except (PacelineError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
