"""One trial of a search, on either backend. It is active while a lane of its search has it."""

import dataclasses
import time
from collections.abc import Sequence

from paceline.backends.base import Backend
from paceline.backends.status import derive, observe
from paceline.errors import InvalidCall
from paceline.job.status import RunStatus, State, with_state
from paceline.store.attempts import KillRequest, Outcome, SaveRequest
from paceline.store.runs import RunFolder


class TrialBackend:
    def __init__(self, search: Backend, files: RunFolder) -> None:
        self.search, self.files, self.is_remote = search, files, search.is_remote

    def status(self) -> RunStatus:
        return trial_status(self.files, self.search.status())

    def stop(self, *, kill: bool, interrupt: bool = False) -> None:
        job = self.files.read_job()
        plan = {**job["plan"], "suspended": True, "interrupted": interrupt}
        self.files.job.write({**job, "plan": plan})
        if history := self.files.attempts.history():
            attempt = self.files.attempts.files(len(history))
            attempt.save_request.create(SaveRequest(Outcome.STOPPED))
            if kill:
                attempt.kill_request.create(KillRequest())

    def scale(self, nodes: int) -> None:
        raise InvalidCall(f"{self.files.name} is a trial, and has the size of its search.")

    def shell(self, pod: str | None, command: Sequence[str]) -> int:
        history = self.files.attempts.history()
        is_open = history and history[-1].end is None and self.status().state.is_active
        return self.search.shell(
            pod or (history[-1].start.members[0].name if is_open else None), command
        )

    def remove(self, *, force: bool) -> None:
        search = self.search.files.name
        raise InvalidCall(f"{self.files.name} is a trial. Remove it with its search, {search}.")


def trial_status(run: RunFolder, search: RunStatus) -> RunStatus:
    plan, history = run.plan(), run.attempts.history()
    end = history[-1].end if history else None
    is_done = (end and end.is_final) or (plan.suspended and (end or not history))
    is_held = search.state.is_active and plan.launch == run.search_run().plan().launch
    resting = with_state([], State.SUSPENDED, f"{run.name} is suspended.", time.time())
    seen = observe(run, plan, [] if is_held and not is_done else resting, is_held and not is_done)
    before = RunStatus(run.name, history[0].start.time if history else search.created)
    status, now = derive(before, seen), time.time()
    open_until = now if status.state.is_active else 0.0
    spans = (max((a.end.time if a.end else open_until) - a.start.time, 0) for a in history)
    return dataclasses.replace(
        status,
        wall_seconds=sum(spans),
        conditions=[],
        cluster=search.cluster,
        pods=search.pods * status.state.is_active,
    )
