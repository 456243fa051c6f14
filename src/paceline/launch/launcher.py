"""One pod's launcher. It takes part in attempt after attempt, until the job ends or it must go."""

import contextlib
import os
import signal
import socket
import time
import uuid
from pathlib import Path

from paceline import plan as variables
from paceline.launch import warm
from paceline.launch.attempt import PodAttempt
from paceline.launch.peers import Peers
from paceline.launch.referee import Referee
from paceline.lifeline import when_parent_dies
from paceline.plan import EXIT_DONE, EXIT_FAILED, EXIT_REPLACE_ME, Plan
from paceline.store.attempts import Attempt, End, Member, Outcome, SaveRequest, Start
from paceline.store.folder import Folder
from paceline.store.presence import PodState
from paceline.store.runs import RunFolder

_POLL_SECONDS = 0.01
_LAST_CALL_SECONDS = 5.0
"""How long an elastic job that has enough nodes waits for the rest."""


class Launcher:
    def __init__(self, run: RunFolder, me: Member, address: str, scratch: Path) -> None:
        self._run, self._me, self._address, self._scratch = run, me, address, scratch
        self._launch = run.plan().launch
        self._peers = Peers(run.presences, me, self._launch, run.folder.slowness)
        self._must_leave = False
        self._current: PodAttempt | None = None
        self._listener: socket.socket | None = None
        self._enough_since: float | None = None

    @classmethod
    def from_environment(cls) -> "Launcher":
        env = os.environ
        index, name = int(env[variables.POD_INDEX_VARIABLE]), env[variables.POD_NAME_VARIABLE]
        return cls(
            RunFolder(Folder.at(env[variables.RUN_FOLDER_VARIABLE])),
            Member(index, name, uuid.uuid4().hex),
            env[variables.POD_ADDRESS_VARIABLE],
            Path(env[variables.SCRATCH_VARIABLE]),
        )

    def serve(self) -> int:
        """The pod's exit status."""
        when_parent_dies(self._die)
        self._peers.publish(PodState.WARMING)
        warm.up(self._run.plan())  # until here there is nothing to save, so SIGTERM just ends it
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note_signal)
        while (status := self._advance()) is None:
            time.sleep(_POLL_SECONDS * self._run.folder.slowness)
        with contextlib.suppress(OSError):
            self._peers.publish(PodState.GONE)
        return status

    def _advance(self) -> int | None:
        history, plan = self._run.attempts.history(), self._run.plan()
        last = history[-1] if history else None
        if last and last.end is None and self._me in last.start.members:
            self._take_part(last.start, plan)
            return None
        if last and last.end and last.end.is_final and last.start.launch == self._launch:
            return EXIT_DONE if last.end.outcome is Outcome.SUCCEEDED else EXIT_FAILED
        if self._must_leave or plan.launch != self._launch:
            return EXIT_REPLACE_ME
        self._peers.publish(PodState.READY, len(history) + 1)
        if last and last.end is None:
            self._wait_outside(last.start, plan)
        elif not plan.suspended and not self._is_backing_off(last):
            self._try_to_start(len(history) + 1, plan)
        return None

    def _take_part(self, start: Start, plan: Plan) -> None:
        listener, self._listener, self._enough_since = self._listener, None, None
        referee = Referee(self._run, start, self._peers)
        self._current = PodAttempt(self._run, plan, start, self._me, self._peers, referee)
        self._current.run(self._scratch, listener, lambda: self._must_leave)
        self._current = None

    def _wait_outside(self, start: Start, plan: Plan) -> None:
        """An attempt is open that this pod is no part of."""
        files = self._run.attempts.files(start.number)
        if start.launch < self._launch:
            files.end.create(End(time.time(), Outcome.ABANDONED))
            return
        is_new = all(member.index != self._me.index for member in start.members)
        is_ending = files.save_request.read() or files.kill_request.read()
        if is_new and self._me.index < plan.nodes and not is_ending:
            files.save_request.create(SaveRequest(Outcome.RESIZED))
        Referee(self._run, start, self._peers).try_to_conclude()

    def _is_backing_off(self, last: Attempt | None) -> bool:
        if last is None or last.end is None or last.start.launch != self._launch:
            return False
        return time.time() < last.end.time + last.end.delay

    def _try_to_start(self, number: int, plan: Plan) -> None:
        """The ready pod with the lowest index opens the attempt, and hosts its store."""
        ready = [member for member in self._peers.ready_for(number) if member.index < plan.nodes]
        if len(ready) < plan.min_nodes:
            self._enough_since = None
            return
        self._enough_since = self._enough_since or time.monotonic()
        is_last_call = time.monotonic() - self._enough_since < _LAST_CALL_SECONDS
        if ready[0] != self._me or (len(ready) < plan.nodes and is_last_call):
            return
        # The port is held from here on, so no other job can take it.
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        listener = socket.create_server((self._address, 0), family=family, backlog=4096)
        port = listener.getsockname()[1]
        start = Start(number, self._launch, time.time(), ready, plan.nproc, self._address, port)
        if self._run.attempts.files(number).start.create(start):
            self._listener = listener
        else:
            listener.close()

    def _note_signal(self, *_: object) -> None:
        self._must_leave = True

    def _die(self) -> None:
        if self._current:
            self._current.kill()
        os.kill(os.getpid(), signal.SIGKILL)
